import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import tritonformer as tf
from tests.support import DEVICE, assert_accurate, assert_close, heads, randn
from tritonformer import backend
from tritonformer import scaled_dot_product_attention as sdpa


def torchs(*args, **kwargs):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, **kwargs)


def test_torchs_own_samples():
    pytest.importorskip("expecttest")
    output = subprocess.check_output([sys.executable, "-m", "tests.dropin.torch_samples"], text=True)
    counts = dict(re.findall(r"(\w+) (\d+)", output))
    assert int(counts["scaled_dot_product_attention"]) >= 15 and int(counts["layer_norm"]) >= 5


@pytest.mark.parametrize(
    ("query", "key", "value", "mask", "options"),
    [
        ((), (), (), None, {"is_causal": True}),
        ((), (), (), (), {}),
        ((3,), (3,), (3,), (3,), {"scale": -0.5}),
        ((2, 2), (2,), (1, 1), (2, 1), {}),
        ((1, 1), (2, 3), (2, 3), (), {}),
        ((2, 4), (2, 2), (2, 2), (4,), {"enable_gqa": True}),
        ((1, 6), (1, 2), (1, 3), None, {"enable_gqa": True, "is_causal": True}),
        ((2, 2, 2), (2, 2, 2), (2, 2, 2), (2, 1, 2), {}),
        ((2, 2, 1), (1, 2, 1), (2, 1, 1), (2, 1), {}),
    ],
)
def test_broadcasting(query, key, value, mask, options):
    inputs = {"query": randn(*query, 18, 8), "key": randn(*key, 21, 8), "value": randn(*value, 21, 4)}
    if mask is not None:
        inputs["attn_mask"] = randn(*mask, 18, 21)
    assert_accurate(sdpa, torchs, inputs, options)


@pytest.mark.parametrize("name", ["triton", "reference"])
@pytest.mark.parametrize(("n_queries", "n_keys"), [(1, 5), (2, 5), (5, 2), (30, 150), (150, 30)])
def test_is_causal_is_top_left_and_combines_with_a_mask(name, n_queries, n_keys):
    q, k, v = heads(n_queries, n_keys).values()
    mask = torch.rand(n_queries, n_keys).to(DEVICE) < 0.7
    with backend(name):
        torch.testing.assert_close(sdpa(q, k, v, mask, is_causal=True), torchs(q, k, v, mask.tril()))


@pytest.mark.parametrize(("make", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 3)])
def test_causal_bias(make, diagonal):
    q, k, v = heads(4, 7).values()
    mask = torch.ones(4, 7, dtype=torch.bool, device=DEVICE).tril(diagonal)
    torch.testing.assert_close(sdpa(q, k, v, make(4, 7)), torchs(q, k, v, mask))


def test_dropping_everything():
    assert not sdpa(*heads(4, 7).values(), dropout_p=1.0).any()


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("k_lengths", [None, (7, 30, 2)])
def test_jagged_nested_tensors_run_as_a_ragged_batch(work, is_causal, k_lengths):
    def nested(lengths, n_heads):
        rows = [randn(length, n_heads, 8).requires_grad_() for length in lengths]
        return rows, torch.nested.as_nested_tensor(rows, layout=torch.jagged)

    qs, q = nested((3, 20, 5), 4)
    ks, k = (qs, q) if k_lengths is None else nested(k_lengths, 2)
    options = {"is_causal": is_causal, "enable_gqa": True}
    out = sdpa(q.transpose(1, 2), k.transpose(1, 2), (2 * k).transpose(1, 2), **options).transpose(1, 2)
    assert work.launches["attention_forward"] == 1
    result = (out + q).values()  # which needs them to be nested alike
    alone = [torchs(*(x.transpose(0, 1) for x in (q, k, 2 * k)), **options) for q, k in zip(qs, ks, strict=True)]
    expected = torch.cat(alone, dim=1).transpose(0, 1) + torch.cat(qs)
    assert_close(*((x, torch.autograd.grad(x.sin().sum(), qs + ks)) for x in (result, expected)))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_jagged_nested_tensors_when_compiled(work, backend):
    def attend(x):
        return sdpa(*[x.transpose(1, 2)] * 3).transpose(1, 2).values()

    x = torch.nested.nested_tensor([randn(3, 2, 8), randn(20, 2, 8)], layout=torch.jagged)
    with tf.backend(backend):
        result = torch.compile(attend, backend="aot_eager")(x)
        assert bool(work.launches) == (backend == "triton")
        assert_close(result, attend(x))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_other_nested_tensors_go_to_torch_even_when_we_stand_in_its_place(monkeypatch):
    rows = [randn(length, 2, 8) for length in (3, 5)]
    x = torch.nested.nested_tensor([row.transpose(0, 1) for row in rows])
    expected = [torchs(*[row.transpose(0, 1)] * 3) for row in rows]
    monkeypatch.setattr(F, "scaled_dot_product_attention", sdpa)
    torch.testing.assert_close(list(F.scaled_dot_product_attention(x, x, x).unbind()), expected)


def test_mismatched_heads_need_enable_gqa():
    with pytest.raises(ValueError, match="enable_gqa"):
        sdpa(*heads(3, 3, n_heads=4, kv_heads=2).values())

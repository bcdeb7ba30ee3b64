import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.support import (
    DEVICE,
    DTYPES,
    arange,
    assert_accurate,
    assert_attention,
    heads,
    leaves,
    randn,
    tensor,
    unnoticed_faults,
)
from tritonformer import attention, reference
from tritonformer.accuracy.noise import attention_noise
from tritonformer.kernels.attention import block_mask, selection

LAYOUTS = {
    "dense": lambda x: x,
    "tokens first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "packed": lambda x: torch.cat((x, x, x), dim=3).chunk(3, dim=3)[1],
    "columns first": lambda x: x.mT.contiguous().mT,
    "odd offset": lambda x: F.pad(x.flatten(), (1, 0))[1:].view(x.shape),
    "stride 0": lambda x: x[:1].expand_as(x),
}


def draw_call(rng):
    """Shapes, strides, dtype and a mix of options."""
    batch, kv_heads, group, dtype = (rng.choice((1, 2)), rng.choice((1, 2)), rng.choice((1, 1, 3)), rng.choice(DTYPES))
    n_queries, n_keys = (rng.choice((rng.randint(1, 16), rng.randint(17, 64), rng.randint(120, 200))) for _ in "LS")
    size, n_heads = rng.choice((8, 24, 64, 80)), kv_heads * group
    inputs = heads(
        n_queries,
        n_keys,
        batch=batch,
        n_heads=n_heads,
        kv_heads=kv_heads,
        size=size,
        v_size=rng.choice((size, 40)),
        dtype=dtype,
    )
    inputs = {name: rng.choice(list(LAYOUTS.values()))(value) for name, value in inputs.items()}

    def broadcast_shape():
        return [rng.choice((1, size, size)) for size in (batch, n_heads, n_queries, n_keys)][rng.choice((0, 0, 2)) :]

    def ids(length):
        return torch.randint(3, (batch, length)).to(DEVICE).sort().values

    choices = {
        "causal": lambda: True,
        "mask": lambda: torch.rand(broadcast_shape()).to(DEVICE) < 0.8,
        "bias": lambda: randn(*broadcast_shape(), dtype=rng.choice((dtype, torch.float32))),
        "relative_bias": lambda: randn(n_heads, n_queries + n_keys - 1, dtype=dtype),
        "window": lambda: tuple(rng.choice((None, 0, 1, 30, 130)) for _ in "lr"),
        "segment_ids": lambda: (
            ids(n_keys) if n_queries <= n_keys and rng.random() < 0.5 else (ids(n_queries), ids(n_keys))
        ),
        "cache_lengths": lambda: tensor([rng.randint(-1, n_keys + 1) for _ in range(batch)]),
        "scale": lambda: rng.choice((0.3, -0.2, 0.0)),
        "softcap": lambda: rng.choice((1.5, 50.0)),
        "return_lse": lambda: True,
        "sinks": lambda: randn(n_heads, scale=2.0),
        "alibi_slopes": lambda: randn(*rng.choice(((n_heads,), (batch, n_heads))), scale=0.05).abs(),
    }
    options = {name: make() for name, make in choices.items() if rng.random() < 0.35}
    inputs |= {name: options.pop(name) for name in ("bias", "relative_bias", "sinks") if name in options}
    return inputs, options


@pytest.mark.parametrize("long", [False, True], ids=["short", "long"])
@pytest.mark.parametrize("seed", range(40))  # a test each, since each compiles its own kernels
def test_any_mix_of_shapes_strides_and_options(monkeypatch, long, seed):
    torch.manual_seed(seed)
    inputs, options = draw_call(random.Random(2 * seed + long))
    if long:
        monkeypatch.setattr(block_mask, "SHORT_CALL", 0)
        monkeypatch.setattr(block_mask, "MIN_KEYS_TO_SKIP", 1)
        monkeypatch.setattr(selection, "MIN_KEYS_PER_SPLIT", 40)
    assert_attention(inputs, **options)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("size", [64, 128])
def test_across_tile_edges(dtype, causal, size):
    inputs = heads(257, 300, n_heads=1, size=size, dtype=dtype)
    assert not unnoticed_faults(assert_attention(inputs, causal=causal, return_lse=True))


@pytest.mark.parametrize("size", [1, 96, 256])
def test_head_sizes(dtype, size):
    assert_attention(heads(70, 70, n_heads=1, size=size, dtype=dtype), causal=True)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("n_queries", "size", "v_size"), [(70, 512, 512), (1, 512, 512), (40, 320, 128)])
def test_heads_up_to_512(half, n_queries, size, v_size):
    inputs = heads(n_queries, 70, kv_heads=1, size=size, v_size=v_size, dtype=half)
    assert not unnoticed_faults(assert_attention(inputs, causal=True))


@pytest.mark.parametrize(("n_queries", "n_keys"), [(40, 70), (3, 600), (20, 0)])
def test_sinks(dtype, n_queries, n_keys):
    """One takes little weight, one most of it, and one none."""
    inputs = heads(n_queries, n_keys, n_heads=3, kv_heads=1, dtype=dtype) | {"sinks": tensor([0.5, 7.0, -torch.inf])}
    results = assert_attention(inputs, causal=True, return_lse=True)
    assert not n_keys or not unnoticed_faults(results)


@pytest.mark.parametrize("op", [attention, reference.attention])
def test_a_sink_and_a_slope_by_hand(op):
    q, k, v = (
        torch.zeros(1, 1, 2, 4).to(DEVICE),
        torch.zeros(1, 1, 3, 4).to(DEVICE),
        torch.eye(3).to(DEVICE)[None, None],
    )
    out, lse = op(q, k, v, sinks=tensor([2.0]).log(), alibi_slopes=tensor([2.0]).log(), return_lse=True)
    torch.testing.assert_close(out[0, 0], tensor([[1 / 2, 1, 1 / 2], [1 / 4, 1 / 2, 1]]) / tensor([[4], [3.75]]))
    torch.testing.assert_close(lse[0, 0], tensor([4, 3.75]).log())


def test_a_bias_on_whole_rows_moves_weight_to_and_from_the_sink():
    assert_attention(heads(20, 30) | {"sinks": randn(2) + 2, "bias": randn(20, 1)}, return_lse=True)


@pytest.mark.parametrize(("n_queries", "n_keys"), [(17, 33), (3, 600), (270, 290)])
def test_every_option_at_once(dtype, n_queries, n_keys):
    n_heads = 6 if n_keys < 100 else 2
    inputs = heads(
        n_queries, n_keys, batch=2, n_heads=n_heads, kv_heads=n_heads // 3 or 1, size=24, v_size=40, dtype=dtype
    )
    inputs["bias"] = randn(n_heads, n_queries, n_keys, dtype=dtype)
    inputs["relative_bias"] = randn(n_heads, n_queries + n_keys - 1)
    assert_attention(
        inputs,
        causal=True,
        mask=torch.rand(2, 1, n_queries, n_keys).to(DEVICE) < 0.9,
        window=(n_keys // 2, 3),
        segment_ids=(arange(n_keys) * 3 // n_keys).expand(2, -1),
        cache_lengths=tensor([n_keys, n_keys - 9]),
        scale=0.3,
        softcap=4.0,
        return_lse=True,
    )


@pytest.mark.parametrize(("n_queries", "n_keys"), [(1, 5), (2, 5), (5, 2), (40, 20)])
def test_the_last_query_sees_the_last_key(n_queries, n_keys):
    q, k = randn(1, 1, n_queries, 8), randn(1, 1, n_keys, 8)
    weights = attention(q, k, torch.eye(n_keys, device=DEVICE)[None, None], causal=True)[0, 0]
    assert torch.equal(weights > 0, torch.ones_like(weights).tril(n_keys - n_queries).bool())


@pytest.mark.parametrize("n_queries", [4, 40])
@pytest.mark.parametrize("kind", ["mask", "bias"])
def test_a_row_with_no_visible_key_gives_zeros(dtype, kind, n_queries):
    inputs = leaves(heads(n_queries, 6, dtype=dtype))
    mask = (arange(n_queries) != 2)[:, None].expand(-1, 6)
    out, lse = attention(**inputs, **{kind: mask if kind == "mask" else mask.to(dtype).log()}, return_lse=True)
    torch.autograd.backward((out, lse), (torch.ones_like(out), torch.where(lse.isinf(), torch.nan, 1.0)))
    assert not out[:, :, 2].any() and not inputs["q"].grad[:, :, 2].any()
    assert lse[:, :, 2].isneginf().all()
    assert all(value.grad.isfinite().all() for value in inputs.values())


@pytest.mark.parametrize("low", [torch.finfo(torch.float32).min, -1e9])
@pytest.mark.parametrize(("n_queries", "n_keys"), [(4, 4), (3, 700), (140, 300)])
def test_a_row_masked_with_a_large_number_gives_the_mean_of_v(always_long, low, n_queries, n_keys):
    inputs = heads(n_queries, n_keys, n_heads=1)
    bias = torch.where(arange(n_keys) < 2, 0.0, low).repeat(n_queries, 1)
    bias[1] = low
    torch.testing.assert_close(attention(**inputs, bias=bias)[0, 0, 1], inputs["v"][0, 0].mean(0))
    # float64 would keep the scores that float32 absorbs.
    assert_attention(inputs | {"bias": bias}, torch.float32, return_lse=low == -1e9)


@pytest.mark.parametrize("hider", ["causal", "mask", "segment_ids", "cache_lengths"])
def test_soft_masked_blocks_count_when_another_option_hides_the_ordinary_keys(always_long, hider):
    ordinary = arange(300) >= 256
    option = {"causal": True, "mask": ~ordinary, "segment_ids": ordinary.long()[None], "cache_lengths": tensor([250])}
    bias = torch.where(ordinary, 0.0, torch.finfo(torch.float32).min)
    assert_attention(heads(300, 300, n_heads=1), torch.float32, bias=bias, **{hider: option[hider]})


def test_left_padding_as_transformers_writes_it(always_long, dtype):
    seen = (arange(280)[:, None] >= arange(280)) & (arange(280) >= tensor([0, 150])[:, None, None, None])
    bias = torch.where(seen, 0.0, torch.finfo(dtype).min).to(dtype)
    assert_attention(heads(280, 280, batch=2, n_heads=1, dtype=dtype), torch.float32, bias=bias)


@pytest.mark.parametrize("kind", ["mask", "bias"])
def test_first_tiles_all_hidden(dtype, kind):
    band = (arange(200)[:, None] - arange(200)).abs() < 5
    assert_attention(
        heads(200, 200, n_heads=1, dtype=dtype), **{kind: band if kind == "mask" else band.to(dtype).log()}
    )


def test_documents_in_any_order_with_grouped_heads(dtype):
    ids = torch.repeat_interleave(tensor([7, -2, 5, 7]), tensor([130, 140, 20, 100]))[None]
    inputs = heads(390, 390, kv_heads=1, dtype=dtype) | {"relative_bias": randn(2, 779)}
    assert_attention(inputs, segment_ids=ids)


def test_a_mask_that_differs_between_the_heads_of_a_group(always_long):
    mask = torch.stack([arange(260) < 128, arange(260) >= 128])[:, None]
    assert_attention(heads(140, 260, kv_heads=1, dtype=torch.float16), mask=mask)


@pytest.mark.parametrize("softcap", [None, 30.0])
@pytest.mark.parametrize("size_of_scores", [100, 5000])
def test_extreme_scores(dtype, size_of_scores, softcap):
    inputs = heads(40, 70, dtype=dtype)
    assert_attention(inputs, scale=size_of_scores / 12, softcap=softcap, return_lse=True)


@pytest.mark.parametrize("softcap", [None, 4000.0])
@pytest.mark.parametrize("size_of_scores", [100, -100, 5000, -5000])
def test_extreme_scores_that_compete(dtype, size_of_scores, softcap):
    """Where one key takes all the weight, dQ and dK are zero and prove nothing."""
    inputs = heads(40, 70, dtype=dtype)
    inputs["q"][..., 0], inputs["k"][..., 0] = size_of_scores / 4, 16
    results = assert_attention(inputs, softcap=softcap, return_lse=True)
    assert not [fault for fault in unnoticed_faults(results) if fault[1] == 0]


@pytest.mark.parametrize("size_of_scores", [3e6, 3e7, -9e7])
def test_scores_up_to_the_stated_limit(dtype, size_of_scores):
    """Keys come in equal pairs, so that weights are halves, which one log-sum-exp of this size could not tell."""
    inputs = heads(40, 70, dtype=dtype)
    inputs["k"][:, :, 1::2] = inputs["k"][:, :, ::2]
    if size_of_scores < 0:
        inputs["q"][..., 0], inputs["k"][..., 0] = -8, 8
    scale = abs(size_of_scores) / (inputs["q"].float() @ inputs["k"].float().mT).abs().max().item()
    results = assert_attention(inputs, scale=scale) if dtype is not torch.float16 else only_dv(inputs, scale)
    assert not [fault for fault in unnoticed_faults(results) if fault[0] in ("output 0", "d_v")]


def only_dv(inputs, scale):
    """At such scales, the rounding in dQ and dK overflows float16."""
    return assert_accurate(attention, reference.attention, inputs, {"scale": scale}, frozen={"q", "k"})


def test_scores_past_that_limit_give_nan_and_not_a_wrong_number():
    assert attention(**heads(40, 70, dtype=torch.float16), scale=1e9).isnan().all()


@pytest.mark.parametrize("op", [attention, reference.attention])
def test_the_default_scale_and_the_queries_segments_by_hand(op):
    """Neither value comes from the reference."""
    q, k, v = tensor([2.0, 0, 0, 0]).expand(1, 1, 2, 4), torch.zeros(1, 1, 5, 4, device=DEVICE), torch.eye(5).to(DEVICE)
    k[0, 0, :, 0] = tensor([1.0, 2, 3, 5, 7]).log()  # so that at a scale of 1/2 these are the weights
    ids = tensor([[0, 0, 1, 1, 2]])
    expected = {5: [[0, 0, 3 / 8, 5 / 8, 0], [0, 0, 0, 0, 1]], 3: [[1 / 3, 2 / 3, 0, 0, 0], [0, 0, 1, 0, 0]]}
    for lengths, weights in ((None, expected[5]), (tensor([9]), expected[5]), (tensor([3]), expected[3])):
        out = op(q, k, v[None, None], segment_ids=ids, cache_lengths=lengths)
        torch.testing.assert_close(out[0, 0], tensor(weights))


@pytest.mark.parametrize("n_queries", [1, 20])
def test_unused_cache_slots_have_no_effect(always_long, dtype, n_queries):
    inputs = heads(n_queries, 8, batch=2, dtype=dtype)
    inputs["bias"] = randn(2, 1, n_queries, 8)
    for row, length in enumerate((1, 3)):
        inputs["k"][row, :, length:] = inputs["v"][row, :, length:] = torch.nan
    assert_attention(inputs, cache_lengths=tensor([1, 3]))


@pytest.mark.parametrize(("batch", "n_queries", "n_keys"), [(0, 3, 4), (2, 0, 4), (2, 3, 0), (2, 30, 0)])
def test_empty_inputs(batch, n_queries, n_keys):
    inputs = leaves(heads(n_queries, n_keys, batch=batch, v_size=8) | {"bias": randn(2, 1, 1)})
    out, lse = attention(**inputs, causal=True, return_lse=True)
    out.sum().backward()
    assert out.shape == (batch, 2, n_queries, 8) and not out.any() and lse.isneginf().all()
    assert all(value.grad.shape == value.shape and not value.grad.any() for value in inputs.values())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_of_inputs_and_incoming_gradient(always_long, layout):
    dense = {
        name: LAYOUTS[layout](value).clone() for name, value in heads(33, 40, batch=2, dtype=torch.float16).items()
    }
    d_out = LAYOUTS[layout](randn(2, 2, 33, 16, dtype=torch.float16))
    results = []
    for lay_out in (torch.Tensor.contiguous, LAYOUTS[layout]):
        inputs = [lay_out(value).detach().requires_grad_() for value in dense.values()]
        out = attention(*inputs)
        results.append((out, *torch.autograd.grad(out, inputs, lay_out(d_out))))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_gradient_of_a_sum(always_long):
    def summed(op):
        return lambda **inputs: op(**inputs).sum()

    assert_accurate(summed(attention), summed(reference.attention), heads(33, 40))


@pytest.mark.parametrize("n_queries", [3, 20])
@pytest.mark.parametrize("axis", range(4))
def test_offsets_past_32_bits(axis, n_queries):
    torch.use_deterministic_algorithms(False)  # it would touch every page
    storage = torch.empty(2**31 + 4096, dtype=torch.float16, device=DEVICE)
    strides = [27, 9, 3, 1]
    strides[axis] = 2**30
    far = storage.as_strided((3, 3, 3, 3), strides).copy_(randn(3, 3, 3, 3))
    q = far if n_queries == 3 else randn(3, 3, n_queries, 3, dtype=torch.float16)
    assert_attention({"q": q, "k": far, "v": far} | ({"bias": far} if n_queries == 3 else {}))


def test_batch_and_heads_are_on_the_first_grid_axis(monkeypatch):
    grids = []
    monkeypatch.setattr(
        "triton.runtime.jit.KernelInterface.__getitem__", lambda _, grid: lambda *a, **k: grids.append(grid)
    )
    for n_queries in (1, 17):
        inputs = leaves(heads(n_queries, 2, batch=66000, n_heads=1, size=1) | {"bias": randn(n_queries, 2)})
        attention(**inputs).sum().backward()
    assert max(grid[0] for grid in grids) >= 66000
    assert all(size <= 65535 for grid in grids for size in grid[1:])


@pytest.mark.gpu
def test_more_than_65535_heads():
    assert_attention(heads(17, 4, batch=2, n_heads=66000, size=8, dtype=torch.float16))


@pytest.mark.parametrize("shape", [(), (70,), (50, 1), (2, 1, 1, 70), (3, 50, 70), (2, 1, 50, 70), (2, 3, 50, 70)])
def test_a_bias_gradient_has_the_shape_of_the_bias(shape):
    assert_attention(heads(50, 70, batch=2, n_heads=3) | {"bias": randn(*shape)}, causal=True, return_lse=True)


@pytest.mark.parametrize(
    ("trained", "passes"),
    [
        ("q", {"dq"}),
        ("v", {"dkdv"}),
        ("k", {"dkdv"}),
        ("bias", {"bias_gradient"}),
        ("relative_bias", {"bias_gradient"}),
        ("sinks", set()),
    ],
)
def test_only_the_wanted_gradients_are_computed(work, trained, passes):
    inputs = heads(20, 24) | {"bias": randn(20, 24), "relative_bias": randn(2, 43), "sinks": randn(2)}
    assert_accurate(attention, reference.attention, inputs, frozen=set(inputs) - {trained})
    assert set(work.launches) == {f"attention_{name}" for name in {"forward", "delta", *passes}}


@pytest.mark.parametrize("trained", ["bias", "relative_bias"])
def test_a_short_call_applies_its_mask_to_whole_tiles_of_a_bias_gradient(dtype, trained):
    shape = (130, 70) if trained == "bias" else (1, 199)
    inputs = heads(130, 70, n_heads=1, dtype=dtype) | {trained: randn(*shape)}
    assert_attention(inputs, mask=torch.rand(130, 70).to(DEVICE) < 0.5)


def test_a_loss_on_the_log_sum_exp_alone(dtype):
    def lse_of(op):
        return lambda **inputs: op(**inputs, causal=True, return_lse=True)[1]

    def noise(upstream, **inputs):
        noises = attention_noise([torch.zeros_like(inputs["q"]).double(), *upstream], **inputs, causal=True)
        return noises | {"output 0": noises["output 1"]}

    assert_accurate(lse_of(attention), lse_of(reference.attention), heads(30, 40, dtype=dtype), noise=noise)


def test_backward_repeats_exactly_and_writes_into_nothing_of_the_callers(always_long):
    inputs = leaves(
        heads(140, 140, batch=2, kv_heads=1, dtype=torch.float16)
        | {"bias": randn(140, 140), "relative_bias": randn(2, 279)}
    )
    out = attention(**inputs, dropout_p=0.2, deterministic=True)
    d_out = randn(*out.shape, dtype=out.dtype)
    before = [value.clone() for value in (*inputs.values(), out, d_out)]
    first, second = (torch.autograd.grad(out, list(inputs.values()), d_out, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close([*inputs.values(), out, d_out], before, rtol=0, atol=0)


def dropout_mask(batch, n_heads, n_queries, n_keys, p, dtype=torch.float32):
    """With equal scores and V the identity, the output shows which weights survived."""
    q, k = (torch.zeros(batch, n_heads, length, 16, dtype=dtype, device=DEVICE) for length in (n_queries, n_keys))
    v = torch.eye(n_keys, dtype=dtype, device=DEVICE).expand(batch, n_heads, -1, -1)
    return attention(q, k, v, dropout_p=p) != 0


@pytest.mark.parametrize("n_queries", [5, 150])
def test_dropout_uses_one_mask_in_every_pass_whatever_the_tiles(always_long, dtype, n_queries):
    inputs = heads(n_queries, 140, batch=2, kv_heads=1, dtype=dtype)
    inputs |= {"bias": randn(n_queries, 140), "relative_bias": randn(2, n_queries + 139)}
    assert not unnoticed_faults(assert_attention(inputs, causal=True, dropout_p=0.3))


def test_dropout_draws_are_fresh_and_independent():
    first, second = (dropout_mask(2, 2, 128, 128, 0.25).float() - 0.75 for _ in range(2))
    five_sigma = 5 * 0.25 / first.numel() ** 0.5
    assert first.mean().abs() < 2 * five_sigma
    others = [
        second,
        *(first.roll(1, axis) for axis in (0, 1)),
        *(first.roll(shift, axis) for axis in (2, 3) for shift in (1, 2, 8, 32, 64)),
    ]
    assert all((first * other).mean().abs() < five_sigma * 2**0.5 for other in others)


def test_dropping_everything():
    inputs = leaves(heads(20, 20))
    out = attention(**inputs, dropout_p=1.0)
    out.sum().backward()
    assert not out.any() and not any(value.grad.any() for value in inputs.values())


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_under_activation_checkpointing(reentrant):
    def dropped(q, k, v):
        return attention(q, k, v, dropout_p=0.5)

    base, gradients = heads(20, 20), []
    for run in (dropped, lambda *args: checkpoint(dropped, *args, use_reentrant=reentrant)):
        torch.manual_seed(1)
        inputs = leaves(base)
        run(*inputs.values()).sum().backward()
        gradients.append([value.grad for value in inputs.values()])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_replayed_graph_draws_a_fresh_dropout_mask():
    inputs = heads(64, 64, dtype=torch.float16)
    attention(**inputs, dropout_p=0.5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attention(**inputs, dropout_p=0.5)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(first, out)


@pytest.mark.parametrize(("n_queries", "n_heads"), [(1, 8), (4, 6), (16, 10)])
def test_decoding_splits_the_keys(work, dtype, n_queries, n_heads):
    inputs = heads(n_queries, 1100, batch=2, n_heads=n_heads, kv_heads=2, size=32, dtype=dtype)
    options = {"causal": True, "cache_lengths": tensor([1077, 90]), "return_lse": True}
    assert_accurate(attention, reference.attention, inputs, options, frozen=inputs)
    assert set(work.launches) == {"attention_decode", "attention_merge"}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": randn(2, 4, 16)}, ValueError, "4-D"),
        ({"q": randn(3, 2, 4, 16)}, ValueError, "batch size"),
        ({"q": randn(1, 3, 4, 16)}, ValueError, "must divide"),
        ({"q": randn(1, 2, 4, 8)}, ValueError, "head size"),
        ({"v": randn(1, 2, 5, 16)}, ValueError, "same length"),
        ({"k": randn(1, 2, 6, 16).half()}, TypeError, "k must have dtype torch.float32"),
        ({"k": randn(1, 2, 6, 16).to("meta")}, ValueError, "k is on device meta"),
        ({"mask": randn(4, 6)}, TypeError, "mask must have dtype torch.bool"),
        ({"bias": randn(4, 6) > 0}, TypeError, "bias must have dtype float"),
        ({"bias": randn(4, 5)}, ValueError, "does not broadcast"),
        ({"relative_bias": randn(2, 10)}, ValueError, r"relative_bias must have shape \(2, 9\)"),
        ({"window": (-1, -1)}, ValueError, "window must be"),
        ({"window": 3}, ValueError, "window must be"),
        ({"segment_ids": randn(1, 6)}, TypeError, "segment_ids must have dtype integer"),
        ({"cache_lengths": tensor([1, 2])}, ValueError, "cache_lengths must have shape"),
        ({"cache_lengths": [3]}, TypeError, "cache_lengths must be a tensor"),
        ({"scale": randn()}, TypeError, "must be numbers"),
        ({"softcap": 0.0}, ValueError, "softcap must be positive"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be between"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        attention(**heads(4, 6) | change)

"""Bounds on work that hold on any machine."""

import cProfile
from unittest.mock import patch

import pytest
import torch
from triton.runtime.jit import KernelInterface

import tritonformer as tf
from benchmarks import counts
from benchmarks.offline.torch_work import TorchWork
from tests.support import DEVICE, arange, heads, leaves, randn, tiny
from tritonformer.kernels import configs

counted = pytest.mark.interpreter


@counted
def test_a_dense_call_makes_nine_products():
    assert counts.attention_flops(256) == counts.dense_flops(256)


@counted
@pytest.mark.parametrize("name", counts.SPARSE_ATTENTION)
def test_hidden_tiles_cost_nothing(name):
    length, make_options, bound = counts.SPARSE_ATTENTION[name]
    assert counts.attention_flops(length, **make_options(length)) <= bound * counts.dense_flops(length)


@counted
def test_hidden_tiles_cost_nothing_through_the_sdpa_signature_or_in_a_bias_gradient(work):
    inputs = leaves(heads(512, 512, n_heads=1, size=128, dtype=torch.float16))
    bias = torch.where(arange(512)[:, None] // 128 == arange(512) // 128, 0.5, -torch.inf).requires_grad_()
    tf.scaled_dot_product_attention(*inputs.values(), bias).sum().backward()
    assert work.flops == counts.dense_flops(512) * 11 // 9 // 4


@counted
def test_an_all_true_mask_is_read_once_to_sort_it(work):
    mask = torch.ones(512, 512, dtype=torch.bool)
    tf.attention(**heads(512, 512, dtype=torch.float16), mask=mask)
    assert work.loaded_from[mask.data_ptr()] <= 1.01 * mask.numel()


@counted
@pytest.mark.parametrize("op", [tf.layer_norm, tf.rms_norm])
def test_residual_and_norm_are_one_pass(work, op):
    x, residual, weight = randn(16, 768, dtype=torch.bfloat16).requires_grad_(), randn(16, 768), randn(768)
    with TorchWork() as others:
        op(x, weight, residual=residual)
    assert work.launches == {"norm_forward": 1} and not others.launches
    moved = work.bytes_loaded - work.loaded_from[weight.data_ptr()] + work.bytes_stored
    assert moved <= 1.01 * 2 * (x.nbytes + residual.nbytes)


@counted
def test_decoding_reads_each_key_and_value_once(work):
    q, k, v = heads(1, 2048, n_heads=16, kv_heads=2, size=128, dtype=torch.bfloat16).values()
    tf.attention(q, k, v, causal=True)
    assert work.loaded_from[k.data_ptr()] == work.loaded_from[v.data_ptr()] == k.nbytes
    assert work.bytes_loaded + work.bytes_stored <= 1.2 * (k.nbytes + v.nbytes)


@counted
def test_decoding_skips_masked_keys(work):
    q, k, v = heads(1, 4096, dtype=torch.bfloat16).values()
    tf.attention(q, k, v, mask=arange(4096) < 1024)
    assert work.loaded_from[k.data_ptr()] == k.nbytes // 4


@counted
def test_padding_costs_no_products():
    model = tiny(tf.Encoder, width=128, ffn_width=512, context=256).half()
    ids = torch.randint(50, (4, 256))
    padded = arange(256) < torch.tensor([40, 80, 130, 160])[:, None]
    full, sparse = (counts.measure(lambda mask=mask: model(ids, mask)).flops for mask in (None, padded))
    assert sparse <= 0.5 * full


@counted
def test_a_padded_batch_reads_in_proportion_to_its_rows():
    model = tiny(tf.Encoder, context=128, n_heads=1).half()

    def bytes_moved(n_rows):
        mask = arange(128) < 100 + arange(n_rows)[:, None] % 4
        return counts.measure(lambda: model(torch.zeros_like(mask).long(), mask)).bytes_moved

    assert bytes_moved(48) <= 4.05 * bytes_moved(12)


@pytest.mark.parametrize("hider", ["float padding mask", "float mask by head", "segment_ids", "relative_bias"])
def test_block_lists_are_small_at_a_million_tokens(hider):
    length = 2**20
    q = torch.empty(1, 32, length, 64, dtype=torch.float16, device="meta")
    table = q.new_empty(32, 2 * length - 1).requires_grad_()
    option = {
        "float padding mask": {"bias": q.new_empty(1, 1, 1, length)},
        "float mask by head": {"bias": q.new_empty(1, 32, 1, length)},
        "segment_ids": {"segment_ids": q.new_empty(1, length, dtype=torch.int32)},
        "relative_bias": {"mask": q.new_empty(length, dtype=torch.bool), "relative_bias": table},
    }[hider]
    sizes = []
    with (
        patch("tritonformer.ops.backends.obstacle_to", lambda tensor: None),
        patch.object(configs, "gpu_of", lambda device: configs.H100),
        patch.object(
            KernelInterface, "__getitem__", lambda kernel, _: lambda *a, **k: sizes.append((kernel, a[0].nbytes))
        ),
    ):
        trained = [q.requires_grad_(), table] if hider == "relative_bias" else [q.requires_grad_()]
        torch.autograd.grad(tf.attention(q, q, q, **option), trained, q)
    lists = [size for kernel, size in sizes if kernel.__name__ == "attention_block_lists"]
    assert len(lists) == 1 + len(trained) and sum(lists) < 0.1 * 3 * q.nbytes


def test_ragged_memory_is_linear_in_the_number_of_sequences():
    def peak(count):
        inputs = leaves(
            heads(count * 100, count * 100, size=64, dtype=torch.float16) | {"relative_bias": randn(2, 199)}
        )
        return counts.peak_bytes(lambda: tf.attention(**inputs, cu_seqlens=arange(count + 1) * 100).sum().backward())

    assert peak(256) <= 4.05 * peak(64)


def test_on_the_reference_one_padding_token_costs_no_more_than_none():
    model, ids = tiny(tf.Encoder, context=128), torch.randint(50, (32, 128)).to(DEVICE)
    padded = arange(32 * 128).view(32, 128) != 127
    with tf.backend("reference"), torch.no_grad():
        full, sparse = (counts.measure(lambda mask=mask: model(ids, mask)).flops for mask in (None, padded))
        full_peak, sparse_peak = (counts.peak_bytes(lambda mask=mask: model(ids, mask)) for mask in (None, padded))
    assert sparse == full and sparse_peak <= 1.05 * full_peak  # the mask takes a little


def test_attention_memory_is_linear_in_the_length():
    def peak(length):
        inputs = heads(length, length, batch=2, n_heads=4, kv_heads=2, size=64, dtype=torch.float16)
        inputs = leaves(inputs | {"bias": randn(length), "relative_bias": randn(4, 2 * length - 1)})
        mask = (arange(length) > 3).expand(2, 4, length, length)
        return counts.peak_bytes(lambda: tf.attention(**inputs, mask=mask, dropout_p=0.1).sum().backward())

    assert peak(4096) <= 4.4 * peak(1024)


def test_a_broadcast_bias_and_its_gradient_are_never_expanded():
    inputs = leaves(heads(1024, 1024, batch=4, n_heads=4, dtype=torch.float16) | {"bias": randn(1024, 1024)})
    assert counts.peak_bytes(lambda: tf.attention(**inputs).sum().backward()) <= 2 * inputs["bias"].nbytes


def test_the_loss_works_in_two_fifths_of_the_logits_memory():
    hidden, weight = (
        torch.empty(rows, 768, dtype=torch.bfloat16, device=DEVICE).requires_grad_() for rows in (8192, 50257)
    )
    target = torch.zeros(8192, dtype=torch.long, device=DEVICE)
    peak = counts.peak_bytes(lambda: tf.linear_cross_entropy(hidden, weight, target).backward())
    working, logits, accumulator = peak - hidden.nbytes - weight.nbytes, 8192 * 50257 * 2, 2 * weight.nbytes
    assert working < 0.4 * logits and working - accumulator < logits / 4


@pytest.mark.parametrize("step", counts.BLOCK_LAUNCHES)
def test_launches_of_one_block(step):
    count, bound = counts.BLOCK_LAUNCHES[step]
    assert count(DEVICE) <= bound


@pytest.mark.parametrize(
    ("call", "bound"),
    [
        (lambda x: tf.attention(x, x, x, causal=True), 44),
        (lambda x: tf.scaled_dot_product_attention(x, x, x), 45),
        (lambda x: tf.layer_norm(x, x[0, 0, 0]), 28),
    ],
    ids=["attention", "sdpa", "layer_norm"],
)
def test_python_calls_on_the_way_to_a_launch(monkeypatch, call, bound):
    """A stand-in for host time that is the same on every machine."""
    monkeypatch.setattr("triton.runtime.jit.KernelInterface.__getitem__", lambda *_: lambda *args, **options: None)
    x, profile = randn(1, 1, 32, 32, dtype=torch.float16), cProfile.Profile()
    call(x)  # fills the caches
    profile.runcall(call, x)
    files = [(getattr(entry.code, "co_filename", ""), entry.callcount) for entry in profile.getstats()]
    ours = [count for file, count in files if file.startswith(tf.__path__[0]) and "interpreter" not in file]
    assert 0 < sum(ours) <= bound

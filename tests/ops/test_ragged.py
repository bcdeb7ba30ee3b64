"""Ragged batches and paged caches, beside each sequence run alone."""

import random
from itertools import accumulate, pairwise

import pytest
import torch

import tritonformer as tf
from tests.support import DEVICE, DTYPES, arange, assert_accurate, assert_attention, heads, leaves, randn, tensor
from tritonformer import attention, reference
from tritonformer.kernels.attention import selection
from tritonformer.ops import sequence_checks
from tritonformer.ops.attention import general_attention


def offsets(lengths, first=0):
    return tensor([first + offset for offset in (0, *accumulate(lengths))], torch.int32)


def draw_length(rng):
    return rng.choice((0, 1, rng.randint(2, 16), rng.randint(17, 64), rng.randint(120, 200)))


def draw_heads(rng):
    kv_heads, size = rng.choice((1, 1, 2)), rng.choice((8, 24, 64))
    shape = {"n_heads": kv_heads * rng.choice((1, 1, 3)), "kv_heads": kv_heads, "size": size}
    return shape | {"v_size": rng.choice((size, 40)), "dtype": rng.choice(DTYPES)}


def draw_options(rng, n_heads):
    """Those that mean the same to a batch and to each of its sequences."""
    choices = {
        "causal": lambda: True,
        "window": lambda: tuple(rng.choice((None, 0, 30, 130)) for _ in "lr"),
        "softcap": lambda: 1.5,
        "alibi_slopes": lambda: randn(n_heads, scale=0.05).abs(),
        "sinks": lambda: randn(n_heads),
    }
    return {name: make() for name, make in choices.items() if rng.random() < 0.4} | {"return_lse": True}


def assert_as_alone(result, parts):
    """Another order of summation may move the last bits."""
    for whole, pieces in zip(result, zip(*parts, strict=True), strict=True):
        tolerance = 4 * torch.finfo(result[0].dtype).eps + 1e-5
        torch.testing.assert_close(whole, torch.cat(pieces, dim=2), atol=tolerance, rtol=tolerance)


def with_gradients(inputs, d_out, **options):
    inputs = leaves(inputs)
    out, lse = attention(**inputs, **options)
    return out, lse, *torch.autograd.grad(out, list(inputs.values()), d_out)


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_lengths_equals_each_sequence_alone(work, always_long, seed):
    rng = random.Random(seed)
    q_lengths = [draw_length(rng) for _ in range(rng.randint(1, 5))]
    k_lengths = q_lengths if rng.random() < 0.4 else [draw_length(rng) for _ in q_lengths]
    shape, cu_q, cu_k = draw_heads(rng), offsets(q_lengths), offsets(k_lengths)
    inputs, options = heads(sum(q_lengths), sum(k_lengths), **shape), draw_options(rng, shape["n_heads"])
    d_out = randn(*inputs["q"].shape[:3], shape["v_size"], dtype=shape["dtype"])
    result = with_gradients(inputs, d_out, cu_seqlens=(cu_q, cu_k), **options)
    assert work.launches or not sum(q_lengths)
    assert not {"attention_block_states", "attention_block_lists"} & set(work.launches)

    q, k, v = (x.split(q_lengths if name == "q" else k_lengths, 2) for name, x in inputs.items())
    each = zip(q, k, v, d_out.split(q_lengths, 2), strict=True)
    assert_as_alone(result, [with_gradients({"q": q, "k": k, "v": v}, d_out, **options) for q, k, v, d_out in each])


@pytest.mark.parametrize("seed", range(24))
def test_any_mix_of_ragged_options(monkeypatch, always_long, seed):
    """With tokens outside every sequence, and keys that are ragged or have rows of their own."""
    rng = random.Random(100 + seed)
    monkeypatch.setattr(selection, "MIN_KEYS_PER_SPLIT", 40)
    q_lengths, shape = [draw_length(rng) for _ in range(rng.randint(1, 3))] + [rng.randint(1, 40)], draw_heads(rng)
    n, n_heads, cu_q = len(q_lengths), shape["n_heads"], offsets(q_lengths, rng.choice((0, 0, 3)))
    cu_k = offsets([draw_length(rng) for _ in q_lengths], rng.choice((0, 5))) if rng.random() < 0.7 else None
    n_queries = int(cu_q[-1]) + rng.choice((0, 0, 20))
    n_slots = rng.randint(1, 150) if cu_k is None else int(cu_k[-1]) + rng.choice((1, 20))
    inputs = heads(n_queries, n_slots, batch=n if cu_k is None else 1, **shape)
    inputs["q"] = inputs["q"][:1]

    def broadcast_shape():
        return [rng.choice((1, size, size)) for size in (n_heads, n_queries, n_slots)]

    choices = {
        "mask": lambda: torch.rand(broadcast_shape()).to(DEVICE) < 0.8,
        "bias": lambda: randn(*broadcast_shape()),
        "relative_bias": lambda: randn(n_heads, rng.choice((41, 401))),
        "segment_ids": lambda: (arange(n_queries)[None] % 2, arange(n_slots).expand(len(inputs["k"]), -1) % 3),
        "cache_lengths": lambda: tensor([draw_length(rng) for _ in q_lengths]),
        "alibi_slopes": lambda: randn(n, n_heads, scale=0.05).abs(),
        "dropout_p": lambda: 0.2,
    }
    options = draw_options(rng, n_heads) | {name: make() for name, make in choices.items() if rng.random() < 0.35}
    inputs |= {name: options.pop(name) for name in ("bias", "relative_bias", "sinks") if name in options}
    assert_attention(inputs, cu_seqlens=(cu_q, cu_k), **options)


def scatter_into_pages(rows, lengths, page_size):
    """Pages in any order, with NaN wherever nothing is stored, and a table that is −1 past each sequence's end."""
    n_pages = rows["k"].shape[2] // page_size
    table = torch.randperm(len(lengths) * n_pages + 2)[2:].view(len(lengths), n_pages).to(DEVICE)
    unused, pages = arange(n_pages * page_size) >= tensor(lengths)[:, None], {}
    for name in "kv":
        used = rows[name].masked_fill(unused[:, None, :, None], torch.nan).unflatten(2, (n_pages, page_size))
        pages[name] = used.new_full((table.numel() + 2, page_size, used.shape[1], used.shape[4]), torch.nan)
        pages[name][table] = used.permute(0, 2, 3, 1, 4)
    return {name: x.transpose(1, 2) for name, x in pages.items()}, table.masked_fill(unused[:, ::page_size], -1).int()


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_pages_equals_each_sequence_alone(work, monkeypatch, seed):
    rng = random.Random(200 + seed)
    monkeypatch.setattr(selection, "MIN_KEYS_PER_SPLIT", 100)
    lengths, page_size = [draw_length(rng) for _ in range(3)], rng.choice((16, 32, 64, 256))
    is_ragged, shape = seed % 2, draw_heads(rng)
    q_lengths = [rng.choice((0, 1, 5, 40)) for _ in range(2)] + [1] if is_ragged else [rng.choice((1, 1, 4, 40))] * 3
    rows, options = heads(1, 256, batch=3, **shape), draw_options(rng, shape["n_heads"])
    queries = [heads(length, 0, **shape)["q"] for length in q_lengths]
    pages, table = scatter_into_pages(rows, lengths, page_size)
    paging = {
        "block_table": table,
        "cache_lengths": tensor(lengths),
        "cu_seqlens": offsets(q_lengths) if is_ragged else None,
    }

    inputs = {"q": torch.cat(queries, dim=2 if is_ragged else 0), **pages}
    results = assert_accurate(attention, reference.attention, inputs, options | paging, frozen=inputs)
    result = [output if is_ragged else torch.cat(output.split(1), dim=2) for output, _ in results.values()]
    alone = [
        attention(q, k[None, :, :length], v[None, :, :length], **options)
        for q, k, v, length in zip(queries, rows["k"], rows["v"], lengths, strict=True)
    ]
    assert_as_alone(result, alone)


def test_a_paged_cache_under_a_mask_and_a_relative_bias(always_long):
    rows = heads(20, 288, batch=2)
    pages, table = scatter_into_pages(rows, [288, 150], 32)
    options = {"mask": arange(288) > 130, "relative_bias": randn(2, 307), "cache_lengths": tensor([288, 150])}
    expected = reference.attention(**rows, **options)
    torch.testing.assert_close(attention(rows["q"], **pages, block_table=table, **options), expected)


def test_a_paged_cache_has_no_backward_pass():
    out = attention(**leaves(heads(1, 16)), block_table=tensor([[0]]))
    with pytest.raises(NotImplementedError, match="block_table"):
        out.sum().backward()


@pytest.mark.parametrize("op", [attention, reference.attention])
def test_each_sequence_is_aligned_to_its_own_last_key(op):
    q, k, v = randn(1, 1, 12, 8), randn(1, 1, 27, 8), torch.eye(27, device=DEVICE)[None, None]
    weights = op(q, k, v, causal=True, cu_seqlens=(offsets([4, 4, 4]), offsets([10, 9, 8])))[0, 0]
    assert torch.equal(weights.cpu() > 0, torch.block_diag(*(torch.ones(4, n).tril(n - 4) for n in (10, 9, 8))).bool())


@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize("spoilt", ["q", "k", "v", "d_out"])
def test_a_nan_stays_in_its_sequence(always_long, dtype, backend, spoilt):
    inputs, cu_seqlens = heads(200, 200, n_heads=1, dtype=dtype), offsets([3, 30, 20, 5, 142])
    inputs["d_out"] = inputs["q"].clone()
    inputs[spoilt][:, :, 33:53] = torch.nan
    with tf.backend(backend):
        results = with_gradients(inputs, inputs.pop("d_out"), cu_seqlens=cu_seqlens, return_lse=True)
    assert all(result[:, :, :33].isfinite().all() and result[:, :, 53:].isfinite().all() for result in results)
    assert any(result[:, :, 33:53].isnan().all() for result in results)


@pytest.mark.parametrize("hint", [1, 16, 1000])
def test_a_wrong_longest_length_changes_no_result(hint):
    inputs, options = heads(50, 50, kv_heads=1), {"causal": True, "cu_seqlens": offsets([1, 0, 45, 2, 2])}
    result = general_attention(**inputs, **options, max_seqlen_q=hint)
    torch.testing.assert_close(result, reference.attention(**inputs, **options))


@pytest.mark.parametrize("seed", range(8))
def test_bad_values_on_the_device_never_reach_outside_the_tensors(work, monkeypatch, always_long, seed):
    """The interpreter's watch and the simulator both fail at a stray access. Sequences may overlap, and race."""
    monkeypatch.setattr(sequence_checks, "is_on_host", lambda tensor: False)
    monkeypatch.setattr("benchmarks.offline.work._Launch.check_stores", lambda launch: None)
    rng = random.Random(seed)

    def wild(count):
        return tensor([rng.choice((-(2**40), -1, 0, 1, 7, 40, 61, 2**31 - 1, 2**40)) for _ in range(count)])

    inputs = leaves(
        heads(60, 60, n_heads=1, dtype=torch.float16) | {"relative_bias": randn(1, 21), "bias": randn(60, 60)}
    )
    attention(**inputs, cu_seqlens=(wild(5), wild(5)), cache_lengths=wild(4), causal=True).sum().backward()
    q, k, v = heads(60, 16, batch=4, n_heads=1, dtype=torch.float16).values()
    attention(q[:1], k, v, cu_seqlens=wild(5), cache_lengths=wild(4), block_table=wild(12).view(4, 3))
    general_attention(q, k, v, cache_lengths=wild(4), cache_starts=wild(4), cache_rows=wild(4))
    assert work.launches["attention_forward"] == 3


def test_a_page_that_does_not_exist_reads_as_zeros(monkeypatch):
    monkeypatch.setattr(sequence_checks, "is_on_host", lambda tensor: False)
    inputs = heads(1, 16, batch=2)
    assert not attention(**inputs, block_table=tensor([[2], [-1]])).any()


@pytest.mark.interpreter
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("group", [1, 4])
def test_a_ragged_batch_costs_no_more_flops_than_its_sequences_alone(work, causal, group):
    lengths = [130, 1, 0, 17, 16, 257, 5]
    inputs = heads(sum(lengths), sum(lengths), n_heads=group, kv_heads=1, size=64, dtype=torch.float16)
    with_gradients(inputs, inputs["q"], cu_seqlens=offsets(lengths), causal=causal, return_lse=True)
    together = work.flops
    for start, end in pairwise(offsets(lengths).tolist()):
        part = {name: x[:, :, start:end] for name, x in inputs.items()}
        with_gradients(part, part["q"], causal=causal, return_lse=True)
    assert 0 < together <= work.flops - together


@pytest.mark.interpreter
@pytest.mark.parametrize("is_ragged", [False, True])
def test_paged_decoding_reads_each_key_and_value_once(work, is_ragged):
    lengths, rows = [2048, 777], heads(1, 2048, batch=2, n_heads=8, kv_heads=2, size=128, dtype=torch.bfloat16)
    pages, table = scatter_into_pages(rows, lengths, 16)
    q, cu_seqlens = (rows["q"].transpose(0, 2), offsets([1, 1])) if is_ragged else (rows["q"], None)
    attention(q, **pages, block_table=table, cache_lengths=tensor(lengths), cu_seqlens=cu_seqlens, causal=True)
    used = sum(lengths) * 2 * 128 * 2
    assert work.loaded_from[pages["k"].data_ptr()] == work.loaded_from[pages["v"].data_ptr()] == used
    assert work.bytes_loaded + work.bytes_stored <= 1.2 * 2 * used


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"cu_seqlens": [0, 4]}, TypeError, "cu_seqlens must be one tensor or a pair"),
        ({"cu_seqlens": tensor([0.0, 4])}, TypeError, "cu_seqlens must have dtype integer"),
        ({"cu_seqlens": tensor([0])}, ValueError, r"shape \(sequences \+ 1,\)"),
        ({"cu_seqlens": (tensor([0, 4]), tensor([0, 4, 16]))}, ValueError, r"cu_seqlens_k must have shape \(2,\)"),
        ({"cu_seqlens": (tensor([0, 2, 4]), None)}, ValueError, "a row for each of the 2 sequences"),
        ({"cu_seqlens": tensor([0, 4]), "q": randn(2, 2, 4, 16)}, ValueError, "batch of one row"),
        ({"cu_seqlens": tensor([0, 4]), "relative_bias": randn(2, 8)}, ValueError, "2 × reach"),
        ({"cu_seqlens": tensor([0, 4]), "segment_ids": arange(16)[None]}, ValueError, "must be a pair"),
        ({"cu_seqlens": (tensor([0, 4]),) * 2, "block_table": tensor([[0]])}, ValueError, "cache_lengths"),
        ({"block_table": tensor([0])}, ValueError, r"block_table must have shape \(1, pages\)"),
        ({"block_table": tensor([[0]])} | heads(4, 24), ValueError, "power of two of at least 16 tokens, not 24"),
        ({"sinks": randn(3)}, ValueError, r"sinks must have shape \(2,\)"),
        ({"alibi_slopes": randn(2, 2)}, ValueError, r"alibi_slopes must have shape \(2,\) or \(1, 2\)"),
        ({"alibi_slopes": randn(2).requires_grad_()}, ValueError, "alibi_slopes get no gradient"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        attention(**heads(4, 16) | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cu_seqlens": [0, 3, 2, 16]}, "cu_seqlens holds 3, but the next offset is smaller"),
        ({"cu_seqlens": [0, 17]}, "cu_seqlens holds 17, but there are 16 tokens"),
        ({"cu_seqlens": [-1, 16]}, "cu_seqlens holds -1"),
        ({"block_table": [[0, 1]], "cache_lengths": [17]}, "block_table holds 1, but the cache has 1 pages"),
    ],
)
def test_bad_values_on_the_host_are_named(options, message):
    x = torch.randn(1, 1, 16, 8)
    with pytest.raises(ValueError, match=message):
        attention(x, x, x, **{name: torch.tensor(values) for name, values in options.items()})

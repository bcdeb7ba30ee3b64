"""flash-attn 2's interface, beside its documented meaning, which `expected` spells out with none of our code."""

import inspect
import random

import pytest
import torch

import tritonformer as tf
from benchmarks.offline.torch_work import TorchWork
from tests.support import DEVICE, arange, assert_close, forbid_host_reads, randn, tensor
from tritonformer import flash_attn as fa
from tritonformer.dropin import flash_kvcache
from tritonformer.ops import sequence_checks

both_backends = pytest.mark.parametrize("backend", ["triton", "reference"])


def expected(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
    """One sequence, [tokens, heads, size]. Gives the output and the log-sum-exp."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * (softmax_scale or q.shape[2] ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    ahead = arange(len(k)) - (arange(len(q))[:, None] + len(k) - len(q))
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * ahead.abs()
    left, right = (torch.inf if side < 0 else side for side in window_size)
    seen = (ahead >= -left) & (ahead <= (0 if causal else right))
    blind = ~seen.any(1)
    scores = scores.masked_fill(~(seen | blind[:, None]), -torch.inf)
    out = torch.einsum("hij,jhd->ihd", scores.softmax(2) * ~blind[:, None], v)
    return out, scores.logsumexp(2).masked_fill(blind, torch.inf)


def draw_options(rng, n_sequences, n_heads):
    choices = {
        "softmax_scale": 0.3,
        "causal": True,
        "window_size": (rng.choice((-1, 0, 9)), rng.choice((-1, 0, 4))),
        "softcap": 2.0,
        "alibi_slopes": randn(*rng.choice(((n_heads,), (n_sequences, n_heads))), scale=0.2).abs(),
    }
    return {name: value for name, value in choices.items() if rng.random() < 0.5}


def expected_of_each(qs, ks, vs, options):
    def own(n):
        slopes = options.get("alibi_slopes")
        return options | ({"alibi_slopes": slopes[n]} if slopes is not None and slopes.dim() == 2 else {})

    return zip(*(expected(*each, **own(n)) for n, each in enumerate(zip(qs, ks, vs, strict=True))), strict=True)


def test_the_signatures():
    rest = (
        "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
        "deterministic=False, return_attn_probs=False"
    )
    lengths = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"

    def signature(name):
        parameters = inspect.signature(getattr(fa, name)).parameters.values()
        return ", ".join(str(each.replace(annotation=each.empty)) for each in parameters)

    assert {name.removeprefix("flash_attn_"): signature(name) for name in fa.__all__} == {
        "func": f"q, k, v, {rest}",
        "qkvpacked_func": f"qkv, {rest}",
        "kvpacked_func": f"q, kv, {rest}",
        "varlen_func": f"q, k, v, {lengths}, {rest}, block_table=None",
        "varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {rest}",
        "varlen_kvpacked_func": f"q, kv, {lengths}, {rest}",
        "with_kvcache": "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
        "cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
        "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
        "return_softmax_lse=False",
    }


@both_backends
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("packing", ["", "qkvpacked_", "kvpacked_"])
@pytest.mark.parametrize("varlen", ["", "varlen_"])
def test_any_mix_of_options_forward_and_backward(work, backend, varlen, packing, seed):
    rng = random.Random(varlen + packing + str(seed))
    q_lengths, k_lengths = (
        [rng.choice((0, 3, 30)), rng.randint(1, 40)] if varlen else [rng.randint(1, 40)] * 2 for _ in "qk"
    )
    k_lengths, kv_heads = (q_lengths, 2) if packing == "qkvpacked_" else (k_lengths, 1)
    q, k, v = randn(sum(q_lengths), 2, 8), randn(sum(k_lengths), kv_heads, 8), randn(sum(k_lengths), kv_heads, 8)
    inputs, options = [x.requires_grad_() for x in (q, k, v)], draw_options(rng, 2, 2)
    outs, lses = expected_of_each(q.split(q_lengths), k.split(k_lengths), v.split(k_lengths), options)
    wanted = (torch.cat(outs), torch.cat(lses, 1)) if varlen else (torch.stack(outs), torch.stack(lses))

    offsets = [tensor([0, lengths[0], sum(lengths)], torch.int32) for lengths in (q_lengths, k_lengths)]
    ragged = [offsets[0], max(q_lengths)] if packing == "qkvpacked_" else [*offsets, max(q_lengths), max(k_lengths)]
    given = {
        "": inputs,
        "qkvpacked_": [torch.stack(inputs, 1)] if kv_heads == 2 else None,
        "kvpacked_": [q, torch.stack((k, v), 1)],
    }
    arguments = [*given[packing], *ragged] if varlen else [x.unflatten(0, (2, -1)) for x in given[packing]]
    function = getattr(fa, f"flash_attn_{varlen}{packing}func")
    with tf.backend(backend):
        out, lse, weights = function(*arguments, **options, deterministic=True, return_attn_probs=True)
        assert torch.equal(out, function(*arguments, **options))
    assert out.is_contiguous() and weights.shape == (0,) and bool(work.launches) == (backend == "triton")
    assert_close((out, lse), wanted)
    assert_close(*(torch.autograd.grad(x.sin().sum(), inputs) for x in (out, wanted[0])))


def test_cpu_tensors_run_without_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    q = torch.randn(1, 9, 2, 8)
    with tf.backend("auto"):
        assert_close(fa.flash_attn_func(q, q, q)[0].to(DEVICE), expected(*[q[0].to(DEVICE)] * 3)[0])


def test_varlen_on_pages():
    q, pages, table = randn(22, 2, 8), randn(5, 16, 1, 8), tensor([[4, 1, 2], [0, -1, -1]], torch.int32)
    rows = [pages[[4, 1, 2]].flatten(0, 1)[:35], pages[0, :9]]
    offsets = tensor([0, 21, 22], torch.int32), tensor([0, 35, 44], torch.int32)
    out = fa.flash_attn_varlen_func(q, pages, -pages, *offsets, tensor(21), 35, causal=True, block_table=table)
    outs, _ = expected_of_each(q.split([21, 1]), rows, [-row for row in rows], {"causal": True})
    assert_close(out, torch.cat(outs))


def rotated(x, angles, interleaved):
    """As complex numbers. `angles` is [tokens, pairs]."""
    x, half = x.clone(), angles.shape[1]
    real, imaginary = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    )
    turned = torch.complex(x[..., real], x[..., imaginary]) * (1j * angles[:, None]).exp()
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


@both_backends
@pytest.mark.parametrize("seed", range(16))
def test_any_mix_of_cache_options(work, backend, seed):
    rng = random.Random(seed)
    storage, n_queries = ("rows", "chosen rows", "pages", "pages")[seed % 4], rng.choice((1, 1, 3, 20))
    n_new = rng.choice((None, n_queries, n_queries, 2))
    lengths, q = [rng.randint(0, 44), rng.randint(1, 44)], randn(2, n_queries, 4, 16)
    starts = [rng.randint(0, length) for length in lengths] if rng.random() < 0.4 else [0, 0]
    options = draw_options(rng, 2, 4)
    cache = {"cache_seqlens": tensor(lengths, torch.int32), "num_splits": rng.choice((0, 0, 3))}
    cache["cache_leftpad"] = tensor(starts, torch.int32) if any(starts) else None

    # Where each slot of each sequence lies in the flattened cache.
    k_cache, v_cache = (randn(*((12, 16) if storage == "pages" else (3, 64)), 2, 16) for _ in "kv")
    places = arange(192).view(3, 64)[:2]
    if storage == "pages":
        cache["block_table"] = torch.randperm(12)[:8].view(2, 4).int().to(DEVICE)
        places = arange(192).view(12, 16)[cache["block_table"]].flatten(1)
    elif storage == "chosen rows":
        cache["cache_batch_idx"], places = tensor([2, 0], torch.int32), arange(192).view(3, 64)[[2, 0]]
    ks, vs, qs = k_cache.flatten(0, 1).clone(), v_cache.flatten(0, 1).clone(), q.clone()

    if n_new is not None:
        cache |= {"k": randn(2, n_new, 2, 16), "v": randn(2, n_new, 2, 16)}
        angles, interleaved = randn(64, rng.choice((4, 8))) * (rng.random() < 0.7), rng.random() < 0.5
        if angles.any():
            cache |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "rotary_interleaved": interleaved}
        advance = options.get("causal") or options.get("window_size", (-1, -1)) != (-1, -1)
        for row, length in enumerate(lengths):
            new = slice(length, length + n_new)
            ks[places[row, new]], vs[places[row, new]] = (
                rotated(cache["k"][row], angles[new], interleaved),
                cache["v"][row],
            )
            qs[row] = rotated(q[row], angles[length + arange(n_queries) * advance], interleaved)
    used = [places[row, starts[row] : lengths[row] + (n_new or 0)] for row in range(2)]
    outs, lses = expected_of_each(qs, [ks[slots] for slots in used], [vs[slots] for slots in used], options)

    with tf.backend(backend):
        result = fa.flash_attn_with_kvcache(q, k_cache, v_cache, **cache, **options, return_softmax_lse=True)
    assert_close(result, (torch.stack(outs), torch.stack(lses)))
    assert_close((k_cache.flatten(0, 1), v_cache.flatten(0, 1)), (ks, vs))
    assert cache["cache_seqlens"].tolist() == lengths and bool(work.launches) == (backend == "triton")


def step_arguments(**changes):
    tensors = {"q": randn(2, 1, 4, 16), "k_cache": randn(4, 16, 2, 16), "v_cache": randn(4, 16, 2, 16)}
    tensors |= {
        "k": randn(2, 1, 2, 16),
        "v": randn(2, 1, 2, 16),
        "rotary_cos": randn(32, 8),
        "rotary_sin": randn(32, 8),
    }
    return tensors | {"cache_seqlens": tensor([16, 3]), "block_table": tensor([[3, 1], [0, -1]])} | changes


def test_a_step_is_one_launch_to_rotate_and_append_and_one_to_attend(work):
    arguments = step_arguments()
    with forbid_host_reads(), TorchWork() as others:
        fa.flash_attn_with_kvcache(**arguments)
    assert work.launches == {"attention_cache_update": 1, "attention_decode": 1} and not others.launches


def test_one_length_for_all_and_none():
    q, cache = randn(2, 1, 2, 8), randn(2, 9, 2, 8)
    for length in (5, None):
        wanted = fa.flash_attn_func(q, cache[:, :length], cache[:, :length])
        assert_close(fa.flash_attn_with_kvcache(q, cache, cache, cache_seqlens=length), wanted)


def test_compiled_it_still_writes_the_cache():
    arguments = step_arguments()
    copies = {name: value.clone() for name, value in arguments.items()}
    compiled = torch.compile(fa.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    assert_close(compiled(**arguments), fa.flash_attn_with_kvcache(**copies))
    assert_close(arguments, copies)


def test_varlen_compiles_whole_for_any_lengths(work):
    compiled = torch.compile(fa.flash_attn_varlen_qkvpacked_func, fullgraph=True, dynamic=True, backend="aot_eager")
    for offsets in ([0, 20, 23], [0, 4, 9, 40]):
        qkv = randn(offsets[-1], 3, 2, 8).requires_grad_()
        outs = [
            function(qkv, tensor(offsets), 31, causal=True)
            for function in (compiled, fa.flash_attn_varlen_qkvpacked_func)
        ]
        assert_close(*((out, torch.autograd.grad(out.sin().sum(), qkv)) for out in outs))
    assert work.launches["attention_dkdv"] == 4


def test_training_through_the_cache_is_refused():
    out = fa.flash_attn_with_kvcache(**step_arguments(k=randn(2, 1, 2, 16).requires_grad_()))
    with pytest.raises(NotImplementedError, match="flash_attn_with_kvcache has no backward pass"):
        out.sum().backward()


@pytest.mark.parametrize(
    "changes",
    [
        {"cache_seqlens": [32, 2**40]},
        {"block_table": [[3, 4], [-1, 0]]},
        {"block_table": None, "cache_seqlens": [3, 3], "cache_batch_idx": [-1, 4]},
    ],
)
def test_on_the_device_a_token_with_no_place_is_dropped(monkeypatch, changes):
    for module in (sequence_checks, flash_kvcache):
        monkeypatch.setattr(module, "is_on_host", lambda tensor: False)
    arguments = step_arguments(**{name: value and tensor(value) for name, value in changes.items()})
    before = arguments["k_cache"].clone(), arguments["v_cache"].clone()
    assert fa.flash_attn_with_kvcache(**arguments).isfinite().all()
    assert_close((arguments["k_cache"], arguments["v_cache"]), before)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache_seqlens": 16, "block_table": None}, "cache_seqlens is 16, but it must be 0 to 15"),
        ({"cache_seqlens": tensor([-1, 3])}, "cache_seqlens holds -1"),
        ({"cache_seqlens": tensor([3, 16])}, "block_table holds -1"),
        ({"cache_seqlens": tensor([3])}, r"cache_seqlens must have shape \(2,\)"),
        ({"cache_seqlens": None}, "with cache_seqlens"),
        ({"cache_leftpad": tensor([0, 4])}, "cache_leftpad holds 4"),
        ({"cache_batch_idx": tensor([0, 1])}, "cache_batch_idx cannot be combined"),
        ({"cache_batch_idx": tensor([0, 4]), "block_table": None, "cache_seqlens": 3}, "cache_batch_idx holds 4"),
        ({"v": None}, "k and v must be given together"),
        ({"v": randn(2, 2, 2, 16)}, r"v must have shape \(2, 1, 2, 16\)"),
        ({"rotary_sin": None}, "must be given together"),
        ({"rotary_cos": randn(8, 8), "rotary_sin": randn(8, 8)}, "at least 32 positions"),
        ({"alibi_slopes": randn(3)}, "alibi_slopes must have shape"),
        ({"window_size": 5}, "window_size must be two integers"),
        ({"num_splits": -1}, "num_splits"),
        ({"q": randn(2, 4, 16)}, r"q must be \[batch, tokens, heads, head size\]"),
    ],
)
def test_bad_arguments_are_named_before_the_cache_is_written(changes, message):
    arguments = {
        name: value.cpu() if torch.is_tensor(value) else value for name, value in step_arguments(**changes).items()
    }
    before = arguments["k_cache"].clone()
    with tf.backend("auto"), pytest.raises(ValueError, match=message):
        fa.flash_attn_with_kvcache(**arguments)
    assert torch.equal(arguments["k_cache"], before)


def test_what_cannot_be_honoured_is_refused_by_name():
    qkv = randn(1, 4, 3, 2, 8)
    with pytest.raises(NotImplementedError, match="return_attn_probs"):
        fa.flash_attn_qkvpacked_func(qkv, 0.1, return_attn_probs=True)
    with pytest.raises(ValueError, match=r"kv must be \[batch, tokens, 2, heads, head size\]"):
        fa.flash_attn_kvpacked_func(qkv[:, :, 0], qkv)

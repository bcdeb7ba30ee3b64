"""flash-attn 2's function for decoding and chunked prefill on a KV cache."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.attention.call import CacheUpdate
from ..ops.attention import attends_on_kernels, general_attention
from ..ops.attention_checks import check_heads, check_numbers, check_per_head
from ..ops.checks import check_tensor
from ..ops.kv_cache import update_cache
from ..ops.sequence_checks import Sequences, check_range, check_sequences, is_on_host
from .flash_attention import heads_first, options_of, tokens_first


class _NoGradient(torch.autograd.Function):
    """flash-attn's result has no history, so a model trained through it would silently lose gradients."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        raise NotImplementedError("flash_attn_with_kvcache has no backward pass")


def _check_new_tokens(q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor) -> None:
    n_batch, n_kv_heads, n_new = q.shape[0], k_cache.shape[1], k.shape[2]
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        check_tensor(name, new.transpose(1, 2), q, q.dtype, (n_batch, n_new, n_kv_heads, cache.shape[3]))


def _check_rotary(cos: Tensor | None, sin: Tensor | None, q: Tensor, capacity: int) -> None:
    if cos is None or sin is None:
        raise ValueError("rotary_cos and rotary_sin must be given together")
    check_tensor("rotary_cos", cos, q, "float")
    check_tensor("rotary_sin", sin, q, "float", cos.shape)
    if cos.dim() != 2 or cos.shape[0] < capacity or not 0 < 2 * cos.shape[1] <= q.shape[3]:
        wanted = f"(at least {capacity} positions, at most {q.shape[3] // 2} angles)"
        raise ValueError(f"rotary_cos must have shape {wanted}, not {tuple(cos.shape)}")


def _check_cache(q: Tensor, k_cache: Tensor, sequences: Sequences, n_new: int, given_length: Any) -> int:
    """Returns the capacity of a sequence. All is checked before anything is written."""
    _, _, lengths, starts, rows, _ = sequences
    for name, tensor in (("cache_seqlens", lengths), ("cache_leftpad", starts), ("cache_batch_idx", rows)):
        check_tensor(name, tensor, q, "integer", (q.shape[0],))
    on_host = is_on_host(q)
    if on_host and lengths is not None:  # the new tokens' pages count too
        sequences = sequences._replace(cache_lengths=lengths.long() + n_new)
    _, capacity = check_sequences(q, k_cache, sequences)
    room = f"it must be 0 to {capacity - n_new}, for {n_new} new tokens in a cache of {capacity}"
    if isinstance(given_length, int) and not 0 <= given_length <= capacity - n_new:
        raise ValueError(f"cache_seqlens is {given_length}, but {room}")
    if on_host and lengths is not None:
        check_range("cache_seqlens", lengths.numpy(), 0, capacity - n_new, room)
    if on_host and starts is not None:
        limit = capacity if lengths is None else lengths.numpy()
        check_range("cache_leftpad", starts.numpy(), 0, limit, "it must be 0 to that row's cache_seqlens")
    if on_host and rows is not None:
        check_range("cache_batch_idx", rows.numpy(), 0, len(k_cache) - 1, f"the cache has {len(k_cache)} rows")
    return capacity


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """q [B, L, H, D] over caches [rows, S, Hkv, D] or, with `block_table`, [pages, page size, Hkv, D].

    k and v, if given, are first written in place after each sequence's `cache_seqlens` slots. With rotary tables, k
    and q are rotated to those slots' positions; with neither `causal` nor a window, every query takes the first.
    """
    options = options_of(softmax_scale, causal, window_size, softcap, alibi_slopes)
    trained = [x for x in (q, k_cache, v_cache, k, v) if isinstance(x, Tensor) and x.requires_grad]
    q, k_cache, v_cache = heads_first("q", q), heads_first("k_cache", k_cache), heads_first("v_cache", v_cache)
    check_heads(q, k_cache, v_cache, same_batch=False)
    rotates = rotary_cos is not None or rotary_sin is not None
    if (k is None) != (v is None) or (k is None and rotates) or (k is not None and cache_seqlens is None):
        raise ValueError("k and v must be given together and with cache_seqlens, and rotary_cos needs all three")
    if cache_batch_idx is not None and block_table is not None:
        raise ValueError("cache_batch_idx cannot be combined with a block_table: index the table instead")
    if not isinstance(num_splits, int) or num_splits < 0:
        raise ValueError(f"num_splits must be an integer of at least 0, not {num_splits}")
    if cache_batch_idx is block_table is None and len(k_cache) > len(q):
        k_cache, v_cache = k_cache[: len(q)], v_cache[: len(q)]
    lengths: Any = cache_seqlens
    if isinstance(cache_seqlens, (int, torch.SymInt)):
        lengths = q.new_full((len(q),), cache_seqlens, dtype=torch.int32)
    new = None if k is None or v is None else (heads_first("k", k), heads_first("v", v))
    sequences = Sequences(None, None, lengths, cache_leftpad, cache_batch_idx, block_table)
    capacity = _check_cache(q, k_cache, sequences, 0 if new is None else new[0].shape[2], cache_seqlens)

    with torch.no_grad():
        if new is not None:
            _check_new_tokens(q, *new, k_cache, v_cache)
            if rotates:
                _check_rotary(rotary_cos, rotary_sin, q, capacity)
            check_per_head(q, None, alibi_slopes, None, len(q), capacity)
            check_numbers(softmax_scale, options["softcap"], 0.0)
            attends_on_kernels(q, max(q.shape[3], v_cache.shape[3]))  # which may refuse
            q, lengths = update_cache(
                CacheUpdate(
                    q, *new, k_cache, v_cache, rotary_cos, rotary_sin, lengths, cache_batch_idx, block_table,
                    rotary_interleaved, queries_advance=causal or options["window"] is not None,
                )
            )  # fmt: skip
        options |= {"cache_lengths": lengths, "cache_starts": cache_leftpad, "cache_rows": cache_batch_idx}
        options |= {"block_table": block_table, "num_splits": num_splits or None, "return_lse": return_softmax_lse}
        out, *lse = tokens_first(general_attention(q, k_cache, v_cache, **options))
    if trained and torch.is_grad_enabled():
        out = _NoGradient.apply(out, *trained)
    return (out, *lse) if return_softmax_lse else out

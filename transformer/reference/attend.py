"""The twin of attention."""

from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .layers import widened
from .sequences import CuSeqlens, gathered, split_sequences

Window = tuple[int | None, int | None]
SegmentIds = Tensor | tuple[Tensor, Tensor]


def _query_positions(n_queries: int, n_slots: int, cache_lengths: Tensor | None, device: torch.device) -> Tensor:
    """[B or 1, L]: the queries are the last L of the keys in use."""
    n_keys = n_slots if cache_lengths is None else cache_lengths.long().clamp(0, n_slots)[:, None]
    return torch.arange(-n_queries, 0, device=device)[None] + n_keys


def _for_each_query_head(cached: Tensor, n_heads: int, cache_lengths: Tensor | None) -> Tensor:
    """K or V with its heads repeated, and zeros in the unused slots, which may hold NaN."""
    if cache_lengths is not None:
        slots = torch.arange(cached.shape[2], device=cached.device)
        cached = cached.masked_fill(slots[:, None] >= cache_lengths[:, None, None, None], 0)
    return cached if cached.shape[1] == n_heads else cached.repeat_interleave(n_heads // cached.shape[1], dim=1)


def attention_scores(
    q: Tensor,
    k: Tensor,
    *,
    causal: bool = False,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    relative_bias: Tensor | None = None,
    window: Window | None = None,
    segment_ids: SegmentIds | None = None,
    cache_lengths: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    top_left: bool = False,
) -> Tensor:
    """[B, H, L, S], with −inf wherever a key is hidden. `top_left` puts query i at position i."""
    n_queries, n_slots = q.shape[2], k.shape[2]
    k = _for_each_query_head(k, q.shape[1], cache_lengths)
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    # An unscaled product would overflow float16 early.
    scores = widened((q * scale) @ k.mT) if q.dtype is torch.float16 else widened(q @ k.mT) * scale
    keys = torch.arange(n_slots, device=q.device)
    positions = _query_positions(n_queries, n_slots, cache_lengths, q.device)
    if top_left:
        positions = torch.arange(n_queries, device=q.device)[None]
    offsets = keys - positions[:, None, :, None]

    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if relative_bias is not None:
        entries = (offsets[:, 0] + n_slots - 1).clamp(max=relative_bias.shape[1] - 1)
        scores = scores + relative_bias.to(scores.dtype)[:, entries].transpose(0, 1)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.to(scores.dtype)[..., None, None] * offsets.abs()
    if bias is not None:
        scores = scores + bias.to(scores.dtype)

    left, right = window or (None, None)
    conditions = [] if mask is None else [mask]
    if causal:
        conditions.append(offsets <= 0)
    if left is not None:
        conditions.append(offsets >= -left)
    if right is not None:
        conditions.append(offsets <= right)
    if cache_lengths is not None:
        conditions.append(keys < cache_lengths[:, None, None, None])
    if segment_ids is not None:
        if isinstance(segment_ids, Tensor):  # a query takes the id at its position
            segment_ids = segment_ids.gather(1, positions.clamp(min=0).expand(len(segment_ids), -1)), segment_ids
        query_ids, key_ids = segment_ids
        conditions.append(query_ids[:, None, :, None] == key_ids[:, None, None, :])
    return torch.where(reduce(torch.logical_and, conditions), scores, -torch.inf) if conditions else scores


def with_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """A sink is one more score in each row, of a key with no value."""
    if sinks is None:
        return scores
    return torch.cat((scores, sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)), dim=3)


def attention_weights(scores: Tensor) -> Tensor:
    """The softmax, except that a row with nothing visible gives zeros and takes no gradient."""
    empty = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


def _log_sum_exp(scores: Tensor) -> Tensor:
    empty = scores.isneginf().all(-1)
    scores = scores.masked_fill(empty[..., None], 0)
    # Without the shift, torch's gradient loses the count of keys in a row of finfo.min.
    shift = scores.detach().amax(-1) if scores.shape[-1] else scores.new_zeros(())
    return (shift + (scores - shift[..., None]).logsumexp(-1)).masked_fill(empty, -torch.inf)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, *, sinks: Tensor | None, dropout_p: float, return_lse: bool, **options: Any
) -> tuple[Tensor, ...]:
    scores = with_sinks(attention_scores(q, k, **options), sinks)
    weights = attention_weights(scores)
    weights = F.dropout(weights if sinks is None else weights[..., :-1], dropout_p)
    out = weights.to(v.dtype) @ _for_each_query_head(v, q.shape[1], options["cache_lengths"])
    return (out, _log_sum_exp(scores)) if return_lse else (out,)


def general_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens: CuSeqlens | None = None,
    cache_lengths: Tensor | None = None,
    cache_starts: Tensor | None = None,
    cache_rows: Tensor | None = None,
    block_table: Tensor | None = None,
    **options: Any,
) -> Any:
    """Gathers a cache into rows, and runs each sequence of a ragged batch alone."""
    k, v, cache_lengths = gathered(k, v, cache_lengths, cache_starts, cache_rows, block_table)
    options = {"sinks": None, "dropout_p": 0.0, "return_lse": False, "cache_lengths": cache_lengths} | options
    if cu_seqlens is None:
        results = _attend(q, k, v, **options)
    else:
        parts = [_attend(**part) for part in split_sequences(q, k, v, cu_seqlens, block_table is not None, options)]
        results = tuple(torch.cat(each, dim=2) for each in zip(*parts, strict=True))
    return results if options["return_lse"] else results[0]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    relative_bias: Tensor | None = None,
    window: Window | None = None,
    segment_ids: SegmentIds | None = None,
    cache_lengths: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    cu_seqlens: CuSeqlens | None = None,
    block_table: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    deterministic: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    return general_attention(
        q,
        k,
        v,
        causal=causal,
        mask=mask,
        bias=bias,
        relative_bias=relative_bias,
        window=window,
        segment_ids=segment_ids,
        cache_lengths=cache_lengths,
        scale=scale,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        cu_seqlens=cu_seqlens,
        block_table=block_table,
        dropout_p=dropout_p,
        return_lse=return_lse,
    )

"""The attention op."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from ..kernels.attention.call import AttentionCall
from ..reference import CuSeqlens, SegmentIds, Window
from .attention_checks import band_of, check_heads, check_numbers, check_per_head, over_scores, segment_ids_of
from .attention_op import attention_op
from .backends import runs_kernels
from .sequence_checks import Sequences, check_sequences, offsets_of
from .tensors import autocast, dropout_seed


def attends_on_kernels(like: Tensor, head_size: int) -> bool:
    limit = 256 if like.dtype is torch.float32 else 512
    return runs_kernels(
        like, f"a head size above {limit} is not supported in {like.dtype}" if head_size > limit else None
    )


def general_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    top_left: bool = False,
    qkv: Tensor | None = None,
    cache_starts: Tensor | None = None,
    cache_rows: Tensor | None = None,
    max_seqlen_q: int | None = None,
    num_splits: int | None = None,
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
) -> Any:
    """`attention`, with more options for our own modules.

    Args:
        top_left: put query i at position i, as torch does.
        qkv: the tensor [B, H + 2·Hkv, L, D] that q, k and v were split from. Their gradients are then written
            side by side as its own, where autograd would have copied them together.
        cache_starts, cache_rows: integer [B]; the first slot of each sequence's keys, and its row of k and v.
        max_seqlen_q, num_splits: the most queries in a sequence, and how many programs share its keys in decoding.
            Both affect speed alone.
    """
    q, k, v = autocast(q, k, v)
    is_plain = cu_seqlens is cache_lengths is cache_starts is cache_rows is block_table is None
    check_heads(q, k, v, same_batch=cu_seqlens is cache_rows is block_table is None)
    (n_sequences, _, n_queries, size), n_slots, cu_seqlens_q, cu_seqlens_k = q.shape, k.shape[2], None, None
    if not is_plain:
        cu_seqlens_q, cu_seqlens_k = offsets_of(cu_seqlens, is_paged=block_table is not None)
        sequences = Sequences(cu_seqlens_q, cu_seqlens_k, cache_lengths, cache_starts, cache_rows, block_table)
        n_sequences, n_slots = check_sequences(q, k, sequences)
    mask = None if mask is None else over_scores("mask", mask, torch.bool, q, n_slots)
    bias = None if bias is None else over_scores("bias", bias, "float", q, n_slots)
    if not (relative_bias is alibi_slopes is sinks is None):
        check_per_head(q, relative_bias, alibi_slopes, sinks, n_sequences, n_slots if cu_seqlens is None else None)
    if dropout_p != 0 or not (scale is softcap is None):
        check_numbers(scale, softcap, dropout_p)
    query_ids = key_ids = None
    if segment_ids is not None:
        key_shape = (n_sequences if cu_seqlens_k is None else 1, n_slots)
        query_ids, key_ids = segment_ids_of(segment_ids, q, key_shape, cache_lengths, cu_seqlens_q, cu_seqlens_k)
    left, right = band_of(causal, window, n_queries + n_slots)

    on_kernels = attends_on_kernels(q, size if size > v.shape[3] else v.shape[3])
    if on_kernels and bias is not None and bias.dtype is torch.float64:
        bias = bias.float()  # its tiles would not fit in shared memory
    if qkv is not None and on_kernels and qkv.dtype is q.dtype and qkv.requires_grad:
        q, k, v = q.detach(), k.detach(), v.detach()
    else:
        qkv = None
    seed = dropout_seed(dropout_p, q) if on_kernels and dropout_p else None
    scale, softcap = (size or 1) ** -0.5 if scale is None else float(scale), None if softcap is None else float(softcap)
    top_left = top_left and not (left is right is None)
    call = AttentionCall(
        q, k, v, qkv, mask, bias, relative_bias, alibi_slopes, sinks, query_ids, key_ids,
        cu_seqlens_q, cu_seqlens_k, cache_lengths, cache_starts, cache_rows, block_table,
        seed, left, right, top_left, max_seqlen_q, num_splits, scale, softcap, float(dropout_p), return_lse,
        bool(deterministic),
    )  # fmt: skip
    out, lse = attention_op(call) if on_kernels else attention_op.twin(call)
    return (out, lse) if return_lse else out


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor: ...
def attention(  # type: ignore[misc]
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
    """Fused attention of q [B, H, L, D] over k [B, Hkv, S, D] and v [B, Hkv, S, Dv]. Hidden tiles cost nothing.

    Key j is at position j, and query i at p = i + n − L, where n is its row's cache length, or S. A query that
    sees no key gives zeros. Scores are scaled, soft-capped, biased and hidden, in that order.

    Args:
        causal: attend to j ≤ p, so that the last query sees the last key.
        mask: bool, broadcasts to [B, H, L, S]; True attends.
        bias: float, broadcasts to [B, H, L, S].
        relative_bias: float [H, L + S − 1]; adds entry j − p + S − 1.
        window: (left, right); attend to p − left ≤ j ≤ p + right. None leaves a side open.
        segment_ids: integer [B, S], or a pair for queries and keys; attend within equal ids.
        cache_lengths: integer [B]; later slots of k and v are never read.
        scale: 1/√D by default.
        softcap: scores become softcap × tanh(score / softcap).
        alibi_slopes: float [H] or [B, H]; adds −slope × |j − p|.
        sinks: float [H]; one more score in each row, of a key with no value.
        cu_seqlens: integer [B + 1], or a pair for queries and keys. The batch is then one row, and sequence b its
            tokens from offset b to offset b + 1. If the keys' offsets are None, k and v have a row for each sequence.
        block_table: integer [B, n]; the pages of each sequence, for k and v of [pages, Hkv, page size, D].
        dropout_p: the share of weights to drop, whether training or not.
        return_lse: also return the differentiable log-sum-exp, float32 [B, H, L].
        deterministic: make dQ repeat bit for bit, as torch.use_deterministic_algorithms(True) does for every call.
    """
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
        deterministic=deterministic,
    )

"""The online softmax, and the two numbers a row from which the backward pass rebuilds its weights.

`stats` is float32 [B, H, 2, L]: a row's maximum, and the inverse of its sum. One log-sum-exp would not do, since
next to a large maximum the sum rounds away. A row that sees nothing has a maximum of +inf, which makes every
weight zero.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..tiles import INF, LN2, wide
from .params import AttentionParams
from .scores import exponent, keep_scaled, level_of, log2_weights, sink_level
from .seqlen import SeqlenInfo

# A folded scale leaves the largest weight at 2 to the power of the maximum's rounding error, which float16 must hold.
LARGEST_FOLDED_LEVEL = tl.constexpr(2.0**28)


class Softmax(NamedTuple):
    row_max: tl.tensor  # [rows]
    row_sum: tl.tensor  # [rows], relative to row_max


@triton.jit
def finite_max(row_max: tl.tensor) -> tl.tensor:
    """A maximum that is safe to subtract: −inf less −inf would be NaN."""
    return tl.where(row_max == -INF, 0.0, row_max)


@triton.jit
def online_softmax(attn: AttentionParams, state: Softmax, scores: tl.tensor) -> tl.tuple:
    """Take in a tile of scores. Returns its weights, the factor for each row's earlier ones, and the new state."""
    row_max = tl.maximum(state.row_max, level_of(attn, tl.max(scores, 1)))
    shift = finite_max(row_max)
    weights = tl.exp2(log2_weights(attn, scores, shift[:, None]))
    decay = tl.exp2(exponent(attn, state.row_max, shift))
    return weights, decay, Softmax(row_max, state.row_sum * decay + tl.sum(weights, 1))


@triton.jit
def row_index(
    seq: SeqlenInfo, head: tl.tensor, queries: tl.tensor, PLANE: tl.constexpr = 0, PLANES: tl.constexpr = 1
) -> tl.tensor:
    """Into a contiguous [B, H, PLANES, L]."""
    return ((wide(seq.q_batch) * seq.n_heads + head) * PLANES + PLANE) * seq.q_total + seq.q_start + queries


@triton.jit
def finish_softmax(
    attn: AttentionParams, seq: SeqlenInfo, state: Softmax, head: tl.tensor, queries: tl.tensor, stats: tl.tensor,
    lse: tl.tensor,
) -> tl.tensor:
    """Add the sink, store whichever of `stats` and `lse` is wanted, and return the factor that normalises each row."""
    inside = queries < seq.n_queries
    row_max, row_sum, decay = state.row_max, state.row_sum, 1.0
    if attn.folds_scale:  # past that level, NaN rather than a wrong number
        row_sum = tl.where((tl.abs(row_max) < LARGEST_FOLDED_LEVEL) | (row_max == -INF), row_sum, float("nan"))
    if attn.sinks is not None:
        sink = sink_level(attn, head)
        row_max = tl.maximum(row_max, sink)
        decay = tl.exp2(exponent(attn, state.row_max, finite_max(row_max)))
        row_sum = row_sum * decay + tl.exp2(exponent(attn, sink, finite_max(row_max)))
    empty = row_sum == 0
    row_sum = tl.where(empty, 1.0, row_sum)
    inverse_sum = 1 / row_sum
    if stats is not None:
        tl.store(stats + row_index(seq, head, queries, 0, 2), tl.where(empty, INF, row_max), inside)
        tl.store(stats + row_index(seq, head, queries, 1, 2), inverse_sum, inside)
    if lse is not None:
        natural = (row_max * LN2 if attn.folds_scale else row_max) + tl.log2(row_sum) * LN2
        tl.store(lse + row_index(seq, head, queries), natural, inside)
    return keep_scaled(attn, inverse_sum * decay)


@triton.jit
def load_stats(stats: tl.tensor, seq: SeqlenInfo, head: tl.tensor, queries: tl.tensor) -> tl.tuple:
    """Queries past the end read as rows that see nothing."""
    inside = queries < seq.n_queries
    row_max = tl.load(stats + row_index(seq, head, queries, 0, 2), inside, other=INF)
    return row_max, tl.load(stats + row_index(seq, head, queries, 1, 2), inside, other=0.0)


@triton.jit
def weights_of(attn: AttentionParams, scores: tl.tensor, row_max: tl.tensor, inverse_sum: tl.tensor) -> tl.tensor:
    return tl.exp2(log2_weights(attn, scores, row_max)) * inverse_sum

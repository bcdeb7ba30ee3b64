"""The online softmax, and the two numbers a row from which the backward pass rebuilds its weights.

`stats` is float32 [B, H, 2, L]: a row's maximum, and the inverse of its sum. One log-sum-exp would not do, since
next to a large maximum the sum rounds away. A row that sees nothing has a maximum of +inf, which makes every
weight zero.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..tiles import INF, LN2
from .rules import Rules, Scope, head_index
from .scores import boosted, exponent, level_of, log2_weights

# A folded scale leaves the largest weight at 2 to the power of the maximum's rounding error, which float16 must hold.
LARGEST_FOLDED_LEVEL = tl.constexpr(2.0**28)


class Running(NamedTuple):
    row_max: tl.tensor  # [rows]
    row_sum: tl.tensor  # [rows], relative to row_max
    total: tl.tensor  # [rows, Dv], the weighted values, relative to row_max


@triton.jit
def start_softmax(ROWS: tl.constexpr, COLS: tl.constexpr) -> Running:
    return Running(tl.full([ROWS], -INF, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, COLS], tl.float32))


@triton.jit
def finite_max(row_max: tl.tensor) -> tl.tensor:
    """A maximum that is safe to subtract: −inf less −inf would be NaN."""
    return tl.where(row_max == -INF, 0.0, row_max)


@triton.jit
def absorb(rules: Rules, running: Running, scores: tl.tensor) -> tl.tuple:
    """Take in a tile of scores. Returns its weights, and the state to whose total the caller adds weights·V."""
    row_max = tl.maximum(running.row_max, level_of(rules, tl.max(scores, 1)))
    shift = finite_max(row_max)
    weights = tl.exp2(log2_weights(rules, scores, shift[:, None]))
    decay = tl.exp2(exponent(rules, running.row_max, shift))
    return weights, Running(row_max, running.row_sum * decay + tl.sum(weights, 1), running.total * decay[:, None])


@triton.jit
def _stats_of(stats: tl.tensor, scope: Scope, queries: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    return stats + (head_index(scope) * 2 + PLANE) * scope.n_queries + queries


@triton.jit
def finish_softmax(
    rules: Rules, scope: Scope, running: Running, queries: tl.tensor, stats: tl.tensor, lse: tl.tensor
) -> tl.tensor:
    """Store whichever of `stats` and `lse` is wanted, and return the output rows."""
    inside = queries < scope.n_queries
    row_max, row_sum = running.row_max, running.row_sum
    if rules.folds_scale:  # past that level, NaN rather than a wrong number
        row_sum = tl.where((tl.abs(row_max) < LARGEST_FOLDED_LEVEL) | (row_max == -INF), row_sum, float("nan"))
    empty = row_sum == 0
    row_sum = tl.where(empty, 1.0, row_sum)
    inverse_sum = 1 / row_sum
    if stats is not None:
        tl.store(_stats_of(stats, scope, queries, 0), tl.where(empty, INF, row_max), inside)
        tl.store(_stats_of(stats, scope, queries, 1), inverse_sum, inside)
    if lse is not None:
        natural = (row_max * LN2 if rules.folds_scale else row_max) + tl.log2(row_sum) * LN2
        tl.store(lse + head_index(scope) * scope.n_queries + queries, natural, inside)
    return running.total * boosted(rules, inverse_sum)[:, None]


@triton.jit
def load_stats(scope: Scope, stats: tl.tensor, queries: tl.tensor) -> tl.tuple:
    """Queries past the end read as rows that see nothing."""
    inside = queries < scope.n_queries
    row_max = tl.load(_stats_of(stats, scope, queries, 0), inside, other=INF)
    return row_max, tl.load(_stats_of(stats, scope, queries, 1), inside, other=0.0)


@triton.jit
def weights_of(rules: Rules, scores: tl.tensor, row_max: tl.tensor, inverse_sum: tl.tensor) -> tl.tensor:
    return tl.exp2(log2_weights(rules, scores, row_max)) * inverse_sum

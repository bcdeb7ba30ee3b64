"""The online softmax, and the two numbers a row from which the backward pass rebuilds its weights.

`stats` is float32 [B, H, 2, L]: a row's maximum, and log2 of its sum. One log-sum-exp would not do, since
next to a maximum of finfo.min the sum rounds away. With a folded scale there is no such bias, and the first
plane holds the two added up. A row that sees nothing has a maximum of +inf, which makes every weight zero.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..tiles import INF, LN2
from .rules import Rules, Scope, head_index
from .scores import boosted, exponent, level_of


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
    weights = tl.exp2(exponent(rules, level_of(rules, scores), shift[:, None]))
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
    empty = running.row_sum == 0
    row_sum = tl.where(empty, 1.0, running.row_sum)
    log_sum = tl.log2(row_sum)
    row_max = running.row_max
    if rules.folds_scale:
        row_max += log_sum
    if stats is not None:
        tl.store(_stats_of(stats, scope, queries, 0), tl.where(empty, INF, row_max), inside)
        if not rules.folds_scale:
            tl.store(_stats_of(stats, scope, queries, 1), log_sum, inside)
    if lse is not None:
        natural = row_max + log_sum * LN2 if not rules.folds_scale else row_max * LN2
        tl.store(lse + head_index(scope) * scope.n_queries + queries, natural, inside)
    return running.total * boosted(rules, 1 / row_sum)[:, None]


@triton.jit
def load_stats(rules: Rules, scope: Scope, stats: tl.tensor, queries: tl.tensor) -> tl.tuple:
    """Queries past the end read as rows that see nothing."""
    inside = queries < scope.n_queries
    row_max = tl.load(_stats_of(stats, scope, queries, 0), inside, other=INF)
    if rules.folds_scale:
        return row_max, tl.zeros_like(row_max)
    else:
        return row_max, tl.load(_stats_of(stats, scope, queries, 1), inside, other=0.0)


@triton.jit
def weights_of(rules: Rules, scores: tl.tensor, row_max: tl.tensor, log_sum: tl.tensor) -> tl.tensor:
    return tl.exp2(exponent(rules, level_of(rules, scores), row_max) - log_sum)

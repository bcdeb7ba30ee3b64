"""The forward loop over keys, shared by the forward and decode kernels."""

import triton
import triton.language as tl

from ..tiles import INF, Matrix, dot, load_tile, narrow
from .rules import Rules, Scope
from .scores import Tile, drop, is_faint, scores_of, survivors
from .softmax import Running, absorb, start_softmax
from .walk import FAINT, FULL, Walk, advance, count_steps, peek


@triton.jit
def attend(
    q: tl.tensor, k: Matrix, v: Matrix, rules: Rules, scope: Scope, walk: Walk, query: tl.tensor, queries: tl.tensor,
    split: tl.tensor, n_splits: tl.tensor,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, PRECISION: tl.constexpr,
) -> Running:
    """Run the tile `q` past share number `split` of the keys that `walk` visits."""
    BLOCK_Q: tl.constexpr = q.shape[0]
    BLOCK_D: tl.constexpr = q.shape[1]
    PHASES: tl.constexpr = 3 if walk.plan is not None and rules.bias is not None else 2
    running = start_softmax(BLOCK_Q, BLOCK_V)
    for PHASE in tl.static_range(PHASES):
        count = count_steps(rules, walk, PHASE)
        if PHASE == FAINT:
            lowest = tl.min(tl.where(queries < scope.n_queries, running.row_max, INF))
            count = tl.where(is_faint(rules, lowest), count, 0)
        first, end = count * split // n_splits, count * (split + 1) // n_splits

        # Without a guard, ptxas serialises the loop's wgmma instructions. Its first half removes a loop that can
        # never run, on which Triton 3.6 would crash.
        if (count > 0) & (end > first):
            peeked = peek(walk, first, PHASE)
            for step in range(first, end):
                index, peeked = advance(rules, walk, step, peeked, PHASE)
                key = index * BLOCK_K
                tile = Tile(query, key, queries[:, None], key + tl.arange(0, BLOCK_K)[None, :])
                keys = load_tile(k, key, 0, BLOCK_K, BLOCK_D, PHASE != FULL)
                products = dot(q, tl.trans(keys), None, PRECISION)  # [BLOCK_Q, BLOCK_K]
                scores, _ = scores_of(rules, scope, tile, products, PHASE != FULL)
                weights, running = absorb(rules, running, scores)
                weights = drop(rules, weights, survivors(rules, scope, tile, BLOCK_Q, BLOCK_K))
                values = load_tile(v, key, 0, BLOCK_K, BLOCK_V, PHASE != FULL)
                total = dot(narrow(weights, values.dtype), values, running.total, PRECISION)
                running = Running(running.row_max, running.row_sum, total)
    return running

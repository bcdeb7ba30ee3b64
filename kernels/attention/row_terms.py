"""What the later backward passes need of each query: its softmax statistics, and its delta, dO·O.

The dQ pass leaves them in one float32 buffer, [B, H, 3, L padded to whole tiles]. The padding reads as rows that
see nothing, so the loops that fetch these at every step do it with wide loads and no mask.
"""

import torch
import triton
import triton.language as tl

from ..configs import ceil_div
from ..tiles import INF
from .rules import Scope, head_index

PADDING = tl.constexpr(128)


def new_terms(q: torch.Tensor) -> torch.Tensor:
    padded = ceil_div(q.shape[2], PADDING.value) * PADDING.value
    return q.new_empty((*q.shape[:2], 3, padded), dtype=torch.float32)


@triton.jit
def _planes(terms: tl.tensor, scope: Scope, queries: tl.tensor) -> tl.tuple:
    padded = (scope.n_queries + PADDING - 1) // PADDING * PADDING
    first = terms + head_index(scope) * 3 * padded + queries
    return first, first + padded, first + 2 * padded


@triton.jit
def store_terms(
    terms: tl.tensor, scope: Scope, query: tl.tensor, row_max: tl.tensor, inverse_sum: tl.tensor, delta: tl.tensor
) -> None:
    """Store a tile of queries. The last tile also fills whatever padding lies beyond it."""
    ROWS: tl.constexpr = delta.shape[0]
    planes = _planes(terms, scope, query + tl.arange(0, ROWS))
    tl.store(planes[0], row_max)
    tl.store(planes[1], inverse_sum)
    tl.store(planes[2], delta)
    if ROWS < PADDING and query + ROWS >= scope.n_queries:
        rows = query // PADDING * PADDING + tl.arange(0, PADDING)
        beyond = rows >= query + ROWS
        padding = _planes(terms, scope, rows)
        tl.store(padding[0], INF, beyond)
        tl.store(padding[1], 0.0, beyond)
        tl.store(padding[2], 0.0, beyond)


@triton.jit
def load_row_stats(terms: tl.tensor, scope: Scope, queries: tl.tensor) -> tl.tuple:
    planes = _planes(terms, scope, queries)
    return tl.load(planes[0]), tl.load(planes[1])


@triton.jit
def load_deltas(terms: tl.tensor, scope: Scope, queries: tl.tensor) -> tl.tensor:
    return tl.load(_planes(terms, scope, queries)[2])

"""Sort a mask or bias, in cells of 128 × 128 and at its own broadcast shape, by how much of each is visible."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..configs import ceil_div, options
from ..tiles import INF
from .rules import Overlay, Rules, Scope, load_overlay, overlay_of

CELL = tl.constexpr(128)  # every attention tile lies within one cell

# Ordered so that the state under several overlays is the least of theirs.
HIDDEN, DIMMED, MIXED, CLEAR = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)


class Cells(NamedTuple):
    mask: Overlay | None
    bias: Overlay | None


@triton.jit
def _state_of(overlay: Overlay, faint_level: tl.tensor, scope: Scope, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    values = load_overlay(overlay, scope, queries, keys)
    if faint_level is None:
        states = tl.where(values != 0, CLEAR, HIDDEN)
    else:
        values = values.to(tl.float32)
        low = tl.where(values == -INF, HIDDEN, DIMMED)
        states = tl.where(values <= faint_level, low, tl.where(values == 0, CLEAR, MIXED))
    inside = (queries < scope.n_queries) & (keys < overlay.n_keys)
    all_clear = tl.min(tl.where(inside, states, CLEAR)) == CLEAR
    return tl.where(all_clear, CLEAR, tl.minimum(tl.max(tl.where(inside, states, HIDDEN)), MIXED))


@triton.jit(do_not_specialize=["n_heads", "n_queries"])
def attention_cells(
    cells: tl.tensor, overlay: Overlay, faint_level: tl.tensor, n_heads: tl.tensor, n_queries: tl.tensor
) -> None:
    program = tl.program_id(0)
    n_rows, n_cols = tl.cdiv(n_queries, CELL), tl.cdiv(overlay.n_keys, CELL)
    plane = program // (n_rows * n_cols)
    scope = Scope(plane // n_heads, plane % n_heads, n_heads, n_queries, overlay.n_keys, overlay.n_keys)
    query = program // n_cols % n_rows * CELL
    keys = program % n_cols * CELL + tl.arange(0, CELL)[None, :]

    # The first row settles a cell of a learned bias, which is then not read a second time in full.
    state = _state_of(overlay, faint_level, scope, query + tl.arange(0, 1)[:, None], keys)
    if overlay.per_query:
        if state != MIXED:
            state = _state_of(overlay, faint_level, scope, query + tl.arange(0, CELL)[:, None], keys)
    tl.store(cells + program, state.to(tl.int8))


def _sort(overlay: Overlay | None, faint_level: float | None) -> Overlay | None:
    if overlay is None:
        return None
    strides = (overlay.batch_stride, overlay.head_stride, overlay.query_stride)
    n_batch, n_heads, n_queries = (
        size if stride else 1 for size, stride in zip(overlay.pointer.shape, strides, strict=False)
    )
    shape = (n_batch, n_heads, ceil_div(n_queries, CELL.value), ceil_div(overlay.n_keys, CELL.value))
    cells = overlay.pointer.new_empty(shape, dtype=torch.int8)
    attention_cells[(cells.numel(),)](cells, overlay, faint_level, n_heads, n_queries, **options(warps=8))
    return overlay_of(cells, shape[3])


def sort_cells(rules: Rules) -> Cells:
    return Cells(_sort(rules.mask, None), _sort(rules.bias, rules.faint_level))

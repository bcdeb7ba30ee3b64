"""List, for each program of a pass, the tiles that it must visit. All of it happens on the device.

A program follows one line through the tiles of scores: along the keys of a tile of queries, along the queries
of a tile of keys, along a diagonal, or through the batch rows and heads that share one tile of a bias.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..configs import Tiles, ceil_div, options
from .cells import CELL, CLEAR, DIMMED, HIDDEN, MIXED, Cells
from .masking import key_band
from .rules import Overlay, Rules, Scope, Table, keys_in_use, load_overlay, look_up
from .scores import is_faint
from .softmax import load_stats
from .walk import EDGE, FAINT, FULL, Plan

KEYS, QUERIES, DIAGONAL, HEADS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)
STEPS_AT_ONCE = tl.constexpr(32)


class Lines(NamedTuple):
    """The lines of a pass: each of n_batch × n_heads planes has `per_plane` lines of `steps` tiles."""

    n_batch: int
    n_heads: int
    per_plane: int
    steps: int
    sharing: int = 1  # how many query heads each line passes through


def lines_of(
    along: tl.constexpr, q: torch.Tensor, k: torch.Tensor, tiles: Tiles, owner: torch.Tensor | None = None
) -> Lines:
    """A line passes through every query head that shares a head of `owner`, the tensor that it sums into."""
    n_batch, n_heads, n_queries, _ = q.shape
    query_tiles, key_tiles = ceil_div(n_queries, tiles.rows), ceil_div(k.shape[2], tiles.cols)
    own_batch, own_heads = (q if owner is None else owner).shape[:2]
    sharing = n_heads // own_heads
    if along is KEYS:
        return Lines(n_batch, n_heads, query_tiles, key_tiles)
    if along is QUERIES:
        return Lines(n_batch, own_heads, key_tiles, query_tiles * sharing, sharing)
    if along is DIAGONAL:
        return Lines(n_batch, n_heads, (query_tiles - 1) * (tiles.rows // tiles.cols) + key_tiles, query_tiles)
    return Lines(own_batch, own_heads, query_tiles * key_tiles, n_batch // own_batch * sharing, sharing)


@triton.jit
def line_of_program(plane_heads: tl.tensor, n_lines: tl.tensor) -> tl.tuple:
    """This program's batch row, head and line. They share axis 0, the only one that may pass 65,535."""
    program = tl.program_id(0)
    plane = program // n_lines
    return plane // plane_heads, plane % plane_heads, program % n_lines


@triton.jit
def locate(
    scope: Scope, sharing: tl.tensor, line: tl.tensor, step: tl.tensor, ALONG: tl.constexpr, BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tuple:
    """The batch row, head, first query and first key of the tile at `step` of `line`."""
    if ALONG == KEYS:
        return scope.batch, scope.head, line * BLOCK_Q, step * BLOCK_K
    elif ALONG == QUERIES:
        return scope.batch, scope.head * sharing + step % sharing, step // sharing * BLOCK_Q, line * BLOCK_K
    elif ALONG == DIAGONAL:
        last_query = (scope.n_queries - 1) // BLOCK_Q * BLOCK_Q
        return scope.batch, scope.head, step * BLOCK_Q, step * BLOCK_Q + line * BLOCK_K - last_query
    else:
        key_tiles = tl.cdiv(scope.n_slots, BLOCK_K)
        batch, head = scope.batch + step // sharing, scope.head + step % sharing
        return batch, head, line // key_tiles * BLOCK_Q, line % key_tiles * BLOCK_K


@triton.jit
def _ids_of(table: Table, scope: Scope, first: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Each tile's segment ids, the last repeated past the end, with their least and greatest."""
    ids = look_up(table, scope.batch, tl.minimum(first + tl.arange(0, BLOCK)[None, :], length - 1), True)
    return ids, tl.min(ids, 1, keep_dims=True), tl.max(ids, 1, keep_dims=True)


@triton.jit
def _segment_states(
    rules: Rules, scope: Scope, query: tl.tensor, key: tl.tensor, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    query_ids, query_low, query_high = _ids_of(rules.query_ids, scope, query, scope.n_queries, BLOCK_Q)
    key_ids, key_low, key_high = _ids_of(rules.key_ids, scope, key, scope.n_slots, BLOCK_K)
    queries_within = tl.max(((query_ids >= key_low) & (query_ids <= key_high)).to(tl.int32), 1, keep_dims=True)
    keys_within = tl.max(((key_ids >= query_low) & (key_ids <= query_high)).to(tl.int32), 1, keep_dims=True)
    one_segment = (query_low == key_high) & (query_high == key_low)
    return tl.where(one_segment, CLEAR, queries_within * keys_within * MIXED)


@triton.jit
def _tile_states(
    rules: Rules, mask_cells: Overlay, bias_cells: Overlay, stats: tl.tensor, scope: Scope, query: tl.tensor,
    key: tl.tensor,
    ALONG: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """The state of each of a column of tiles, under all the options together."""
    start, full_start, full_end, end = key_band(rules, scope, query, BLOCK_Q, BLOCK_K)
    tile = key // BLOCK_K
    full = (tile >= full_start) & (tile < full_end)
    if ALONG != KEYS:
        full = full & (query + BLOCK_Q <= scope.n_queries)  # these passes load a FULL tile's queries unchecked
    states = tl.where(full, CLEAR, tl.where((tile >= start) & (tile < end), MIXED, HIDDEN))

    key = tl.minimum(tl.maximum(key, 0), scope.n_slots - 1)  # diagonals run off both sides
    if mask_cells is not None:
        states = tl.minimum(states, load_overlay(mask_cells, scope, query // CELL, key // CELL))
    if rules.key_ids is not None:
        states = tl.minimum(states, _segment_states(rules, scope, query, key, BLOCK_Q, BLOCK_K))
    if bias_cells is not None:
        states = tl.minimum(states, load_overlay(bias_cells, scope, query // CELL, key // CELL))
        if stats is not None:
            # After the forward pass, each row's maximum tells whether its faint tiles carried any weight.
            row_max, _ = load_stats(scope, stats, query + tl.arange(0, BLOCK_Q)[None, :])
            needed = is_faint(rules, tl.min(row_max, 1, keep_dims=True))
            states = tl.where(states == DIMMED, tl.where(needed, MIXED, HIDDEN), states)
    return states


@triton.jit
def _append(listing: tl.tensor, count: tl.tensor, steps: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    ones = chosen.to(tl.int32)
    tl.store(listing + count + tl.cumsum(ones, 0), steps, mask=chosen)
    return count + tl.sum(ones)


@triton.jit(do_not_specialize=["plane_heads", "n_lines", "n_steps", "n_heads", "n_queries", "n_slots"])
def attention_plan(
    plan: Plan, rules: Rules, mask_cells: Overlay, bias_cells: Overlay, stats: tl.tensor, plane_heads: tl.tensor,
    n_lines: tl.tensor, n_steps: tl.tensor, sharing: tl.tensor, n_heads: tl.tensor, n_queries: tl.tensor,
    n_slots: tl.tensor,
    ALONG: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:
    batch, head, line = line_of_program(plane_heads, n_lines)
    plane = Scope(batch, head, n_heads, n_queries, n_slots, n_slots)
    listing = plan.pointer + tl.program_id(0).to(tl.int64) * plan.line_stride
    full = listing + plan.phase_stride * FULL
    edge = listing + plan.phase_stride * EDGE
    faint = listing + plan.phase_stride * FAINT
    HAS_FAINT: tl.constexpr = bias_cells is not None and stats is None
    column = tl.zeros([1, 1], tl.int32)

    n_full, n_edge, n_faint = 0, 0, 0
    for first in range(0, n_steps, STEPS_AT_ONCE):
        steps = first + tl.arange(0, STEPS_AT_ONCE)[:, None]
        batches, heads, query, key = locate(
            plane, sharing, line, tl.minimum(steps, n_steps - 1), ALONG, BLOCK_Q, BLOCK_K
        )
        scope = Scope(batches, heads, n_heads, n_queries, keys_in_use(rules, batches, n_slots), n_slots)
        states = _tile_states(
            rules, mask_cells, bias_cells, stats, scope, query + column, key + column, ALONG, BLOCK_Q, BLOCK_K
        )
        states = tl.where(steps < n_steps, states, HIDDEN)
        n_full = _append(full, n_full, steps, states == CLEAR)
        n_edge = _append(edge, n_edge, steps, states == MIXED)
        if HAS_FAINT:
            n_faint = _append(faint, n_faint, steps, states == DIMMED)
    tl.store(full, n_full)
    tl.store(edge, n_edge)
    if HAS_FAINT:
        tl.store(faint, n_faint)


def needs_plan(rules: Rules) -> bool:
    return rules.mask is not None or rules.bias is not None or rules.key_ids is not None


def make_plan(
    along: tl.constexpr, lines: Lines, q: torch.Tensor, k: torch.Tensor, tiles: Tiles, rules: Rules, cells: Cells,
    stats: torch.Tensor | None = None,
) -> Plan:
    """Plan a pass, once for all the batch rows or heads that would get the same lists.

    The backward passes give `stats`, and get no FAINT phase.
    """
    overlays = [overlay for overlay in cells if overlay is not None]
    per_head = along is HEADS or (cells.bias is not None and stats is not None)
    per_row = per_head or rules.cache_lengths is not None or rules.key_ids is not None
    n_batch = lines.n_batch if per_row or any(overlay.batch_stride for overlay in overlays) else 1
    n_heads = lines.n_heads if per_head or any(overlay.head_stride for overlay in overlays) else 1
    phases = 3 if cells.bias is not None and stats is None else 2
    # Room for the count and for a peek past the last step, rounded up so that all lengths share one kernel.
    slots = ceil_div(lines.steps + 2, 16) * 16

    lists = q.new_empty((n_batch, n_heads, lines.per_plane, phases, slots), dtype=torch.int32)
    batch_stride, head_stride, line_stride, phase_stride, _ = lists.stride()
    plan = Plan(lists, batch_stride * (n_batch > 1), head_stride * (n_heads > 1), line_stride, phase_stride)
    attention_plan[(n_batch * n_heads * lines.per_plane,)](
        plan, rules, cells.mask, cells.bias, stats, n_heads, lines.per_plane, lines.steps, lines.sharing, q.shape[1],
        q.shape[2], k.shape[2], along.value, tiles.rows, tiles.cols, **options(warps=8),
    )
    return plan

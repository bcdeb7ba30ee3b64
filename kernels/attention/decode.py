"""Attention forward for a few queries, where reading the keys is all the work.

The query heads of a group share one tile, so each K and V is read once. The keys are split among enough
programs to fill the GPU, and a second kernel merges their softmaxes.
"""

import torch
import triton
import triton.language as tl

from .. import configs
from ..tiles import INF, Matrix, addresses, narrow, wide
from .cells import sort_cells
from .key_loop import attend
from .masking import key_band
from .plan import KEYS, line_of_program, lines_of, make_plan, needs_plan
from .rules import Rules, Scope, attention_tiles, head_blocks, head_index, keys_in_use, launch_constants
from .scores import exponent
from .softmax import Running, finish_softmax, finite_max
from .walk import Plan, Walk

MAX_QUERIES = 16
MAX_SPLITS = tl.constexpr(64)
MIN_KEYS_PER_SPLIT = 256
MIN_KEYS_TO_PLAN = 2048  # below this, the plan's launches take longer than reading every key


@triton.jit
def _write_rows(
    out: tl.tensor, out_strides: tl.tuple, stats: tl.tensor, lse: tl.tensor, rules: Rules, scope: Scope,
    running: Running, queries: tl.tensor, V_DIM: tl.constexpr,
) -> None:
    """`scope.head` and `queries` give each row's place."""
    rows = finish_softmax(rules, scope, running, queries, stats, lse)
    cols = tl.arange(0, rows.shape[1])[None, :]
    target = Matrix(out, out_strides, scope.batch, scope.head[:, None], scope.n_queries, V_DIM)
    inside = (queries[:, None] < scope.n_queries) & (cols < V_DIM)
    tl.store(addresses(target, queries[:, None], cols), narrow(rows, out.dtype.element_ty), inside)


@triton.jit
def _partial_of(
    partials: tl.tensor, row: tl.tensor, split: tl.tensor, n_splits: tl.tensor, BLOCK_V: tl.constexpr
) -> tl.tensor:
    """float32 [B·H·L, split, BLOCK_V + 4]: the total, the maximum, the sum, and padding to 16 bytes."""
    return partials + (wide(row) * n_splits + split) * (BLOCK_V + 4)


@triton.jit(do_not_specialize=["n_queries", "n_slots"])
def attention_decode(
    out: tl.tensor, out_strides: tl.tuple, stats: tl.tensor, lse: tl.tensor, partials: tl.tensor,
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    rules: Rules, plan: Plan, n_heads: tl.tensor, group: tl.tensor, n_queries: tl.tensor, n_slots: tl.tensor,
    ROWS: tl.constexpr, BLOCK_K: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_V: tl.constexpr, PRECISION: tl.constexpr,
) -> None:
    batch, kv_head, line = line_of_program(n_heads // group, tl.cdiv(group * n_queries, ROWS))
    split, n_splits = tl.program_id(1), tl.num_programs(1)
    rows = line * ROWS + tl.arange(0, ROWS)
    heads = kv_head * group + tl.minimum(rows // n_queries, group - 1)
    queries = tl.where(rows < group * n_queries, rows % n_queries, n_queries)  # spare rows lie past the end
    n_keys = keys_in_use(rules, batch, n_slots)
    scope = Scope(batch, heads[:, None], n_heads, n_queries, n_keys, n_slots)
    any_head = Scope(batch, 0, n_heads, n_queries, n_keys, n_slots)

    cols = tl.arange(0, BLOCK_D)[None, :]
    pointers = addresses(Matrix(q, q_strides, batch, scope.head, n_queries, DIM), queries[:, None], cols)
    running = attend(
        tl.load(pointers, (queries[:, None] < n_queries) & (cols < DIM), other=0.0),
        Matrix(k, k_strides, batch, kv_head, n_keys, DIM),
        Matrix(v, v_strides, batch, kv_head, n_keys, V_DIM),
        rules, scope, Walk(plan, any_head, 0, key_band(rules, any_head, 0, ROWS, BLOCK_K)), None, queries, split,
        n_splits, BLOCK_K, BLOCK_V, PRECISION,
    )

    by_row = Scope(batch, heads, n_heads, n_queries, n_keys, n_slots)
    if partials is None:
        _write_rows(out, out_strides, stats, lse, rules, by_row, running, queries, V_DIM)
    else:
        partial = _partial_of(partials, head_index(by_row) * n_queries + queries, split, n_splits, BLOCK_V)
        inside = queries < n_queries
        tl.store(partial[:, None] + tl.arange(0, BLOCK_V)[None, :], running.total, inside[:, None])
        tl.store(partial + BLOCK_V, running.row_max, inside)
        tl.store(partial + BLOCK_V + 1, running.row_sum, inside)


@triton.jit(do_not_specialize=["n_queries", "n_splits"])
def attention_merge(
    out: tl.tensor, out_strides: tl.tuple, stats: tl.tensor, lse: tl.tensor, partials: tl.tensor, rules: Rules,
    n_heads: tl.tensor, n_queries: tl.tensor, n_splits: tl.tensor,
    V_DIM: tl.constexpr, BLOCK_V: tl.constexpr,
) -> None:
    batch, head, query = line_of_program(n_heads, n_queries)
    splits = tl.arange(0, MAX_SPLITS)
    inside = splits < n_splits
    partial = _partial_of(partials, tl.program_id(0), splits, n_splits, BLOCK_V)
    totals = tl.load(partial[:, None] + tl.arange(0, BLOCK_V)[None, :], inside[:, None], other=0.0)
    maxima = tl.load(partial + BLOCK_V, inside, other=-INF)
    sums = tl.load(partial + BLOCK_V + 1, inside, other=0.0)

    row_max = tl.max(maxima, 0, keep_dims=True)
    decay = tl.exp2(exponent(rules, maxima, finite_max(row_max)))
    running = Running(
        row_max, tl.sum(sums * decay, 0, keep_dims=True), tl.sum(totals * decay[:, None], 0, keep_dims=True)
    )
    one_row = tl.zeros([1], tl.int32)
    scope = Scope(batch, head + one_row, n_heads, n_queries, None, None)
    _write_rows(out, out_strides, stats, lse, rules, scope, running, query + one_row, V_DIM)


def can_decode(q: torch.Tensor, rules: Rules) -> bool:
    return q.shape[2] <= MAX_QUERIES and rules.dropout is None  # dropout draws for consecutive queries


def decode(
    out: torch.Tensor, stats: torch.Tensor | None, lse: torch.Tensor | None, q: torch.Tensor, k: torch.Tensor,
    v: torch.Tensor, rules: Rules,
) -> None:
    n_batch, n_heads, n_queries, _ = q.shape
    _, n_kv_heads, n_slots, _ = k.shape
    group = n_heads // n_kv_heads
    tiles = attention_tiles("attention_decode", q, v, rules)
    rows = min(tiles.rows, max(MAX_QUERIES, configs.next_power_of_2(group * n_queries)))
    programs = n_batch * n_kv_heads * configs.ceil_div(group * n_queries, rows)
    # Two programs fit on a processor; one more than that would wait for a wave of its own.
    room = 2 * configs.gpu_of(q.device).processors // programs
    n_splits = max(1, min(room, n_slots // MIN_KEYS_PER_SPLIT, MAX_SPLITS.value))

    plan = None
    if n_slots >= MIN_KEYS_TO_PLAN and needs_plan(rules):
        # The heads in a tile walk together, so they must agree on what is hidden.
        if not any(overlay.head_stride for overlay in (rules.mask, rules.bias) if overlay is not None):
            plan = make_plan(KEYS, lines_of(KEYS, q, k, tiles), q, k, tiles, rules, sort_cells(rules))
    partials, (_, block_v) = None, head_blocks(q, v)
    if n_splits > 1:
        partials = q.new_empty((n_batch * n_heads * n_queries, n_splits, block_v + 4), dtype=torch.float32)

    results = (out, out.stride(), stats, lse, partials)
    attention_decode[(programs, n_splits)](
        *results, q, q.stride(), k, k.stride(), v, v.stride(), rules, plan, n_heads, group, n_queries, n_slots, rows,
        tiles.cols, **launch_constants(q, v, tiles),
    )
    if partials is not None:
        attention_merge[(len(partials),)](
            *results, rules, n_heads, n_queries, n_splits, v.shape[3], block_v, **configs.options()
        )

"""Attention backward: one pass for dQ and one for dK and dV, each rebuilding the weights tile by tile.

Every gradient element is summed by one program in a fixed order, so results repeat bit for bit.
"""

import torch
import triton
import triton.language as tl

from ..tiles import INF, Matrix, awaited, dot, load_tile, narrow, store_tile, tile_source
from .bias_gradient import Inputs, dense_bias_gradient, relative_bias_gradient
from .call import AttentionCall
from .cells import Cells, sort_cells
from .masking import key_band, query_band
from .plan import KEYS, QUERIES, line_of_program, lines_of, locate, make_plan, needs_plan
from .row_terms import load_deltas, load_row_stats, new_terms, store_terms
from .rules import (
    Rules,
    Scope,
    attention_tiles,
    head_blocks,
    head_index,
    is_long,
    keys_in_use,
    launch_constants,
    rules_of,
)
from .scores import Tile, boosted, drop, score_gradient, scores_of, survivors
from .softmax import load_stats, weights_of
from .walk import FULL, Plan, Walk, advance, count_steps, peek


@triton.jit(do_not_specialize=["n_queries", "n_slots"])
def attention_dq(
    dq: tl.tensor, dq_strides: tl.tuple, terms: tl.tensor, d_lse: tl.tensor, stats: tl.tensor,
    out: tl.tensor, out_strides: tl.tuple, d_out: tl.tensor, d_out_strides: tl.tuple, q: tl.tensor, q_strides: tl.tuple,
    k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple, rules: Rules, plan: Plan, n_heads: tl.tensor,
    group: tl.tensor, n_queries: tl.tensor, n_slots: tl.tensor,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_V: tl.constexpr, PRECISION: tl.constexpr,
) -> None:
    """Writes `terms`, which the later passes need, and then dQ if it is wanted."""
    n_lines = tl.cdiv(n_queries, BLOCK_Q)
    batch, head, line = line_of_program(n_heads, n_lines)
    line = n_lines - 1 - line  # the last causal rows are the longest, so they start first
    query = line * BLOCK_Q
    queries = query + tl.arange(0, BLOCK_Q)
    scope = Scope(batch, head, n_heads, n_queries, keys_in_use(rules, batch, n_slots), n_slots)

    d_rows = load_tile(Matrix(d_out, d_out_strides, batch, head, n_queries, V_DIM), query, 0, BLOCK_Q, BLOCK_V)
    rows = load_tile(Matrix(out, out_strides, batch, head, n_queries, V_DIM), query, 0, BLOCK_Q, BLOCK_V)
    row_max, inverse_sum = load_stats(scope, stats, queries)
    delta = tl.sum(rows.to(tl.float32) * d_rows.to(tl.float32), 1)
    if d_lse is not None:
        # The log-sum-exp's slope is the weights. At −inf its incoming gradient may well be NaN.
        delta -= tl.load(d_lse + head_index(scope) * n_queries + queries, row_max < INF, other=0.0)
    store_terms(terms, scope, query, row_max, inverse_sum, delta)

    if dq is not None:
        q_rows = load_tile(Matrix(q, q_strides, batch, head, n_queries, DIM), query, 0, BLOCK_Q, BLOCK_D)
        k_head = Matrix(k, k_strides, batch, head // group, scope.n_keys, DIM)
        v_head = Matrix(v, v_strides, batch, head // group, scope.n_keys, V_DIM)
        walk = Walk(plan, scope, line, key_band(rules, scope, query, BLOCK_Q, BLOCK_K))
        total = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
        for PHASE in tl.static_range(2):
            count = count_steps(rules, walk, PHASE)
            if count > 0:  # without this guard ptxas serialises the loop's wgmma instructions
                peeked = peek(walk, 0, PHASE)
                for step in range(count):
                    index, peeked = advance(rules, walk, step, peeked, PHASE)
                    key = index * BLOCK_K
                    tile = Tile(query, key, queries[:, None], key + tl.arange(0, BLOCK_K)[None, :])
                    keys = load_tile(k_head, key, 0, BLOCK_K, BLOCK_D, PHASE != FULL)
                    values = load_tile(v_head, key, 0, BLOCK_K, BLOCK_V, PHASE != FULL)
                    products = dot(q_rows, tl.trans(keys), None, PRECISION)  # [BLOCK_Q, BLOCK_K]
                    d_kept = dot(d_rows, tl.trans(values), None, PRECISION)
                    scores, cap_slope = scores_of(rules, scope, tile, products, PHASE != FULL)
                    weights = weights_of(rules, scores, row_max[:, None], inverse_sum[:, None])
                    keep = survivors(rules, scope, tile, BLOCK_Q, BLOCK_K)
                    d_scores = score_gradient(rules, weights, d_kept, keep, delta[:, None]) * cap_slope
                    total = dot(narrow(d_scores, keys.dtype), keys, total, PRECISION)
        store_tile(Matrix(dq, dq_strides, batch, head, n_queries, DIM), query, 0, total * rules.scale)


@triton.jit(do_not_specialize=["n_queries", "n_slots"])
def attention_dkdv(
    dk: tl.tensor, dk_strides: tl.tuple, dv: tl.tensor, dv_strides: tl.tuple, terms: tl.tensor,
    d_out: tl.tensor, d_out_strides: tl.tuple, q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple,
    v: tl.tensor, v_strides: tl.tuple, rules: Rules, plan: Plan, n_heads: tl.tensor, GROUP: tl.constexpr,
    n_queries: tl.tensor, n_slots: tl.tensor,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_V: tl.constexpr, PRECISION: tl.constexpr,
) -> None:
    """Works on transposed tiles, so that weights and their gradient enter the next product from registers."""
    batch, kv_head, line = line_of_program(n_heads // GROUP, tl.cdiv(n_slots, BLOCK_K))
    key = line * BLOCK_K
    key_column = key + tl.arange(0, BLOCK_K)[:, None]
    n_keys = keys_in_use(rules, batch, n_slots)
    keys = load_tile(Matrix(k, k_strides, batch, kv_head, n_keys, DIM), key, 0, BLOCK_K, BLOCK_D)
    values = load_tile(Matrix(v, v_strides, batch, kv_head, n_keys, V_DIM), key, 0, BLOCK_K, BLOCK_V)
    d_keys = tl.zeros([BLOCK_K, BLOCK_D], tl.float32)
    d_values = tl.zeros([BLOCK_K, BLOCK_V], tl.float32)

    # One loop takes the group's query heads in turn at each tile, so that its pipeline never drains.
    plane = Scope(batch, kv_head, n_heads, n_queries, n_keys, n_slots)
    start, full_start, full_end, end = query_band(rules, plane, key, BLOCK_Q, BLOCK_K)
    walk = Walk(plan, plane, line, (start * GROUP, full_start * GROUP, full_end * GROUP, end * GROUP))
    for PHASE in tl.static_range(1, -1, -1):  # EDGE first: this order needs fewer registers
        count = count_steps(rules, walk, PHASE)
        if count > 0:  # without this guard ptxas serialises the loop's wgmma instructions
            peeked = peek(walk, 0, PHASE)
            for step in range(count):
                index, peeked = advance(rules, walk, step, peeked, PHASE)
                _, head, query, _ = locate(plane, GROUP, line, index, QUERIES, BLOCK_Q, BLOCK_K)
                scope = Scope(batch, head, n_heads, n_queries, n_keys, n_slots)
                queries = query + tl.arange(0, BLOCK_Q)
                tile = Tile(query, key, queries[None, :], key_column)
                q_head = Matrix(q, q_strides, batch, head, n_queries, DIM)
                d_out_head = Matrix(d_out, d_out_strides, batch, head, n_queries, V_DIM)
                q_rows = load_tile(q_head, query, 0, BLOCK_Q, BLOCK_D, PHASE != FULL)
                d_rows = load_tile(d_out_head, query, 0, BLOCK_Q, BLOCK_V, PHASE != FULL)

                products = dot(keys, tl.trans(q_rows), None, PRECISION)  # [BLOCK_K, BLOCK_Q]
                scores, cap_slope = scores_of(rules, scope, tile, products, PHASE != FULL)
                row_max, inverse_sum = load_row_stats(terms, scope, queries)  # any sooner, and they spill
                weights = weights_of(rules, scores, row_max[None, :], inverse_sum[None, :])
                keep = survivors(rules, scope, tile, BLOCK_Q, BLOCK_K)
                if dv is not None:
                    kept_weights = narrow(drop(rules, weights, keep), d_rows.dtype)
                    d_values = awaited(dot(kept_weights, d_rows, d_values, PRECISION))
                if dk is not None:
                    d_kept = dot(values, tl.trans(d_rows), None, PRECISION)
                    delta = load_deltas(terms, scope, queries)
                    d_scores = score_gradient(rules, weights, d_kept, keep, delta[None, :]) * cap_slope
                    d_keys = awaited(dot(narrow(d_scores, q_rows.dtype), q_rows, d_keys, PRECISION))

    if rules.cache_lengths is not None:
        # FULL tiles do not hide the unused slots, whose gradient is zero.
        d_keys = tl.where(key_column < n_keys, d_keys, 0.0)
        d_values = tl.where(key_column < n_keys, d_values, 0.0)
    if dk is not None:
        store_tile(Matrix(dk, dk_strides, batch, kv_head, n_slots, DIM), key, 0, d_keys * rules.scale)
    if dv is not None:
        store_tile(Matrix(dv, dv_strides, batch, kv_head, n_slots, V_DIM), key, 0, boosted(rules, d_values))


def _with_strides(tensor: torch.Tensor | None) -> tuple[torch.Tensor | None, tuple[int, ...] | None]:
    return tensor, None if tensor is None else tensor.stride()


def backward(
    dq: torch.Tensor | None, dk: torch.Tensor | None, dv: torch.Tensor | None, d_bias: torch.Tensor | None,
    d_relative_bias: torch.Tensor | None, d_out: torch.Tensor, d_lse: torch.Tensor | None, out: torch.Tensor,
    stats: torch.Tensor, call: AttentionCall,
) -> None:
    """Fill whichever of the five gradients are not None."""
    q, k, v = call.q, call.k, call.v
    n_batch, n_heads, n_queries, _ = q.shape
    _, n_kv_heads, n_slots, _ = k.shape
    if n_batch * n_heads * n_queries * n_slots == 0:
        for gradient in (dq, dk, dv, d_bias, d_relative_bias):
            if gradient is not None:
                gradient.zero_()
        return

    rules = rules_of(call)
    sizes = (n_heads, n_heads // n_kv_heads, n_queries, n_slots)
    long = is_long(q, k)
    planned = long and needs_plan(rules)
    # The gradient of a bias follows a plan at any length.
    cells = sort_cells(rules) if planned or d_bias is not None or d_relative_bias is not None else Cells(None, None)
    terms = new_terms(q)
    block_d, block_v = head_blocks(q, v)
    if long and d_out.stride(3) != 1:
        d_out = d_out.contiguous()  # as from sum(): one copy, or narrow loads on every visit

    tiles = attention_tiles("attention_dq", q, v, rules)
    lines = lines_of(KEYS, q, k, tiles)
    plan = make_plan(KEYS, lines, q, k, tiles, rules, cells, stats) if planned and dq is not None else None
    use_tma = long and dq is not None and rules.cache_lengths is None
    attention_dq[(n_batch * n_heads * lines.per_plane,)](
        *_with_strides(dq), terms, None if d_lse is None else d_lse.contiguous(), stats, out, out.stride(),
        d_out, d_out.stride(), q, q.stride(), *tile_source(k, tiles.cols, block_d, use_tma),
        *tile_source(v, tiles.cols, block_v, use_tma), rules, plan, *sizes, tiles.rows, tiles.cols,
        **launch_constants(q, v, tiles),
    )

    if dk is not None or dv is not None:
        tiles = attention_tiles("attention_dkdv", q, v, rules)
        lines = lines_of(QUERIES, q, k, tiles, owner=k)
        plan = make_plan(QUERIES, lines, q, k, tiles, rules, cells, stats) if planned else None
        attention_dkdv[(n_batch * n_kv_heads * lines.per_plane,)](
            *_with_strides(dk), *_with_strides(dv), terms, *tile_source(d_out, tiles.rows, block_v, long),
            *tile_source(q, tiles.rows, block_d, long), k, k.stride(), v, v.stride(), rules, plan, *sizes,
            tiles.rows, tiles.cols, **launch_constants(q, v, tiles),
        )

    inputs = Inputs(terms, stats, d_out, q, k, v, rules, cells)
    if d_bias is not None:
        dense_bias_gradient(d_bias, d_lse, inputs)
    if d_relative_bias is not None:
        relative_bias_gradient(d_relative_bias, inputs)

"""Attention forward: a program for each tile of queries."""

import torch
import triton
import triton.language as tl

from ..tiles import Matrix, load_tile, store_tile, tile_source
from .call import AttentionCall
from .cells import sort_cells
from .decode import can_decode, decode
from .key_loop import attend
from .masking import key_band
from .plan import KEYS, line_of_program, lines_of, make_plan, needs_plan
from .rules import Rules, Scope, attention_tiles, head_blocks, is_long, keys_in_use, launch_constants, rules_of
from .softmax import finish_softmax
from .walk import Plan, Walk


@triton.jit(do_not_specialize=["n_queries", "n_slots"])
def attention_forward(
    out: tl.tensor, out_strides: tl.tuple, stats: tl.tensor, lse: tl.tensor, q: tl.tensor, q_strides: tl.tuple,
    k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple, rules: Rules, plan: Plan, n_heads: tl.tensor,
    group: tl.tensor, n_queries: tl.tensor, n_slots: tl.tensor,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_V: tl.constexpr, PRECISION: tl.constexpr,
) -> None:
    n_lines = tl.cdiv(n_queries, BLOCK_Q)
    batch, head, line = line_of_program(n_heads, n_lines)
    line = n_lines - 1 - line  # the last causal rows are the longest, so they start first
    query = line * BLOCK_Q
    queries = query + tl.arange(0, BLOCK_Q)
    scope = Scope(batch, head, n_heads, n_queries, keys_in_use(rules, batch, n_slots), n_slots)

    running = attend(
        load_tile(Matrix(q, q_strides, batch, head, n_queries, DIM), query, 0, BLOCK_Q, BLOCK_D),
        Matrix(k, k_strides, batch, head // group, scope.n_keys, DIM),
        Matrix(v, v_strides, batch, head // group, scope.n_keys, V_DIM),
        rules, scope, Walk(plan, scope, line, key_band(rules, scope, query, BLOCK_Q, BLOCK_K)), query, queries, 0, 1,
        BLOCK_K, BLOCK_V, PRECISION,
    )
    rows = finish_softmax(rules, scope, running, queries, stats, lse)
    store_tile(Matrix(out, out_strides, batch, head, n_queries, V_DIM), query, 0, rows)


def forward(out: torch.Tensor, stats: torch.Tensor | None, lse: torch.Tensor | None, call: AttentionCall) -> None:
    q, k, v = call.q, call.k, call.v
    n_batch, n_heads, n_queries, _ = q.shape
    if n_batch * n_heads * n_queries == 0:
        return
    rules = rules_of(call)
    if can_decode(q, rules):
        decode(out, stats, lse, q, k, v, rules)
        return

    tiles = attention_tiles("attention_forward", q, v, rules)
    lines = lines_of(KEYS, q, k, tiles)
    long = is_long(q, k)
    plan = make_plan(KEYS, lines, q, k, tiles, rules, sort_cells(rules)) if long and needs_plan(rules) else None
    use_tma = long and rules.cache_lengths is None  # a descriptor cannot stop at a length held on the device
    block_d, block_v = head_blocks(q, v)
    attention_forward[(n_batch * n_heads * lines.per_plane,)](
        out, out.stride(), stats, lse, q, q.stride(), *tile_source(k, tiles.cols, block_d, use_tma),
        *tile_source(v, tiles.cols, block_v, use_tma), rules, plan, n_heads, n_heads // k.shape[1], n_queries,
        k.shape[2], tiles.rows, tiles.cols, **launch_constants(q, v, tiles),
    )

"""Gradients of the dense and relative biases, without atomics and without expanding either.

The tiles of scores that share entries of a bias lie on one line (plan.py). A program adds up their gradients
in registers, and reduces within the tile once, at the end.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..tiles import Matrix, addresses, dot, load_tile, store_tile, tile_source
from .cells import Cells
from .plan import DIAGONAL, HEADS, QUERIES, line_of_program, lines_of, locate, make_plan
from .row_terms import load_deltas, load_row_stats
from .rules import Rules, Scope, attention_tiles, head_blocks, is_long, keys_in_use, launch_constants
from .scores import Tile, relative_index, score_gradient, scores_of, survivors
from .softmax import weights_of
from .walk import FULL, Plan, Walk, advance, count_steps, peek


class Inputs(NamedTuple):
    terms: torch.Tensor
    stats: torch.Tensor
    d_out: torch.Tensor
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    rules: Rules
    cells: Cells


@triton.jit
def _store_diagonal_sums(
    sums: tl.tensor, strides: tl.tuple, scope: Scope, query: tl.tensor, key: tl.tensor, total: tl.tensor
) -> None:
    """Rotating row i left by i turns diagonals into columns, which differ only in how often they wrapped.

    Each count of wraps has its own row of `sums`, where no other program writes the same entries.
    """
    BLOCK_Q: tl.constexpr = total.shape[0]
    BLOCK_K: tl.constexpr = total.shape[1]
    cols = tl.arange(0, BLOCK_K)
    unwrapped = tl.arange(0, BLOCK_Q)[:, None] + cols[None, :]
    rotated = tl.gather(total, unwrapped % BLOCK_K, 1)
    rows = Matrix(sums, strides, scope.batch, scope.head, None, None)
    for WRAPS in tl.static_range(BLOCK_Q // BLOCK_K + 1):
        index, inside = relative_index(scope, query, key + cols - WRAPS * BLOCK_K)
        diagonals = tl.sum(tl.where(unwrapped // BLOCK_K == WRAPS, rotated, 0.0), 0)
        tl.store(addresses(rows, WRAPS, index), diagonals, inside)


@triton.jit(do_not_specialize=["plane_heads", "n_lines", "n_queries", "n_slots"])
def attention_bias_gradient(
    sums: tl.tensor, sums_strides: tl.tuple, terms: tl.tensor,
    d_out: tl.tensor, d_out_strides: tl.tuple, q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple,
    v: tl.tensor, v_strides: tl.tuple, rules: Rules, plan: Plan, plane_heads: tl.tensor, n_lines: tl.tensor,
    sharing: tl.tensor, n_heads: tl.tensor, group: tl.tensor, n_queries: tl.tensor, n_slots: tl.tensor,
    ALONG: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr, PRECISION: tl.constexpr,
) -> None:
    own_batch, own_head, line = line_of_program(plane_heads, n_lines)
    plane = Scope(own_batch, own_head, n_heads, n_queries, keys_in_use(rules, own_batch, n_slots), n_slots)
    walk = Walk(plan, plane, line, None)
    total = tl.zeros([BLOCK_Q, BLOCK_K], tl.float32)
    for PHASE in tl.static_range(2):
        count = count_steps(rules, walk, PHASE)
        if count > 0:  # without this guard ptxas serialises the loop's wgmma instructions
            peeked = peek(walk, 0, PHASE)
            for step in range(count):
                index, peeked = advance(rules, walk, step, peeked, PHASE)
                batch, head, query, key = locate(plane, sharing, line, index, ALONG, BLOCK_Q, BLOCK_K)
                n_keys = keys_in_use(rules, batch, n_slots) if ALONG == HEADS else plane.n_keys
                scope = Scope(batch, head, n_heads, n_queries, n_keys, n_slots)
                queries = query + tl.arange(0, BLOCK_Q)
                tile = Tile(query, key, queries[:, None], key + tl.arange(0, BLOCK_K)[None, :])

                q_head = Matrix(q, q_strides, batch, head, n_queries, DIM)
                d_out_head = Matrix(d_out, d_out_strides, batch, head, n_queries, V_DIM)
                k_head = Matrix(k, k_strides, batch, head // group, n_keys, DIM)
                v_head = Matrix(v, v_strides, batch, head // group, n_keys, V_DIM)

                # Each pair is loaded just before its product, so that unpipelined they share their memory.
                q_rows = load_tile(q_head, query, 0, BLOCK_Q, BLOCK_D)
                products = dot(q_rows, tl.trans(load_tile(k_head, key, 0, BLOCK_K, BLOCK_D)), None, PRECISION)
                d_rows = load_tile(d_out_head, query, 0, BLOCK_Q, BLOCK_V)
                d_kept = dot(d_rows, tl.trans(load_tile(v_head, key, 0, BLOCK_K, BLOCK_V)), None, PRECISION)

                scores, _ = scores_of(rules, scope, tile, products, PHASE != FULL)
                row_max, inverse_sum = load_row_stats(terms, scope, queries)
                weights = weights_of(rules, scores, row_max[:, None], inverse_sum[:, None])
                keep = survivors(rules, scope, tile, BLOCK_Q, BLOCK_K)
                total += score_gradient(rules, weights, d_kept, keep, load_deltas(terms, scope, queries)[:, None])

    origin = locate(plane, sharing, line, 0, ALONG, BLOCK_Q, BLOCK_K)
    if ALONG == DIAGONAL:
        _store_diagonal_sums(sums, sums_strides, plane, origin[2], origin[3], total)
    else:
        if ALONG == QUERIES:
            total = tl.sum(total, 0, keep_dims=True)
        store_tile(Matrix(sums, sums_strides, own_batch, own_head, n_queries, n_slots), origin[2], origin[3], total)


def _sum_along(along: tl.constexpr, sums: torch.Tensor, inputs: Inputs) -> None:
    terms, stats, d_out, q, k, v, rules, cells = inputs
    tiles = attention_tiles("attention_bias_gradient", q, v, rules)
    lines = lines_of(along, q, k, tiles, owner=sums)
    long = is_long(q, k)
    keys_by_tma = long and rules.cache_lengths is None
    block_d, block_v = head_blocks(q, v)
    attention_bias_gradient[(lines.n_batch * lines.n_heads * lines.per_plane,)](
        sums, sums.stride(), terms, *tile_source(d_out, tiles.rows, block_v, long),
        *tile_source(q, tiles.rows, block_d, long), *tile_source(k, tiles.cols, block_d, keys_by_tma),
        *tile_source(v, tiles.cols, block_v, keys_by_tma), rules,
        make_plan(along, lines, q, k, tiles, rules, cells, stats), lines.n_heads, lines.per_plane, lines.sharing,
        q.shape[1], q.shape[1] // k.shape[1], q.shape[2], k.shape[2], along.value, tiles.rows, tiles.cols,
        **launch_constants(q, v, tiles),
    )


def dense_bias_gradient(d_bias: torch.Tensor, d_lse: torch.Tensor | None, inputs: Inputs) -> None:
    _, _, own_queries, own_keys = d_bias.shape
    if own_keys == 1:
        # Shifting a whole row moves its log-sum-exp and nothing else. Summed by tiles, that would be noise.
        if d_lse is None:
            d_bias.zero_()
        else:
            sees_a_key = inputs.stats[:, :, 0] < torch.inf
            d_bias.copy_(torch.where(sees_a_key, d_lse, 0.0)[..., None].sum_to_size(d_bias.shape))
    elif own_queries == 1:
        # A row for every head is linear in the length, and keeps the heads running side by side.
        sums = inputs.terms.new_empty((*inputs.q.shape[:2], 1, own_keys))
        _sum_along(QUERIES, sums, inputs)
        d_bias.copy_(sums.sum_to_size(d_bias.shape))
    else:
        _sum_along(HEADS, d_bias, inputs)


def relative_bias_gradient(d_relative_bias: torch.Tensor, inputs: Inputs) -> None:
    tiles = attention_tiles("attention_bias_gradient", inputs.q, inputs.v, inputs.rules)
    sums = inputs.terms.new_zeros((*inputs.q.shape[:2], tiles.rows // tiles.cols + 1, d_relative_bias.shape[1]))
    _sum_along(DIAGONAL, sums, inputs)
    d_relative_bias.copy_(sums.sum((0, 2)))

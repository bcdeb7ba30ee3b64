"""Gradients of the dense and relative biases, without atomics and without expanding either.

The blocks of scores that share entries of a bias lie on one line (block_lists.py). A program takes the same tile of
each, adds up their gradients in registers, and reduces within the tile once, at the end.
"""


import torch
import triton
import triton.language as tl

from ..configs import entry_point
from ..tiles import Matrix, addresses, dot, store_tile
from .backward_inputs import Backward
from .block_iterator import BlockIterator, BlockLists, advance, block_lists, peek, steps_of
from .block_lists import DIAGONAL, HEADS, QUERIES, locate
from .block_mask import ListShape, count_blocks, entry_dtype, list_shape
from .block_states import FULL
from .delta import load_delta, load_row_stats
from .masking import Band, Tile, diagonal_band, key_band, query_band
from .params import AttentionParams
from .scores import relative_index, score_gradient, scores_of, survivors
from .selection import config_for, key_sources, query_sources
from .seqlen import (
    BLOCK,
    SIZES,
    Heads,
    SeqlenInfo,
    Sequences,
    count_work_tiles,
    load_keys,
    load_queries,
    seqlen_info,
    sequence_arguments,
    unravel,
    work_tile,
)
from .softmax import weights_of


@triton.jit
def _store_diagonal_sums(
    sums: Matrix, attn: AttentionParams, seq: SeqlenInfo, query: tl.tensor, key: tl.tensor, acc: tl.tensor
) -> None:
    """Rotating row i left by i turns diagonals into columns, which differ only in how often they wrapped.

    Each count of wraps has its own row of `sums`, where no other program writes the same entries.
    """
    BLOCK_Q: tl.constexpr = acc.shape[0]
    BLOCK_K: tl.constexpr = acc.shape[1]
    N_WRAPS: tl.constexpr = BLOCK_Q // BLOCK_K + 1
    cols = tl.arange(0, BLOCK_K)
    unwrapped = tl.arange(0, BLOCK_Q)[:, None] + cols[None, :]
    rotated = tl.gather(acc, unwrapped % BLOCK_K, 1)
    for WRAPS in tl.static_range(N_WRAPS):
        index, inside = relative_index(attn, seq, query, key + cols - WRAPS * BLOCK_K)
        diagonals = tl.sum(tl.where(unwrapped // BLOCK_K == WRAPS, rotated, 0.0), 0)
        tl.store(addresses(sums, query // BLOCK_Q * N_WRAPS + WRAPS, index), diagonals, inside)


@triton.jit
def _band_along(
    attn: AttentionParams, seq: SeqlenInfo, query: tl.tensor, key: tl.tensor, n_steps: tl.tensor, ALONG: tl.constexpr,
    ROWS_DIFFER: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
) -> Band:
    """The steps worth taking from the tile at (query, key)."""
    if ALONG == DIAGONAL:
        return diagonal_band(attn, seq, query, key, BLOCK, BLOCK_Q, BLOCK_K)
    elif ALONG == QUERIES:
        tiles = query_band(attn, seq, key, BLOCK_K, BLOCK_Q)
        start, end = tl.cdiv(tiles.start * BLOCK_Q - query, BLOCK), tl.cdiv(tiles.end * BLOCK_Q - query, BLOCK)
        return Band(start, start, start, end)
    else:
        tiles = key_band(attn, seq, query, BLOCK_Q, BLOCK_K)
        is_seen = (key // BLOCK_K >= tiles.start) & (key // BLOCK_K < tiles.end)
        return Band(0, 0, 0, n_steps if ROWS_DIFFER else tl.where(is_seen, n_steps, 0))


@entry_point
@triton.jit(do_not_specialize=[*SIZES, "n_planes", "n_lines", "n_steps"])
def attention_bias_gradient(
    sums: tl.tensor, sums_strides: tl.tuple, row_stats: tl.tensor, q: tl.tensor, q_strides: tl.tuple,
    d_out: tl.tensor, d_out_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    attn: AttentionParams, lists: BlockLists, sequences: Sequences, n_sequences: tl.tensor, n_heads: tl.tensor,
    n_queries: tl.tensor, n_slots: tl.tensor, group: tl.tensor, n_planes: tl.tensor, n_lines: tl.tensor,
    n_steps: tl.tensor,
    ALONG: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr, PRECISION: tl.constexpr,
) -> None:
    KEY_TILES: tl.constexpr = BLOCK // BLOCK_K
    N_TILES: tl.constexpr = BLOCK // BLOCK_Q * KEY_TILES
    program, tile_in_block = tl.program_id(0) // N_TILES, tl.program_id(0) % N_TILES
    if ALONG == DIAGONAL:
        sequence, plane, line = unravel(program, n_planes, n_lines)
    elif ALONG == QUERIES:
        sequence, plane, first_key = work_tile(program, sequences.cu_seqlens_k, n_sequences, n_planes, n_slots, BLOCK)
        line, first_query = first_key // BLOCK, 0
    else:
        key_blocks = tl.cdiv(n_slots, BLOCK)
        sequence, plane, first_query = work_tile(
            program // key_blocks, sequences.cu_seqlens_q, n_sequences, n_planes, n_queries, BLOCK
        )
        first_key = program % key_blocks * BLOCK
        line = first_query // BLOCK * key_blocks + first_key // BLOCK
    own = seqlen_info(sequences, sequence, n_sequences, n_heads, n_queries, n_slots)
    if ALONG == DIAGONAL:
        first_query, first_key = locate(attn, own, line, tl.cast(0, tl.int32), DIAGONAL)
    first_query += tile_in_block // KEY_TILES * BLOCK_Q
    first_key += tile_in_block % KEY_TILES * BLOCK_K

    SPANS_ROWS: tl.constexpr = ALONG == HEADS and sequences.cu_seqlens_q is None
    ROWS_DIFFER: tl.constexpr = SPANS_ROWS and sequences.cache_lengths is not None
    band = _band_along(attn, own, first_query, first_key, n_steps, ALONG, ROWS_DIFFER, BLOCK_Q, BLOCK_K)
    blocks = BlockIterator(lists, sequence, plane, line, 1, band)
    q_heads, d_out_heads = Heads(q, q_strides, sequences, DIM), Heads(d_out, d_out_strides, sequences, V_DIM)
    k_heads, v_heads = Heads(k, k_strides, sequences, DIM), Heads(v, v_strides, sequences, V_DIM)
    sharing = n_heads // n_planes
    acc = tl.zeros([BLOCK_Q, BLOCK_K], tl.float32)
    for STATE in tl.static_range(2):
        first, count = steps_of(attn, blocks, STATE)
        if count > 0:  # without this guard ptxas serialises the loop's wgmma instructions
            peeked = peek(blocks, first)
            for step in range(first, first + count):
                index, peeked = advance(attn, blocks, step, peeked, STATE)
                head = plane + index % sharing if ALONG == HEADS else plane
                query = first_query if ALONG == HEADS else first_query + index * BLOCK
                key = first_key + index * BLOCK if ALONG == DIAGONAL else first_key
                if SPANS_ROWS:
                    seq = seqlen_info(sequences, sequence + index // sharing, n_sequences, n_heads, n_queries, n_slots)
                else:
                    seq = own
                queries = query + tl.arange(0, BLOCK_Q)
                tile = Tile(head, query, key, queries[:, None], key + tl.arange(0, BLOCK_K)[None, :])

                # Each pair is loaded just before its product, so that unpipelined they share their memory.
                q_rows = load_queries(q_heads, seq, head, query, BLOCK_Q, BLOCK_D)
                keys = load_keys(k_heads, seq, head // group, key, BLOCK_K, BLOCK_D)
                products = dot(q_rows, tl.trans(keys), None, PRECISION)
                d_rows = load_queries(d_out_heads, seq, head, query, BLOCK_Q, BLOCK_V)
                values = load_keys(v_heads, seq, head // group, key, BLOCK_K, BLOCK_V)
                d_kept = dot(d_rows, tl.trans(values), None, PRECISION)

                scores, _ = scores_of(attn, seq, tile, products, STATE != FULL)
                row_max, inverse_sum = load_row_stats(row_stats, seq, head, queries)
                weights = weights_of(attn, scores, row_max[:, None], inverse_sum[:, None])
                keep = survivors(attn, seq, tile, BLOCK_Q, BLOCK_K)
                acc += score_gradient(attn, weights, d_kept, keep, load_delta(row_stats, seq, head, queries)[:, None])

    end_key = own.k_start + own.n_slots
    if ALONG == DIAGONAL:
        matrix = Matrix(sums, sums_strides, sequence, plane, None, None)
        _store_diagonal_sums(matrix, attn, own, first_query, first_key, acc)
    elif ALONG == QUERIES:
        matrix = Matrix(sums, sums_strides, own.kv_batch, plane, BLOCK // BLOCK_Q, end_key)
        store_tile(matrix, first_query // BLOCK_Q, own.k_start + first_key, tl.sum(acc, 0, keep_dims=True))
    else:
        matrix = Matrix(sums, sums_strides, own.q_batch, plane, own.q_start + own.n_queries, end_key)
        store_tile(matrix, own.q_start + first_query, own.k_start + first_key, acc)


def _sum_along(
    along: tl.constexpr, sums: torch.Tensor, inputs: Backward, lists: torch.Tensor | None, n_lines: int,
    n_steps: int = 0,
) -> None:
    """`n_lines` counts those of one head, over all sequences."""
    call, config, n_planes = inputs.call, config_for("attention_bias_gradient", inputs.call), sums.shape[1]
    n_tiles = BLOCK.value**2 // (config.block_q * config.block_k)
    attention_bias_gradient[(n_planes * n_lines * n_tiles,)](
        sums, sums.stride(), inputs.row_stats, *query_sources(call, config, inputs.d_out), *key_sources(call, config),
        inputs.attn, block_lists(lists, n_planes), *sequence_arguments(call), call.q.shape[1] // call.k.shape[1],
        n_planes, n_lines // sums.shape[0], n_steps, along.value, config.block_q, **config.constants,
    )


def dense_bias_gradient(
    d_bias: torch.Tensor, inputs: Backward, stats: torch.Tensor, d_lse: torch.Tensor | None,
    d_sinks: torch.Tensor | None,
) -> None:
    call = inputs.call
    n_batch, n_heads, n_queries, _ = call.q.shape
    own_batch, own_heads, own_queries, own_keys = d_bias.shape
    if own_keys == 1:
        # Shifting a whole row moves its log-sum-exp and its sink's share, and no more. By tiles, that would be noise.
        rows = torch.where(stats[:, :, 0] < torch.inf, stats.new_zeros(()) if d_lse is None else d_lse, 0.0)
        d_bias.copy_((rows if d_sinks is None else rows - d_sinks)[..., None].sum_to_size(d_bias.shape))
    elif own_queries == 1:
        # Rows for every head are linear in the length, and keep the heads running side by side.
        kv_batch, query_tiles = call.k.shape[0], BLOCK.value // config_for("attention_bias_gradient", call).block_q
        sums = stats.new_empty((kv_batch, n_heads, query_tiles, own_keys))
        n_lines = count_work_tiles(call.cu_seqlens_k, kv_batch, own_keys, BLOCK.value)
        _sum_along(QUERIES, sums, inputs, inputs.lists_by_key(), n_lines)
        d_bias.copy_(sums.sum_to_size(d_bias.shape))
    else:
        if call.cu_seqlens_q is not None:
            d_bias.zero_()  # between the sequences
        key_blocks, n_steps = count_blocks(own_keys), n_batch // own_batch * (n_heads // own_heads)
        shape = ListShape(own_batch, own_heads, count_blocks(n_queries) * key_blocks, n_steps, entry_dtype(n_steps))
        n_lines = count_work_tiles(call.cu_seqlens_q, own_batch, n_queries, BLOCK.value) * key_blocks
        _sum_along(HEADS, d_bias, inputs, inputs.lists_along(HEADS, shape), n_lines, n_steps)


def relative_bias_gradient(d_relative_bias: torch.Tensor, inputs: Backward) -> None:
    call, (n_heads, length) = inputs.call, d_relative_bias.shape
    config, n_diagonals = config_for("attention_bias_gradient", call), count_blocks(length) + 2
    rows = BLOCK.value // config.block_q * (config.block_q // config.block_k + 1)
    sums = inputs.row_stats.new_zeros((call.n_sequences, n_heads, rows, length))
    shape = list_shape(call, inputs.block_mask, by_key=True, n_lines=n_diagonals)
    _sum_along(DIAGONAL, sums, inputs, inputs.lists_along(DIAGONAL, shape), call.n_sequences * n_diagonals)
    d_relative_bias.copy_(sums.sum((0, 2)))

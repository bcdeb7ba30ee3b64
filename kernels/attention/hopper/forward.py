"""Attention forward on sm_90. One warp loads, and each of two warpgroups takes 64 of a work tile's queries.

A warpgroup starts this tile's Q·Kᵀ and the last tile's P·V together, and works out the softmax while the second runs.
A program may take several work tiles in turn, and its loader then runs ahead into the next.
"""

from typing import Any, NamedTuple

from ...configs import entry_point, options
from ..block_iterator import BlockIterator, BlockLists, Steps, ordered_steps, tile_of_step
from ..call import AttentionCall
from ..decode import MAX_QUERIES
from ..masking import Tile, key_band
from ..params import AttentionParams
from ..scores import drop
from ..selection import HopperConfig, persistent_programs
from ..seqlen import (
    BLOCK,
    SIZES,
    Heads,
    SeqlenInfo,
    Sequences,
    count_work_tiles,
    from_the_end,
    query_addresses,
    seqlen_info,
    sequence_arguments,
    work_tile,
)
from ..softmax import Softmax, finish_softmax, online_softmax
from .gluon import gl, jit
from .options import survivors, tile_scores
from .pipeline import Ring, claim, copy_rows, descriptor, make_ring, receive, release
from .products import (
    ROWS,
    col_indices,
    finish,
    finish_adding,
    for_storing,
    row_indices,
    scale_rows,
    start_acc,
    start_adding,
    start_scores,
)

BLOCK_Q = gl.constexpr(128)


class Rings(NamedTuple):
    q: Ring
    k: Ring
    v: Ring


@jit
def _locate(work: gl.tensor, sequences: Sequences, sizes: gl.tuple, LONG_ONLY: gl.constexpr) -> gl.tuple:
    """A work tile's sequence, head and first query. An idle one starts at the sequence's end, and so sees nothing."""
    n_sequences, n_heads, n_queries, n_slots = sizes
    sequence, head, first = work_tile(work, sequences.cu_seqlens_q, n_sequences, n_heads, n_queries, BLOCK_Q)
    seq = seqlen_info(sequences, sequence, n_sequences, n_heads, n_queries, n_slots)
    query = from_the_end(seq, first, BLOCK_Q)
    if sequences.cu_seqlens_q is not None:
        is_idle = (first >= seq.n_queries) | (seq.n_queries <= (MAX_QUERIES if LONG_ONLY else 0))
        query = gl.where(is_idle, seq.n_queries, query)
    return seq, head, query


@jit
def _load(
    rings: Rings, q: gl.tensor, k: gl.tensor, v: gl.tensor, attn: AttentionParams, lists: BlockLists,
    sequences: Sequences, sizes: gl.tuple, group: gl.tensor, n_work: gl.tensor, LONG_ONLY: gl.constexpr,
) -> None:
    BLOCK_K: gl.constexpr = rings.k.tiles.shape[1]
    RAGGED_Q: gl.constexpr = sequences.cu_seqlens_q is not None
    RAGGED_K: gl.constexpr = sequences.cu_seqlens_k is not None
    n_loaded_q, n_loaded = 0, 0
    for work in range(gl.program_id(0), n_work, gl.num_programs(0)):
        seq, head, query = _locate(work, sequences, sizes, LONG_ONLY)
        band = key_band(attn, seq, query, BLOCK_Q, BLOCK_K)
        blocks = BlockIterator(lists, seq.q_batch, head, query // BLOCK, BLOCK // BLOCK_K, band)
        steps = ordered_steps(attn, blocks)
        if steps.n_tiles > 0:
            tile, barrier = claim(rings.q, n_loaded_q, q.block_type.nbytes)
            copy_rows(tile, barrier, q, seq.q_batch, head, seq.q_start, seq.n_queries, query, RAGGED_Q)
            n_loaded_q += 1
        for step in range(steps.n_tiles):
            key = tile_of_step(attn, blocks, steps, step) * BLOCK_K
            k_tile, k_barrier = claim(rings.k, n_loaded, k.block_type.nbytes)
            copy_rows(k_tile, k_barrier, k, seq.kv_batch, head // group, seq.k_start, seq.n_keys, key, RAGGED_K)
            v_tile, v_barrier = claim(rings.v, n_loaded, v.block_type.nbytes)
            copy_rows(v_tile, v_barrier, v, seq.kv_batch, head // group, seq.k_start, seq.n_keys, key, RAGGED_K)
            n_loaded += 1


@jit
def _weigh(
    products: gl.tensor, softmax: Softmax, attn: AttentionParams, seq: SeqlenInfo, blocks: BlockIterator, steps: Steps,
    step: gl.tensor, query: gl.tensor, MASKED: gl.constexpr,
) -> gl.tuple:
    BLOCK_K: gl.constexpr = products.shape[1]
    key = tile_of_step(attn, blocks, steps, step) * BLOCK_K
    tile = Tile(blocks.head, query, key, (query + row_indices(BLOCK_K))[:, None], (key + col_indices(BLOCK_K))[None, :])
    weights, decay, softmax = online_softmax(attn, softmax, tile_scores(attn, seq, tile, products, MASKED)[0])
    return drop(attn, weights, survivors(attn, seq, blocks.head, query, key, BLOCK_K, False)), decay, softmax


@jit
def _compute(
    rings: Rings, results: gl.tuple, attn: AttentionParams, lists: BlockLists, sequences: Sequences, sizes: gl.tuple,
    n_work: gl.tensor,
    WARPGROUP: gl.constexpr, LONG_ONLY: gl.constexpr, DIM: gl.constexpr, MAIN: gl.constexpr, REST: gl.constexpr,
) -> None:
    BLOCK_K: gl.constexpr = rings.k.tiles.shape[1]
    DTYPE: gl.constexpr = rings.k.tiles.dtype
    N_PARTS: gl.constexpr = 1 if REST == 0 else 2
    out, out_strides, stats, lse = results
    n_used_q, n_used = 0, 0
    for work in range(gl.program_id(0), n_work, gl.num_programs(0)):
        seq, head, first_query = _locate(work, sequences, sizes, LONG_ONLY)
        band = key_band(attn, seq, first_query, BLOCK_Q, BLOCK_K)
        blocks = BlockIterator(lists, seq.q_batch, head, first_query // BLOCK, BLOCK // BLOCK_K, band)
        steps = ordered_steps(attn, blocks)
        query = first_query + WARPGROUP * ROWS
        queries = query + row_indices(BLOCK_K)
        nothing = gl.zeros_like(queries).to(gl.float32)
        softmax, acc = Softmax(nothing - float("inf"), nothing), start_acc(MAIN, REST)

        if steps.n_tiles > 0:
            q = receive(rings.q, n_used_q).slice(WARPGROUP * ROWS, ROWS, 0)
            products = finish(start_scores(q, receive(rings.k, n_used), MAIN, REST), 0)
            release(rings.k, n_used)
            first_weights, _, softmax = _weigh(products, softmax, attn, seq, blocks, steps, 0, query, True)
            weights = first_weights.to(DTYPE)
            n_masked = gl.maximum(steps.n_partial, 1)
            for MASKED in gl.static_range(1, -1, -1):
                for step in range(1 if MASKED else n_masked, n_masked if MASKED else steps.n_tiles):
                    scoring = start_scores(q, receive(rings.k, n_used + step), MAIN, REST)
                    adding = start_adding(acc, weights, receive(rings.v, n_used + step - 1))
                    next_products = finish(scoring, N_PARTS)
                    release(rings.k, n_used + step)
                    next_weights, decay, softmax = _weigh(
                        next_products, softmax, attn, seq, blocks, steps, step, query, MASKED
                    )
                    acc = finish_adding(adding, 0)
                    release(rings.v, n_used + step - 1)
                    weights, acc = next_weights.to(DTYPE), scale_rows(acc, decay)
            release(rings.q, n_used_q)
            n_used_q, n_used = n_used_q + 1, n_used + steps.n_tiles
            acc = finish_adding(start_adding(acc, weights, receive(rings.v, n_used - 1)), 0)
            release(rings.v, n_used - 1)

        if query < seq.n_queries:
            result = scale_rows(acc, finish_softmax(attn, seq, softmax, head, queries, stats, lse))
            for PART in gl.static_range(N_PARTS):
                values, rows, cols = for_storing(result[PART], DTYPE, True)
                target = Heads(out, out_strides, sequences, DIM)
                pointers, inside = query_addresses(target, seq, head, query + rows, cols + PART * MAIN)
                gl.store(pointers, values, inside)


@entry_point
@jit(do_not_specialize=[*SIZES, "n_work"])
def attention_hopper_forward(
    out: gl.tensor, out_strides: gl.tuple, stats: gl.tensor, lse: gl.tensor, q: gl.tensor, k: gl.tensor, v: gl.tensor,
    attn: AttentionParams, lists: BlockLists, sequences: Sequences, n_sequences: gl.tensor, n_heads: gl.tensor,
    n_queries: gl.tensor, n_slots: gl.tensor, group: gl.tensor, n_work: gl.tensor,
    LONG_ONLY: gl.constexpr, BLOCK_K: gl.constexpr, STAGES: gl.constexpr, DIM: gl.constexpr, BLOCK_D: gl.constexpr,
    MAIN: gl.constexpr, REST: gl.constexpr,
) -> None:
    q_ring = make_ring(q, 1, BLOCK_Q, BLOCK_D)
    rings = Rings(q_ring, make_ring(k, STAGES, BLOCK_K, BLOCK_D), make_ring(v, STAGES, BLOCK_K, BLOCK_D))
    results, sizes = (out, out_strides, stats, lse), (n_sequences, n_heads, n_queries, n_slots)
    gl.warp_specialize(
        [
            (_compute, (rings, results, attn, lists, sequences, sizes, n_work, 0, LONG_ONLY, DIM, MAIN, REST)),
            (_compute, (rings, results, attn, lists, sequences, sizes, n_work, 1, LONG_ONLY, DIM, MAIN, REST)),
            (_load, (rings, q, k, v, attn, lists, sequences, sizes, group, n_work, LONG_ONLY)),
        ],
        [4, 1], [232, 40],  # the warps and registers of the last two; the first gets the rest
    )


def hopper_forward(
    results: tuple[Any, ...], call: AttentionCall, attn: AttentionParams, lists: BlockLists | None,
    config: HopperConfig, long_only: bool,
) -> None:
    (out, stats, lse), (n_batch, n_heads, n_queries, size) = results, call.q.shape
    q = descriptor(call.q, BLOCK_Q.value, config.block_d, call.cu_seqlens_q is not None, config.rest or config.main)
    k, v = (
        descriptor(x, config.block_k, config.block_d, call.cu_seqlens_k is not None, config.rest or config.main)
        for x in (call.k, call.v)
    )
    n_work = n_heads * count_work_tiles(call.cu_seqlens_q, n_batch, n_queries, BLOCK_Q.value)
    attention_hopper_forward[(persistent_programs(call, n_work),)](
        out, out.stride(), stats, lse, q, k, v, attn, lists, *sequence_arguments(call), n_heads // call.k.shape[1],
        n_work, long_only, config.block_k, config.stages, size, config.block_d, config.main, config.rest,
        **options(),
    )

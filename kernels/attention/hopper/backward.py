"""Attention backward on sm_90, in one pass of five products. One warp loads, and two warpgroups compute.

A program holds a tile of keys, and tiles of 64 queries pass it. Scores are transposed, [key, query]. Each warpgroup
works out half of them, and they swap dS through shared memory. Each then adds half of dQ's columns to a float32
buffer, with atomics, in no fixed order.

Up to a head of 128, a warpgroup owns 64 of 128 keys, and their dK and dV. A WIDE head would not fit in its registers,
so then it scores half the queries against all 64 keys, swaps the weights too, and owns half the columns.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...configs import entry_point, options
from ...tiles import make_descriptor
from ..backward_inputs import Backward
from ..block_iterator import BlockIterator, BlockLists, block_lists, ordered_steps, tile_of_step
from ..delta import dq_acc_index, row_stats_index
from ..masking import Band, Tile, query_band
from ..params import AttentionParams
from ..scores import drop, keep_scaled, score_gradient
from ..selection import HopperConfig
from ..seqlen import (
    BLOCK,
    SIZES,
    Heads,
    SeqlenInfo,
    Sequences,
    count_work_tiles,
    key_addresses,
    seqlen_info,
    sequence_arguments,
    store_queries,
    work_tile,
)
from ..softmax import weights_of
from .gluon import TensorDescriptor, fence_async_shared, gl, jit, mbarrier, tma_load, warpgroup_mma
from .options import survivors, tile_scores
from .pipeline import (
    WARPGROUPS,
    Ring,
    claim,
    copy_rows,
    descriptor,
    make_barriers,
    make_ring,
    make_tiles,
    receive,
    release,
    shared_layout,
    stage_of,
)
from .products import (
    ROWS,
    col_indices,
    columns,
    finish,
    finish_adding,
    for_storing,
    mma_layout,
    row_indices,
    start_acc,
    start_adding,
    start_scores,
    zeros,
)

BLOCK_Q = gl.constexpr(64)


class Shared(NamedTuple):
    k: gl.shared_memory_descriptor  # [1, key, column]
    v: gl.shared_memory_descriptor
    keys_loaded: gl.shared_memory_descriptor
    q: Ring
    d_out: gl.shared_memory_descriptor  # it and the row stats share the stages and barriers of q
    row_stats: gl.shared_memory_descriptor  # [stage × 3, query]
    swapped: gl.shared_memory_descriptor  # dS of the even and the odd steps; for a WIDE head, then their weights
    both_swapped: gl.shared_memory_descriptor


@jit
def _add_to_dq(pointer: gl.tensor, part: gl.tensor) -> None:
    """A tile of the sums lies in the order of our registers: each thread adds 16 bytes, and each warp 512 in a row."""
    COLS: gl.constexpr = part.shape[1]
    LAYOUT: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
    values = part.reshape([4, 2, 8, COLS // 8, 4, 2]).permute([3, 0, 2, 4, 1, 5]).reshape([ROWS * COLS])
    gl.atomic_add(pointer + gl.arange(0, ROWS * COLS, LAYOUT), gl.convert_layout(values, LAYOUT, True), sem="relaxed")


@entry_point
@triton.jit(do_not_specialize=[*SIZES, "n_heads"])
def attention_hopper_dq(
    dq: tl.tensor, dq_strides: tl.tuple, dq_acc: tl.tensor, scale: tl.tensor, sequences: Sequences,
    n_sequences: tl.tensor, n_heads: tl.tensor, n_queries: tl.tensor, n_slots: tl.tensor,
    DIM: tl.constexpr, COLS: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:
    """Scales the sums, and puts them back in rows."""
    program = tl.program_id(0)
    sequence, head, query = work_tile(program, sequences.cu_seqlens_q, n_sequences, n_heads, n_queries, BLOCK_Q)
    seq = seqlen_info(sequences, sequence, n_sequences, n_heads, n_queries, n_slots)
    if query < seq.n_queries:
        places = tl.arange(0, BLOCK_Q * BLOCK_D)
        sums = tl.load(dq_acc + dq_acc_index(seq, head, query, COLS) + places, places < BLOCK_Q * COLS) * scale
        rows = sums.reshape(BLOCK_D // 8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(BLOCK_Q, BLOCK_D)
        store_queries(Heads(dq, dq_strides, sequences, DIM), seq, head, query, rows)


@jit
def _band_of(
    attn: AttentionParams, seq: SeqlenInfo, key: gl.tensor, BLOCK_K: gl.constexpr, GROUP: gl.constexpr
) -> Band:
    """A step is one head of the group at one tile of queries. Keys past the end must be hidden, or they spoil dQ."""
    tiles = query_band(attn, seq, key, BLOCK_K, BLOCK_Q)
    full_end = gl.where(key + BLOCK_K <= seq.n_keys, tiles.full_end, tiles.full_start)
    return Band(tiles.start * GROUP, tiles.full_start * GROUP, full_end * GROUP, tiles.end * GROUP)


@jit
def _load(
    shared: Shared, q: gl.tensor, d_out: gl.tensor, k: gl.tensor, v: gl.tensor, row_stats: gl.tensor,
    attn: AttentionParams, lists: BlockLists, sequences: Sequences, seq: SeqlenInfo, kv_head: gl.tensor, key: gl.tensor,
    GROUP: gl.constexpr,
) -> None:
    RAGGED_Q: gl.constexpr = sequences.cu_seqlens_q is not None
    RAGGED_K: gl.constexpr = sequences.cu_seqlens_k is not None
    band = _band_of(attn, seq, key, shared.k.shape[1], GROUP)
    blocks = BlockIterator(lists, seq.q_batch, kv_head * GROUP, key // BLOCK, BLOCK // BLOCK_Q * GROUP, band)
    steps = ordered_steps(attn, blocks)
    if steps.n_tiles > 0:
        loaded = shared.keys_loaded
        mbarrier.expect(loaded, 2 * k.block_type.nbytes)
        copy_rows(shared.k.index(0), loaded, k, seq.kv_batch, kv_head, seq.k_start, seq.n_keys, key, RAGGED_K)
        copy_rows(shared.v.index(0), loaded, v, seq.kv_batch, kv_head, seq.k_start, seq.n_keys, key, RAGGED_K)
    for step in range(steps.n_tiles):
        index, stage = tile_of_step(attn, blocks, steps, step), stage_of(shared.q, step)
        head, query = kv_head * GROUP + index % GROUP, index // GROUP * BLOCK_Q
        tile, barrier = claim(shared.q, step, 2 * q.block_type.nbytes + 3 * row_stats.block_type.nbytes)
        copy_rows(tile, barrier, q, seq.q_batch, head, seq.q_start, seq.n_queries, query, RAGGED_Q)
        tile = shared.d_out.index(stage)
        copy_rows(tile, barrier, d_out, seq.q_batch, head, seq.q_start, seq.n_queries, query, RAGGED_Q)
        for PLANE in gl.static_range(3):
            first = row_stats_index(seq, head, query)[PLANE].to(gl.int32)
            tma_load(row_stats, [first], barrier, shared.row_stats.index(stage * 3 + PLANE))


@jit
def _row_stat(
    shared: Shared, step: gl.tensor, PLANE: gl.constexpr, FIRST: gl.constexpr, COUNT: gl.constexpr
) -> gl.tensor:
    plane = shared.row_stats.index(stage_of(shared.q, step) * 3 + PLANE).slice(FIRST, COUNT)
    return plane.load(gl.SliceLayout(0, mma_layout(COUNT)))[None, :]


@jit
def _store(
    target: Heads, seq: SeqlenInfo, kv_head: gl.tensor, key: gl.tensor, acc: gl.tuple, factor: gl.tensor,
    FIRST_COL: gl.constexpr, COALESCE: gl.constexpr,
) -> None:
    for PART in gl.static_range(len(acc)):
        values, rows, cols = for_storing(acc[PART] * factor, target.source.dtype.element_ty, COALESCE)
        keys, cols = key + rows, cols + (FIRST_COL + PART * acc[0].shape[1])
        pointers, inside = key_addresses(target, seq, kv_head, keys, cols, keys < seq.n_slots)
        gl.store(pointers, values, inside)


@jit
def _compute(
    shared: Shared, gradients: gl.tuple, attn: AttentionParams, lists: BlockLists, sequences: Sequences,
    seq: SeqlenInfo, kv_head: gl.tensor, first_key: gl.tensor,
    WARPGROUP: gl.constexpr, GROUP: gl.constexpr, DIM: gl.constexpr, MAIN: gl.constexpr, REST: gl.constexpr,
) -> None:
    BLOCK_K: gl.constexpr = shared.k.shape[1]
    DTYPE: gl.constexpr = shared.k.dtype
    WIDE: gl.constexpr = BLOCK_K == ROWS
    N_PARTS: gl.constexpr = 1 if REST == 0 else 2
    # This warpgroup's keys and queries among the scores, and its columns of dQ.
    KEY: gl.constexpr = 0 if WIDE else WARPGROUP * ROWS
    N_QUERIES: gl.constexpr = BLOCK_Q // WARPGROUPS if WIDE else BLOCK_Q
    QUERY: gl.constexpr = WARPGROUP * N_QUERIES if WIDE else 0
    N_COLS: gl.constexpr = MAIN // WARPGROUPS if REST == 0 else (MAIN if WARPGROUP == 0 else REST)
    COL: gl.constexpr = WARPGROUP * (MAIN + REST - N_COLS)

    dq_acc, dk, dk_strides, dv, dv_strides = gradients
    band = _band_of(attn, seq, first_key, BLOCK_K, GROUP)
    blocks = BlockIterator(lists, seq.q_batch, kv_head * GROUP, first_key // BLOCK, BLOCK // BLOCK_Q * GROUP, band)
    steps = ordered_steps(attn, blocks)
    key = first_key + KEY
    d_keys = start_acc(N_COLS if WIDE else MAIN, 0 if WIDE else REST)
    d_values = d_keys
    mbarrier.wait(shared.keys_loaded, 0, steps.n_tiles > 0)

    for MASKED in gl.static_range(1, -1, -1):
        for step in range(0 if MASKED else steps.n_partial, steps.n_partial if MASKED else steps.n_tiles):
            index = tile_of_step(attn, blocks, steps, step)
            head, query = kv_head * GROUP + index % GROUP, index // GROUP * BLOCK_Q
            queries, keys = query + QUERY + col_indices(N_QUERIES), key + row_indices(N_QUERIES)
            tile = Tile(head, query + QUERY, key, queries[None, :], keys[:, None])
            keep = survivors(attn, seq, head, query + QUERY, key, N_QUERIES, True)

            q, d_out = receive(shared.q, step), shared.d_out.index(stage_of(shared.q, step))
            # Always 0. Knowing that, the compiler would hoist two dozen descriptors out of the loop, and spill them.
            k, v = shared.k.index(step >> 30), shared.v.index(step >> 30)
            scoring = start_scores(k.slice(KEY, ROWS, 0), q.slice(QUERY, N_QUERIES, 0), MAIN, REST)
            scoring_values = start_scores(v.slice(KEY, ROWS, 0), d_out.slice(QUERY, N_QUERIES, 0), MAIN, REST)

            scores, cap_slope = tile_scores(attn, seq, tile, finish(scoring, N_PARTS), MASKED)
            row_max = _row_stat(shared, step, 0, QUERY, N_QUERIES)
            weights = weights_of(attn, scores, row_max, _row_stat(shared, step, 1, QUERY, N_QUERIES))
            delta = _row_stat(shared, step, 2, QUERY, N_QUERIES)
            d_scores = (score_gradient(attn, weights, finish(scoring_values, 0), keep, delta) * cap_slope).to(DTYPE)
            kept_weights = drop(attn, weights, keep).to(DTYPE)

            # Two buffers suffice: a warpgroup gets past the next swap only after the other has finished with this one.
            all_d_scores = shared.swapped.index(step & 1)
            if WIDE:
                all_weights = shared.swapped.index(2 + (step & 1))
                columns(all_weights, QUERY, N_QUERIES).store(kept_weights)
                columns(all_d_scores, QUERY, N_QUERIES).store(d_scores)
            else:
                adding_values = start_adding(d_values, kept_weights, d_out)
                all_d_scores.slice(KEY, ROWS, 0).store(d_scores)
            fence_async_shared()
            mbarrier.arrive(shared.both_swapped.index(step & 1))
            mbarrier.wait(shared.both_swapped.index(step & 1), (step >> 1) & 1)

            own_keys = columns(k, COL, N_COLS)
            dq = warpgroup_mma(all_d_scores.permute((1, 0)), own_keys, zeros(N_COLS), use_acc=False, is_async=True)
            dq_tile = dq_acc + dq_acc_index(seq, head, query, MAIN + REST) + COL * BLOCK_Q
            if WIDE:
                wide_values = warpgroup_mma(all_weights, columns(d_out, COL, N_COLS), d_values[0], is_async=True)
                wide_keys = warpgroup_mma(all_d_scores, columns(q, COL, N_COLS), d_keys[0], is_async=True)
                _add_to_dq(dq_tile, finish(dq, 2))
                d_values, d_keys = (finish(wide_values, 0),), (finish(wide_keys, 0),)
            else:
                adding_keys = start_adding(d_keys, d_scores, q)
                d_values = finish_adding(adding_values, N_PARTS)
                _add_to_dq(dq_tile, finish(dq, N_PARTS))
                d_keys = finish_adding(adding_keys, 0)
            release(shared.q, step)

    OWN_COL: gl.constexpr = COL if WIDE else 0
    _store(Heads(dk, dk_strides, sequences, DIM), seq, kv_head, key, d_keys, attn.scale, OWN_COL, not WIDE)
    keep_scale = keep_scaled(attn, 1.0)
    _store(Heads(dv, dv_strides, sequences, DIM), seq, kv_head, key, d_values, keep_scale, OWN_COL, not WIDE)


@entry_point
@jit(do_not_specialize=SIZES)
def attention_hopper_backward(
    dq_acc: gl.tensor, dk: gl.tensor, dk_strides: gl.tuple, dv: gl.tensor, dv_strides: gl.tuple, row_stats: gl.tensor,
    q: gl.tensor, d_out: gl.tensor, k: gl.tensor, v: gl.tensor, attn: AttentionParams, lists: BlockLists,
    sequences: Sequences, n_sequences: gl.tensor, n_heads: gl.tensor, n_queries: gl.tensor, n_slots: gl.tensor,
    GROUP: gl.constexpr, BLOCK_K: gl.constexpr, STAGES: gl.constexpr, DIM: gl.constexpr, BLOCK_D: gl.constexpr,
    MAIN: gl.constexpr, REST: gl.constexpr,
) -> None:
    program = gl.program_id(0)
    sequence, kv_head, key = work_tile(program, sequences.cu_seqlens_k, n_sequences, n_heads // GROUP, n_slots, BLOCK_K)
    seq = seqlen_info(sequences, sequence, n_sequences, n_heads, n_queries, n_slots)
    WIDE: gl.constexpr = BLOCK_K == ROWS
    SWAPPED: gl.constexpr = gl.NVMMASharedLayout(64 if WIDE else 128, 16, 2)
    shared = Shared(
        make_tiles(k, 1, BLOCK_K, BLOCK_D), make_tiles(v, 1, BLOCK_K, BLOCK_D), make_barriers(1, 1).index(0),
        make_ring(q, STAGES, BLOCK_Q, BLOCK_D), make_tiles(d_out, STAGES, BLOCK_Q, BLOCK_D),
        gl.allocate_shared_memory(gl.float32, [STAGES * 3, BLOCK_Q], row_stats.layout),
        gl.allocate_shared_memory(q.dtype, [4 if WIDE else 2, BLOCK_K, BLOCK_Q], SWAPPED), make_barriers(2, WARPGROUPS),
    )
    gradients = dq_acc, dk, dk_strides, dv, dv_strides
    gl.warp_specialize(
        [
            (_compute, (shared, gradients, attn, lists, sequences, seq, kv_head, key, 0, GROUP, DIM, MAIN, REST)),
            (_compute, (shared, gradients, attn, lists, sequences, seq, kv_head, key, 1, GROUP, DIM, MAIN, REST)),
            (_load, (shared, q, d_out, k, v, row_stats, attn, lists, sequences, seq, kv_head, key, GROUP)),
        ],
        [4, 1], [240, 24],  # the warps and registers of the last two; the first gets the rest
    )


def hopper_backward(gradients: tuple[Any, ...], inputs: Backward, dq_acc: Any, config: HopperConfig) -> None:
    (dq, dk, dv), (call, attn, _, d_out, row_stats, _) = gradients, inputs
    (n_batch, n_heads, n_queries, size), (kv_batch, n_kv_heads, n_slots, _) = call.q.shape, call.k.shape
    ragged_q, ragged_k = call.cu_seqlens_q is not None, call.cu_seqlens_k is not None
    cols, narrowest, sequences = config.main + config.rest, config.rest or config.main, sequence_arguments(call)
    lists = block_lists(inputs.lists_by_key(), n_heads)
    attention_hopper_backward[(n_kv_heads * count_work_tiles(call.cu_seqlens_k, kv_batch, n_slots, config.block_k),)](
        dq_acc, dk, dk.stride(), dv, dv.stride(),
        make_descriptor(TensorDescriptor, row_stats.view(-1), (BLOCK_Q.value,), False, shared_layout(0, 32, 1)),
        descriptor(call.q, BLOCK_Q.value, config.block_d, ragged_q, narrowest),
        descriptor(d_out, BLOCK_Q.value, config.block_d, ragged_q, narrowest),
        descriptor(call.k, config.block_k, config.block_d, ragged_k, config.rest or config.main // 2),
        descriptor(call.v, config.block_k, config.block_d, ragged_k, narrowest),
        attn, lists, *sequences, n_heads // n_kv_heads, config.block_k, config.stages, size, config.block_d,
        config.main, config.rest, **options(),
    )
    attention_hopper_dq[(n_heads * count_work_tiles(call.cu_seqlens_q, n_batch, n_queries, BLOCK_Q.value),)](
        dq, dq.stride(), dq_acc, call.scale, *sequences, size, cols, config.block_d, **options(warps=8)
    )

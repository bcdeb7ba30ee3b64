"""Attention backward: one pass for dQ and one for dK and dV, each rebuilding the weights tile by tile.

Every gradient element is summed by one program in a fixed order, so results repeat bit for bit. On sm_90, hopper/
has a faster pass whose dQ does not.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..configs import entry_point
from ..tiles import dot, narrow, wgmma_wait
from .backward_inputs import Backward
from .bias_gradient import dense_bias_gradient, relative_bias_gradient
from .block_iterator import BlockIterator, BlockLists, advance, block_lists, peek, steps_of
from .block_mask import BlockMask
from .block_states import FULL, PARTIAL, SOFT_MASKED
from .call import AttentionCall
from .delta import compute_delta, load_delta, load_row_stats, lowest_maxima
from .masking import Band, Tile, key_band, query_band
from .params import AttentionParams, params_of
from .scores import drop, keep_scaled, needs_soft_masked, score_gradient, scores_of, survivors
from .selection import config_for, is_long, key_sources, one_pass_config, query_sources
from .seqlen import (
    BLOCK,
    SIZES,
    Heads,
    Sequences,
    count_work_tiles,
    from_the_end,
    load_keys,
    load_queries,
    seqlen_info,
    sequence_arguments,
    store_keys,
    store_queries,
    work_tile,
)
from .softmax import weights_of


class Gradients(NamedTuple):
    """Those that are wanted, to be filled."""

    q: torch.Tensor | None
    k: torch.Tensor | None
    v: torch.Tensor | None
    bias: torch.Tensor | None
    relative_bias: torch.Tensor | None
    sinks: torch.Tensor | None


@entry_point
@triton.jit(do_not_specialize=SIZES)
def attention_dq(
    dq: tl.tensor, dq_strides: tl.tuple, row_stats: tl.tensor, q: tl.tensor, q_strides: tl.tuple,
    d_out: tl.tensor, d_out_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    attn: AttentionParams, lists: BlockLists, sequences: Sequences, n_sequences: tl.tensor, n_heads: tl.tensor,
    n_queries: tl.tensor, n_slots: tl.tensor, group: tl.tensor,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_V: tl.constexpr, PRECISION: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    sequence, head, query = work_tile(program, sequences.cu_seqlens_q, n_sequences, n_heads, n_queries, BLOCK_Q)
    seq = seqlen_info(sequences, sequence, n_sequences, n_heads, n_queries, n_slots)
    if sequences.cu_seqlens_q is not None:
        if query >= seq.n_queries:
            return
    query = from_the_end(seq, query, BLOCK_Q)
    queries = query + tl.arange(0, BLOCK_Q)
    q_rows = load_queries(Heads(q, q_strides, sequences, DIM), seq, head, query, BLOCK_Q, BLOCK_D)
    d_rows = load_queries(Heads(d_out, d_out_strides, sequences, V_DIM), seq, head, query, BLOCK_Q, BLOCK_V)
    row_max, inverse_sum = load_row_stats(row_stats, seq, head, queries)
    delta = load_delta(row_stats, seq, head, queries)

    k_heads, v_heads = Heads(k, k_strides, sequences, DIM), Heads(v, v_strides, sequences, V_DIM)
    band = key_band(attn, seq, query, BLOCK_Q, BLOCK_K)
    blocks = BlockIterator(lists, sequence, head, query // BLOCK, BLOCK // BLOCK_K, band)
    acc = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    for STATE in tl.static_range(2):
        first, count = steps_of(attn, blocks, STATE)
        if STATE == PARTIAL and lists is not None and attn.bias is not None:
            count += tl.where(needs_soft_masked(attn, tl.min(row_max)), steps_of(attn, blocks, SOFT_MASKED)[1], 0)
        if count > 0:  # without this guard ptxas serialises the loop's wgmma instructions
            peeked = peek(blocks, first)
            for step in range(first, first + count):
                index, peeked = advance(attn, blocks, step, peeked, STATE)
                key = index * BLOCK_K
                tile = Tile(head, query, key, queries[:, None], key + tl.arange(0, BLOCK_K)[None, :])
                keys = load_keys(k_heads, seq, head // group, key, BLOCK_K, BLOCK_D, STATE != FULL)
                values = load_keys(v_heads, seq, head // group, key, BLOCK_K, BLOCK_V, STATE != FULL)
                products = dot(q_rows, tl.trans(keys), None, PRECISION)  # [BLOCK_Q, BLOCK_K]
                d_kept = dot(d_rows, tl.trans(values), None, PRECISION)
                scores, cap_slope = scores_of(attn, seq, tile, products, STATE != FULL)
                weights = weights_of(attn, scores, row_max[:, None], inverse_sum[:, None])
                keep = survivors(attn, seq, tile, BLOCK_Q, BLOCK_K)
                d_scores = score_gradient(attn, weights, d_kept, keep, delta[:, None]) * cap_slope
                acc = dot(narrow(d_scores, keys.dtype), keys, acc, PRECISION)
    store_queries(Heads(dq, dq_strides, sequences, DIM), seq, head, query, acc * attn.scale)


@entry_point
@triton.jit(do_not_specialize=SIZES)
def attention_dkdv(
    dk: tl.tensor, dk_strides: tl.tuple, dv: tl.tensor, dv_strides: tl.tuple, row_stats: tl.tensor,
    q: tl.tensor, q_strides: tl.tuple, d_out: tl.tensor, d_out_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple,
    v: tl.tensor, v_strides: tl.tuple, attn: AttentionParams, lists: BlockLists, sequences: Sequences,
    n_sequences: tl.tensor, n_heads: tl.tensor, n_queries: tl.tensor, n_slots: tl.tensor,
    GROUP: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr, PRECISION: tl.constexpr,
) -> None:
    """Works on transposed tiles, so that weights and their gradient enter the next product from registers."""
    sequence, kv_head, key = work_tile(
        tl.program_id(0), sequences.cu_seqlens_k, n_sequences, n_heads // GROUP, n_slots, BLOCK_K
    )
    seq = seqlen_info(sequences, sequence, n_sequences, n_heads, n_queries, n_slots)
    if sequences.cu_seqlens_k is not None:
        if key >= seq.n_slots:
            return
    key_column = key + tl.arange(0, BLOCK_K)[:, None]
    keys = load_keys(Heads(k, k_strides, sequences, DIM), seq, kv_head, key, BLOCK_K, BLOCK_D)
    values = load_keys(Heads(v, v_strides, sequences, V_DIM), seq, kv_head, key, BLOCK_K, BLOCK_V)
    d_keys = tl.zeros([BLOCK_K, BLOCK_D], tl.float32)
    d_values = tl.zeros([BLOCK_K, BLOCK_V], tl.float32)

    # One loop takes the group's query heads in turn at each tile, so that its pipeline never drains.
    q_heads, d_out_heads = Heads(q, q_strides, sequences, DIM), Heads(d_out, d_out_strides, sequences, V_DIM)
    tiles = query_band(attn, seq, key, BLOCK_K, BLOCK_Q)
    band = Band(tiles.start * GROUP, tiles.full_start * GROUP, tiles.full_end * GROUP, tiles.end * GROUP)
    blocks = BlockIterator(lists, sequence, kv_head * GROUP, key // BLOCK, BLOCK // BLOCK_Q * GROUP, band)
    for STATE in tl.static_range(1, -1, -1):  # PARTIAL first: this order needs fewer registers
        first, count = steps_of(attn, blocks, STATE)
        if count > 0:  # without this guard ptxas serialises the loop's wgmma instructions
            peeked = peek(blocks, first)
            for step in range(count):
                index, peeked = advance(attn, blocks, first + step, peeked, STATE)
                head, query = kv_head * GROUP + index % GROUP, index // GROUP * BLOCK_Q
                queries = query + tl.arange(0, BLOCK_Q)
                tile = Tile(head, query, key, queries[None, :], key_column)
                q_rows = load_queries(q_heads, seq, head, query, BLOCK_Q, BLOCK_D, STATE != FULL)
                d_rows = load_queries(d_out_heads, seq, head, query, BLOCK_Q, BLOCK_V, STATE != FULL)

                products = dot(keys, tl.trans(q_rows), None, PRECISION)  # [BLOCK_K, BLOCK_Q]
                scores, cap_slope = scores_of(attn, seq, tile, products, STATE != FULL)
                row_max, inverse_sum = load_row_stats(row_stats, seq, head, queries)  # any sooner, and they spill
                weights = weights_of(attn, scores, row_max[None, :], inverse_sum[None, :])
                keep = survivors(attn, seq, tile, BLOCK_Q, BLOCK_K, TRANSPOSED=True)
                if dv is not None:
                    kept_weights = narrow(drop(attn, weights, keep), d_rows.dtype)
                    d_values = wgmma_wait(dot(kept_weights, d_rows, d_values, PRECISION))
                if dk is not None:
                    d_kept = dot(values, tl.trans(d_rows), None, PRECISION)
                    delta = load_delta(row_stats, seq, head, queries)
                    d_scores = score_gradient(attn, weights, d_kept, keep, delta[None, :]) * cap_slope
                    d_keys = wgmma_wait(dot(narrow(d_scores, q_rows.dtype), q_rows, d_keys, PRECISION))

    if sequences.cache_lengths is not None:
        # FULL tiles do not hide the unused slots, whose gradient is zero.
        d_keys = tl.where(key_column < seq.n_keys, d_keys, 0.0)
        d_values = tl.where(key_column < seq.n_keys, d_values, 0.0)
    if dk is not None:
        store_keys(Heads(dk, dk_strides, sequences, DIM), seq, kv_head, key, d_keys * attn.scale)
    if dv is not None:
        store_keys(Heads(dv, dv_strides, sequences, V_DIM), seq, kv_head, key, keep_scaled(attn, d_values))


def _with_strides(tensor: torch.Tensor | None) -> tuple[torch.Tensor | None, tuple[int, ...] | None]:
    return tensor, None if tensor is None else tensor.stride()


def _zero(*gradients: torch.Tensor | None) -> None:
    for gradient in gradients:
        if gradient is not None:
            gradient.zero_()


def _two_passes(dq: torch.Tensor | None, dk: torch.Tensor | None, dv: torch.Tensor | None, inputs: Backward) -> None:
    call, attn, block_mask, d_out, row_stats, _ = inputs
    q, k, v = call.q, call.k, call.v
    (n_batch, n_heads, n_queries, _), (kv_batch, n_kv_heads, n_slots, _) = q.shape, k.shape
    sequences, group = sequence_arguments(call), n_heads // n_kv_heads
    if dq is not None:
        config = config_for("attention_dq", call)
        attention_dq[(n_heads * count_work_tiles(call.cu_seqlens_q, n_batch, n_queries, config.block_q),)](
            dq, dq.stride(), row_stats, q, q.stride(), d_out, d_out.stride(), *key_sources(call, config), attn,
            block_lists(block_mask.by_query, n_heads), *sequences, group, config.block_q, **config.constants,
        )
    if dk is not None or dv is not None:
        config, lists = config_for("attention_dkdv", call), block_lists(inputs.lists_by_key(), n_heads)
        attention_dkdv[(n_kv_heads * count_work_tiles(call.cu_seqlens_k, kv_batch, n_slots, config.block_k),)](
            *_with_strides(dk), *_with_strides(dv), row_stats, *query_sources(call, config, d_out), k, k.stride(),
            v, v.stride(), attn, lists, *sequences, group, config.block_q, **config.constants,
        )


def backward(
    gradients: Gradients, call: AttentionCall, block_mask: BlockMask, out: torch.Tensor, stats: torch.Tensor,
    d_out: torch.Tensor, d_lse: torch.Tensor | None,
) -> None:
    if stats.numel() == 0:
        _zero(*gradients)
        return
    if is_long(call) and d_out.stride(3) != 1:
        d_out = d_out.contiguous()  # as from sum(): one copy, or narrow loads on every visit
    attn, block_mask = params_of(call), block_mask.for_launch(call)
    dq, dk, dv = gradients[:3]
    hopper = None if dq is None or dk is None or dv is None else one_pass_config(call, d_out)
    dq_cols = 0 if hopper is None else hopper.main + hopper.rest
    row_stats, d_sinks, dq_acc = compute_delta(call, attn, out, stats, d_out, d_lse, dq_cols)
    if gradients.sinks is not None and d_sinks is not None:
        gradients.sinks.copy_(d_sinks.sum((0, 2)))
    if call.k.shape[2] == 0:
        _zero(*gradients._replace(sinks=None))
        return

    lowest_max = None if block_mask.bias_states is None else lowest_maxima(row_stats)
    inputs = Backward(call, attn, block_mask, d_out, row_stats, lowest_max)
    if hopper is None:
        _two_passes(dq, dk, dv, inputs)
    else:
        from .hopper.backward import hopper_backward  # only where this release's Gluon is known

        hopper_backward(gradients[:3], inputs, dq_acc, hopper)
    if gradients.bias is not None:
        dense_bias_gradient(gradients.bias, inputs, stats, d_lse, d_sinks)
    if gradients.relative_bias is not None:
        relative_bias_gradient(gradients.relative_bias, inputs)

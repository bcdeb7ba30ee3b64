"""List the blocks that each program must visit, under all the options together. All of it happens on the device.

A program follows one line through the blocks of scores: along the keys of a block of queries, along the queries
of a block of keys, along a diagonal, or through the batch rows and heads that share one block of a bias.
"""

import torch
import triton
import triton.language as tl

from ..configs import entry_point, options
from .block_iterator import N_COUNTS
from .block_mask import BlockMask, ListShape, count_blocks
from .block_states import FULL, HIDDEN, PARTIAL, SOFT_MASKED, state_of_union
from .call import AttentionCall
from .masking import key_band
from .params import OFF, AttentionParams, BroadcastTensor, Table, broadcast_tensor, load_broadcast, look_up, params_of
from .scores import needs_soft_masked
from .seqlen import BLOCK, SIZES, SeqlenInfo, Sequences, seqlen_info, sequence_arguments, unravel

KEYS, QUERIES, DIAGONAL, HEADS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)
STEPS_AT_ONCE = tl.constexpr(32)


@triton.jit
def locate(attn: AttentionParams, seq: SeqlenInfo, line: tl.tensor, step: tl.tensor, ALONG: tl.constexpr) -> tl.tuple:
    """The first query and key of the block at `step` of `line`."""
    if ALONG == KEYS:
        return line * BLOCK, step * BLOCK
    elif ALONG == QUERIES:
        return step * BLOCK, line * BLOCK
    elif ALONG == DIAGONAL:  # line 0 holds the first entry of the relative bias
        return step * BLOCK, (step + line) * BLOCK + ((seq.shift - attn.relative_bias.centre) & -BLOCK)
    else:
        key_blocks = tl.cdiv(seq.n_slots, BLOCK)
        return line // key_blocks * BLOCK, line % key_blocks * BLOCK


@triton.jit
def _ids_of(table: Table, batch: tl.tensor, first: tl.tensor, length: tl.tensor) -> tl.tuple:
    """Each block's segment ids, the last repeated past the end, with their least and greatest."""
    ids = look_up(table, batch, tl.minimum(first + tl.arange(0, BLOCK)[None, :], length - 1), True)
    return ids, tl.min(ids, 1, keep_dims=True), tl.max(ids, 1, keep_dims=True)


@triton.jit
def _segment_states(attn: AttentionParams, seq: SeqlenInfo, query: tl.tensor, key: tl.tensor) -> tl.tensor:
    query_ids, query_low, query_high = _ids_of(attn.query_ids, seq.q_batch, query, seq.n_queries)
    key_ids, key_low, key_high = _ids_of(attn.key_ids, seq.kv_batch, key, seq.n_slots)
    queries_within = tl.max(((query_ids >= key_low) & (query_ids <= key_high)).to(tl.int32), 1, keep_dims=True)
    keys_within = tl.max(((key_ids >= query_low) & (key_ids <= query_high)).to(tl.int32), 1, keep_dims=True)
    one_segment = (query_low == key_high) & (query_high == key_low)
    return tl.where(one_segment, FULL, tl.where(queries_within * keys_within != 0, PARTIAL, HIDDEN))


@triton.jit
def _states_over_heads(
    states: BroadcastTensor, seq: SeqlenInfo, head: tl.tensor, n_merged: tl.tensor, query: tl.tensor, key: tl.tensor
) -> tl.tensor:
    least = load_broadcast(states, seq.q_batch, head, query // BLOCK, key // BLOCK, seq.n_blocks).to(tl.int32)
    greatest = least
    for other in range(1, tl.where(states.head_stride == 0, 1, n_merged)):
        others = load_broadcast(states, seq.q_batch, head + other, query // BLOCK, key // BLOCK, seq.n_blocks)
        least, greatest = tl.minimum(least, others.to(tl.int32)), tl.maximum(greatest, others.to(tl.int32))
    return state_of_union(least, greatest)


@triton.jit
def _states(
    attn: AttentionParams, mask_states: BroadcastTensor, bias_states: BroadcastTensor, lowest_max: tl.tensor,
    seq: SeqlenInfo, head: tl.tensor, n_merged: tl.tensor, query: tl.tensor, key: tl.tensor, ALONG: tl.constexpr,
) -> tl.tensor:
    """Of a column of blocks."""
    band, block = key_band(attn, seq, query, BLOCK, BLOCK), key // BLOCK
    full = (block >= band.full_start) & (block < band.full_end)
    if ALONG == QUERIES:
        full = full & (query + BLOCK <= seq.n_queries)  # the dK/dV pass loads a FULL tile's queries unchecked
    states = tl.where(full, FULL, tl.where((block >= band.start) & (block < band.end), PARTIAL, HIDDEN))

    key = tl.minimum(tl.maximum(key, 0), seq.n_slots - 1)  # diagonals run off both sides
    if mask_states is not None:
        states = tl.maximum(states, _states_over_heads(mask_states, seq, head, n_merged, query, key))
    if attn.key_ids is not None:
        states = tl.maximum(states, _segment_states(attn, seq, query, key))
    if bias_states is not None:
        states = tl.maximum(states, _states_over_heads(bias_states, seq, head, n_merged, query, key))
    if lowest_max is not None:
        needed = needs_soft_masked(attn, tl.load(lowest_max + seq.q_batch * seq.n_blocks + query // BLOCK))
        states = tl.where(states == SOFT_MASKED, tl.where(needed, PARTIAL, HIDDEN), states)
    return states


@entry_point
@triton.jit(do_not_specialize=[*SIZES, "n_heads", "n_planes", "n_lines", "n_steps"])
def attention_block_lists(
    lists: tl.tensor, line_stride: tl.tensor, mask_states: BroadcastTensor, bias_states: BroadcastTensor,
    lowest_max: tl.tensor, attn: AttentionParams, sequences: Sequences, n_sequences: tl.tensor, n_heads: tl.tensor,
    n_queries: tl.tensor, n_slots: tl.tensor, n_planes: tl.tensor, n_lines: tl.tensor, n_steps: tl.tensor,
    ALONG: tl.constexpr,
) -> None:
    sequence, plane, line = unravel(tl.program_id(0), n_planes, n_lines)
    heads_per_list = n_heads // n_planes
    counts = lists + tl.program_id(0).to(tl.int64) * line_stride
    column = tl.zeros([1, 1], tl.int32)
    N_STATES: tl.constexpr = 3 if bias_states is not None and lowest_max is None else 2

    n_listed = 0
    for state in range(N_STATES):
        before = n_listed
        for first in range(0, n_steps, STEPS_AT_ONCE):
            steps = first + tl.arange(0, STEPS_AT_ONCE)[:, None]
            step = tl.minimum(steps, n_steps - 1)
            if ALONG == HEADS:
                batch, head, n_merged = sequence + step // heads_per_list, plane + step % heads_per_list, 1
            else:
                batch, head, n_merged = sequence, plane * heads_per_list, heads_per_list
            seq = seqlen_info(sequences, batch, n_sequences, n_heads, n_queries, n_slots)
            query, key = locate(attn, seq, line, step, ALONG)
            states = _states(
                attn, mask_states, bias_states, lowest_max, seq, head, n_merged, query + column, key + column, ALONG
            )
            chosen = (states == state) & (steps < n_steps)
            places = n_listed + tl.cumsum(chosen.to(tl.int32), 0) - 1
            tl.store(counts + N_COUNTS + places, steps.to(lists.dtype.element_ty), chosen)
            n_listed += tl.sum(chosen.to(tl.int32))
        tl.store(counts + state, tl.cast(n_listed - before, lists.dtype.element_ty))


def list_blocks(
    lists: torch.Tensor, call: AttentionCall, states: BlockMask, shape: ListShape, along: tl.constexpr,
    lowest_max: torch.Tensor | None = None,
) -> torch.Tensor:
    """`lowest_max` is the least row maximum of each block of queries, [B, blocks], which the forward pass has found.

    With it, a SOFT_MASKED block is listed as PARTIAL if it carried any weight, and otherwise not at all.
    """
    every = params_of(call)
    attn = AttentionParams(  # what it reads, so that the other options need no kernels of their own
        every.scale, left=every.left, right=every.right, soft_mask_level=every.soft_mask_level,
        relative_bias=every.relative_bias if along is DIAGONAL else OFF, query_ids=every.query_ids,
        key_ids=every.key_ids,
    )
    key_blocks = count_blocks(call.n_slots)
    attention_block_lists[(shape.n_batch * shape.n_heads * shape.n_lines,)](
        lists, lists.stride(2), broadcast_tensor(states.mask_states, key_blocks),
        broadcast_tensor(states.bias_states, key_blocks), lowest_max, attn, *sequence_arguments(call), shape.n_heads,
        shape.n_lines, shape.n_steps, along.value, **options(warps=8),
    )
    return lists

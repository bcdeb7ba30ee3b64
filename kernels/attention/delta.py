"""The first backward pass. It leaves what the others need of each query: its softmax statistics, and delta, dO·O.

`row_stats` is float32 [B, H, 3, L], with each sequence padded to whole blocks. The padding reads as rows that see
nothing, so the loops that fetch these at every step do it with wide loads and no mask.
"""

import torch
import triton
import triton.language as tl

from ..configs import entry_point, next_power_of_2, options
from ..tiles import INF, wide
from .call import AttentionCall
from .params import AttentionParams, row_params
from .scores import exponent, sink_level
from .seqlen import (
    BLOCK,
    SIZES,
    Heads,
    SeqlenInfo,
    Sequences,
    count_work_tiles,
    load_queries,
    seqlen_info,
    sequence_arguments,
    work_tile,
)
from .softmax import load_stats, row_index

ELEMENTS_AT_ONCE = 8192


@triton.jit
def row_stats_index(seq: SeqlenInfo, head: tl.tensor, queries: tl.tensor) -> tl.tuple:
    """Of the maximum, the inverse sum and delta."""
    length = seq.n_blocks * BLOCK
    first = (wide(seq.q_batch) * seq.n_heads + head) * 3 * length + seq.first_block * BLOCK + queries
    return first, first + length, first + 2 * length


@triton.jit
def dq_acc_index(seq: SeqlenInfo, head: tl.tensor, query: tl.tensor, COLS: tl.constexpr) -> tl.tensor:
    """Into the one-pass backward's sums, float32 [B, H, L, COLS], which are padded alike."""
    return (((wide(seq.q_batch) * seq.n_heads + head) * seq.n_blocks + seq.first_block) * BLOCK + query) * COLS


@triton.jit
def load_row_stats(row_stats: tl.tensor, seq: SeqlenInfo, head: tl.tensor, queries: tl.tensor) -> tl.tuple:
    index = row_stats_index(seq, head, queries)
    return tl.load(row_stats + index[0]), tl.load(row_stats + index[1])


@triton.jit
def load_delta(row_stats: tl.tensor, seq: SeqlenInfo, head: tl.tensor, queries: tl.tensor) -> tl.tensor:
    return tl.load(row_stats + row_stats_index(seq, head, queries)[2])


@entry_point
@triton.jit(do_not_specialize=[*SIZES, "n_heads"])
def attention_delta(
    row_stats: tl.tensor, d_sinks: tl.tensor, dq_acc: tl.tensor, d_lse: tl.tensor, stats: tl.tensor, out: tl.tensor,
    out_strides: tl.tuple, d_out: tl.tensor, d_out_strides: tl.tuple, attn: AttentionParams, sequences: Sequences,
    n_sequences: tl.tensor, n_heads: tl.tensor, n_queries: tl.tensor, n_slots: tl.tensor,
    ROWS: tl.constexpr, DQ_COLS: tl.constexpr, V_DIM: tl.constexpr, BLOCK_V: tl.constexpr,
) -> None:
    sequence, head, first = work_tile(tl.program_id(0), sequences.cu_seqlens_q, n_sequences, n_heads, n_queries, BLOCK)
    seq = seqlen_info(sequences, sequence, n_sequences, n_heads, n_queries, n_slots)
    query = first + tl.program_id(1) * ROWS
    queries = query + tl.arange(0, ROWS)
    rows = load_queries(Heads(out, out_strides, sequences, V_DIM), seq, head, query, ROWS, BLOCK_V)
    d_rows = load_queries(Heads(d_out, d_out_strides, sequences, V_DIM), seq, head, query, ROWS, BLOCK_V)
    row_max, inverse_sum = load_stats(stats, seq, head, queries)
    delta = tl.sum(rows.to(tl.float32) * d_rows.to(tl.float32), 1)
    if d_lse is not None:
        # The log-sum-exp's slope is the weights. At −inf its incoming gradient may well be NaN.
        delta -= tl.load(d_lse + row_index(seq, head, queries), row_max < INF, other=0.0)
    if d_sinks is not None:
        weight = tl.exp2(exponent(attn, sink_level(attn, head), row_max)) * inverse_sum
        tl.store(d_sinks + row_index(seq, head, queries), -weight * delta, queries < seq.n_queries)

    index = row_stats_index(seq, head, queries)
    tl.store(row_stats + index[0], row_max)
    tl.store(row_stats + index[1], inverse_sum)
    tl.store(row_stats + index[2], delta)
    if dq_acc is not None:
        places = tl.arange(0, ROWS * BLOCK_V)
        tl.store(dq_acc + dq_acc_index(seq, head, query, DQ_COLS) + places, 0.0, places < ROWS * DQ_COLS)


def compute_delta(
    call: AttentionCall, attn: AttentionParams, out: torch.Tensor, stats: torch.Tensor, d_out: torch.Tensor,
    d_lse: torch.Tensor | None, dq_cols: int,
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """The row stats; each query's part of any sinks' gradient, [B, H, L]; and zeroed sums for `dq_cols` of dQ."""
    n_batch, n_heads, n_queries, v_size = out.shape
    n_blocks = count_work_tiles(call.cu_seqlens_q, 1, n_queries, BLOCK.value)
    row_stats = stats.new_empty((n_batch, n_heads, 3, n_blocks * BLOCK.value))
    d_sinks = None if call.sinks is None else stats.new_empty((n_batch, n_heads, n_queries))
    dq_acc = stats.new_empty((n_batch, n_heads, n_blocks * BLOCK.value, dq_cols)) if dq_cols else None
    block_v = next_power_of_2(v_size)
    rows = min(ELEMENTS_AT_ONCE // block_v, BLOCK.value)
    attention_delta[(n_batch * n_heads * n_blocks, BLOCK.value // rows)](
        row_stats, d_sinks, dq_acc, None if d_lse is None else d_lse.contiguous(), stats, out, out.stride(), d_out,
        d_out.stride(), row_params(attn), *sequence_arguments(call), rows, dq_cols, v_size, block_v, **options(),
    )
    return row_stats, d_sinks, dq_acc


def lowest_maxima(row_stats: torch.Tensor) -> torch.Tensor:
    """Of each block of queries, over all heads: [B, blocks]."""
    return row_stats[:, :, 0].unflatten(2, (-1, BLOCK.value)).amin((1, 3))

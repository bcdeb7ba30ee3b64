"""Attention forward for a few queries, where reading the keys is all the work.

The query heads of a group share one tile, so each K and V is read once. The keys are split among enough
programs to fill the GPU, and a second kernel merges their softmaxes.
"""

import torch
import triton
import triton.language as tl

from .. import configs
from ..tiles import INF, narrow
from . import selection
from .block_iterator import BlockIterator, BlockLists
from .block_mask import MAX_DECODE_QUERIES
from .call import AttentionCall
from .key_loop import attend
from .masking import key_band
from .params import AttentionParams, row_params
from .scores import exponent
from .seqlen import (
    BLOCK,
    SIZES,
    Heads,
    SeqlenInfo,
    Sequences,
    query_addresses,
    seqlen_info,
    sequence_arguments,
    unravel,
)
from .softmax import Softmax, finish_softmax, finite_max, row_index

MAX_QUERIES, MAX_SPLITS = tl.constexpr(MAX_DECODE_QUERIES), tl.constexpr(selection.MAX_SPLITS)


@triton.jit
def _write_rows(
    out: Heads, stats: tl.tensor, lse: tl.tensor, attn: AttentionParams, seq: SeqlenInfo, softmax: Softmax,
    acc: tl.tensor, heads: tl.tensor, queries: tl.tensor,
) -> None:
    rows = acc * finish_softmax(attn, seq, softmax, heads, queries, stats, lse)[:, None]
    pointers, inside = query_addresses(out, seq, heads[:, None], queries[:, None], tl.arange(0, rows.shape[1])[None, :])
    tl.store(pointers, narrow(rows, out.source.dtype.element_ty), inside)


@triton.jit
def _partial_of(
    partials: tl.tensor, row: tl.tensor, split: tl.tensor, n_splits: tl.tensor, BLOCK_V: tl.constexpr
) -> tl.tensor:
    """float32 [B·H·L, split, BLOCK_V + 4]: the accumulator, the maximum, the sum, and padding to 16 bytes."""
    return partials + (row * n_splits + split) * (BLOCK_V + 4)


@configs.entry_point
@triton.jit(do_not_specialize=[*SIZES, "n_tiles"])
def attention_decode(
    out: tl.tensor, out_strides: tl.tuple, stats: tl.tensor, lse: tl.tensor, partials: tl.tensor,
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    attn: AttentionParams, lists: BlockLists, sequences: Sequences, n_sequences: tl.tensor, n_heads: tl.tensor,
    n_queries: tl.tensor, n_slots: tl.tensor, group: tl.tensor, n_tiles: tl.tensor,
    SHORT_ONLY: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr, PRECISION: tl.constexpr,
) -> None:
    sequence, kv_head, tile = unravel(tl.program_id(0), n_heads // group, n_tiles)
    split, n_splits = tl.program_id(1), tl.num_programs(1)
    if sequences.cu_seqlens_q is not None:
        sequence -= 1  # the tokens before the first sequence
    seq = seqlen_info(sequences, sequence, n_sequences, n_heads, n_queries, n_slots)
    n_turns = 1
    if sequences.cu_seqlens_q is not None:  # whose sequences may have more tiles than programs, or fewer
        n_turns = tl.cdiv(tl.cdiv(seq.n_queries * group, ROWS) - tile, n_tiles)
    if SHORT_ONLY:
        n_turns = tl.where(seq.n_queries <= MAX_QUERIES, n_turns, 0)

    for turn in range(n_turns):
        row = (tile + turn * n_tiles) * ROWS
        rows = row + tl.arange(0, ROWS)
        heads, queries = kv_head * group + rows % group, rows // group
        pointers, inside = query_addresses(
            Heads(q, q_strides, sequences, DIM), seq, heads[:, None], queries[:, None], tl.arange(0, BLOCK_D)[None, :]
        )
        band = key_band(attn, seq, row // group, (row + ROWS - 1) // group - row // group + 1, BLOCK_K)
        softmax, acc = attend(
            tl.load(pointers, inside, other=0.0), Heads(k, k_strides, sequences, DIM),
            Heads(v, v_strides, sequences, V_DIM), attn, seq,
            BlockIterator(lists, sequence, kv_head * group, 0, BLOCK // BLOCK_K, band), heads[:, None], kv_head, None,
            queries, split, n_splits, BLOCK_K, BLOCK_V, PRECISION,
        )
        if partials is None:
            _write_rows(Heads(out, out_strides, sequences, V_DIM), stats, lse, attn, seq, softmax, acc, heads, queries)
        else:
            partial = _partial_of(partials, row_index(seq, heads, queries), split, n_splits, BLOCK_V)
            exists = queries < seq.n_queries
            tl.store(partial[:, None] + tl.arange(0, BLOCK_V)[None, :], acc, exists[:, None])
            tl.store(partial + BLOCK_V, softmax.row_max, exists)
            tl.store(partial + BLOCK_V + 1, softmax.row_sum, exists)


@configs.entry_point
@triton.jit(do_not_specialize=["n_queries", "n_splits"])
def attention_merge(
    out: tl.tensor, out_strides: tl.tuple, stats: tl.tensor, lse: tl.tensor, partials: tl.tensor,
    attn: AttentionParams, sequences: Sequences, n_heads: tl.tensor, n_queries: tl.tensor, n_splits: tl.tensor,
    V_DIM: tl.constexpr, BLOCK_V: tl.constexpr,
) -> None:
    batch, head, query = unravel(tl.program_id(0), n_heads, n_queries)
    splits = tl.arange(0, MAX_SPLITS)
    inside = splits < n_splits
    partial = _partial_of(partials, tl.program_id(0).to(tl.int64), splits, n_splits, BLOCK_V)
    accs = tl.load(partial[:, None] + tl.arange(0, BLOCK_V)[None, :], inside[:, None], other=0.0)
    maxima = tl.load(partial + BLOCK_V, inside, other=-INF)
    sums = tl.load(partial + BLOCK_V + 1, inside, other=0.0)

    row_max = tl.max(maxima, 0, keep_dims=True)
    decay = tl.exp2(exponent(attn, maxima, finite_max(row_max)))
    softmax = Softmax(row_max, tl.sum(sums * decay, 0, keep_dims=True))
    acc = tl.sum(accs * decay[:, None], 0, keep_dims=True)
    seq, one_row = seqlen_info(sequences, batch, None, n_heads, n_queries, 0), tl.zeros([1], tl.int32)
    _write_rows(
        Heads(out, out_strides, sequences, V_DIM), stats, lse, attn, seq, softmax, acc, head + one_row, query + one_row
    )


def decode(
    out: torch.Tensor, stats: torch.Tensor | None, lse: torch.Tensor | None, call: AttentionCall,
    attn: AttentionParams, lists: BlockLists | None, takes_all: bool,
) -> None:
    q, k, v = call.q, call.k, call.v
    n_batch, n_heads, n_queries, _ = q.shape
    config = selection.config_for("attention_decode", call)
    rows, n_tiles, n_splits = selection.decode_grid(call, config, takes_all)
    partials = None
    if n_splits > 1:
        partials = q.new_empty((n_batch * n_heads * n_queries, n_splits, config.block_v + 4), dtype=torch.float32)

    results = (out, out.stride(), stats, lse, partials)
    n_sequences = n_batch if call.cu_seqlens_q is None else call.n_sequences + 2
    attention_decode[(n_sequences * k.shape[1] * n_tiles, n_splits)](
        *results, q, q.stride(), k, k.stride(), v, v.stride(), attn, lists, *sequence_arguments(call),
        n_heads // k.shape[1], n_tiles, not takes_all, rows, **config.constants,
    )
    if partials is not None:  # which works token by token, whatever the sequences
        attention_merge[(len(partials),)](
            *results, row_params(attn), Sequences(), n_heads, n_queries, n_splits, v.shape[3], config.block_v,
            **configs.options(warps=max(4, config.block_v // 32)),
        )

"""Where a sequence's rows lie: in a row of a batch or of a cache, between two offsets of a ragged batch, or in pages.

Every offset, length, row and page number that comes from the device is bounded here, so that a bad one cannot reach
outside the tensors. Kernels count a sequence's queries and keys from 0.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..tiles import FLAGS, Matrix, addresses, load_ragged_tile, load_tile, store_tile, wide
from . import block_mask
from .call import AttentionCall

BLOCK = tl.constexpr(block_mask.BLOCK)
SIZES = ["n_sequences", "n_queries", "n_slots"]  # for do_not_specialize, which does not reach into a tuple


class Sequences(NamedTuple):
    """What a call says of its sequences. Any field but the last may be None."""

    cu_seqlens_q: tl.tensor = None
    cu_seqlens_k: tl.tensor = None
    cache_lengths: tl.tensor = None
    cache_starts: tl.tensor = None
    cache_rows: tl.tensor = None
    block_table: tl.tensor = None
    table_stride: tl.tensor = None
    cache_size: tl.tensor = None  # in rows or pages
    page_size: tl.constexpr = None
    top_left: tl.constexpr = FLAGS[False]


class SeqlenInfo(NamedTuple):
    """One sequence. A Triton 3.6 function cannot return a None or a constant, so it holds neither."""

    sequence: tl.tensor
    n_heads: tl.tensor
    q_batch: tl.tensor
    q_start: tl.tensor
    n_queries: tl.tensor
    q_total: tl.tensor  # the length of q's row, which a ragged batch shares
    first_block: tl.tensor  # its place in that row, were each sequence padded to whole blocks
    n_blocks: tl.tensor  # the row's length, so padded
    kv_batch: tl.tensor
    k_start: tl.tensor
    n_keys: tl.tensor
    n_slots: tl.tensor  # the keys, and any unused slots after them
    shift: tl.tensor  # the position of the first query


class Heads(NamedTuple):
    """A tensor [batch, head, token, n_cols], as `tile_source` gives it."""

    source: tl.tensor
    strides: tl.tuple
    sequences: Sequences
    n_cols: tl.constexpr  # last, or Triton 3.6 loses the constants in the nested tuples


_RECTANGULAR = (Sequences(), Sequences(top_left=FLAGS[True]))


def sequences_of(cache: torch.Tensor, top_left: bool = False, **indices: torch.Tensor | None) -> Sequences:
    given: dict[str, Any] = {name: tensor.contiguous() for name, tensor in indices.items() if tensor is not None}
    if "block_table" in given:
        given |= {"table_stride": given["block_table"].shape[1], "page_size": tl.constexpr(cache.shape[2])}
    if "block_table" in given or "cache_rows" in given:
        given["cache_size"] = cache.shape[0]
    return Sequences(**given, top_left=FLAGS[top_left])


def sequence_arguments(call: AttentionCall) -> tuple[Sequences, int, int, int, int]:
    """The kernels' sequences, n_sequences, n_heads, n_queries and n_slots."""
    n_batch, n_heads, n_queries, _ = call.q.shape
    if call.cu_seqlens_q is call.cache_lengths is call.cache_starts is call.cache_rows is call.block_table is None:
        n_slots = call.k.shape[2]
        return _RECTANGULAR[call.top_left and n_queries != n_slots], n_batch, n_heads, n_queries, n_slots
    sequences = sequences_of(call.k, call.top_left, **{name: getattr(call, name) for name in Sequences._fields[:6]})
    return sequences, call.n_sequences, n_heads, n_queries, call.n_slots


def count_work_tiles(cu_seqlens: torch.Tensor | None, n_batch: int, length: int, size: int) -> int:
    """The programs that one head needs, at `size` rows each. `work_tile` tells each its place."""
    return n_batch * -(-length // size) if cu_seqlens is None else length // size + cu_seqlens.shape[0] + 1


@triton.jit
def _load_within(pointer: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(pointer).to(tl.int64), 0), limit).to(tl.int32)


@triton.jit
def _offset(cu_seqlens: tl.tensor, sequence: tl.tensor, n_sequences: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Tokens before the first offset count as sequence −1, and those after the last as number `n_sequences`."""
    offset = _load_within(cu_seqlens + tl.minimum(tl.maximum(sequence, 0), n_sequences), total)
    return tl.where(sequence < 0, 0, tl.where(sequence > n_sequences, total, offset))


@triton.jit
def _span(cu_seqlens: tl.tensor, sequence: tl.tensor, n_sequences: tl.tensor, total: tl.tensor) -> tl.tuple:
    start = _offset(cu_seqlens, sequence, n_sequences, total)
    return start, tl.maximum(_offset(cu_seqlens, sequence + 1, n_sequences, total) - start, 0)


@triton.jit
def _first_tile(start: tl.tensor, sequence: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Numbers the tiles of a ragged batch with no prefix sum, by leaving at most one idle after each sequence."""
    return start // SIZE + sequence + 1


@triton.jit
def seqlen_info(
    sequences: Sequences, sequence: tl.tensor, n_sequences: tl.tensor, n_heads: tl.tensor, q_total: tl.tensor,
    n_slots: tl.tensor,
) -> SeqlenInfo:
    index, q_batch, q_start, n_queries = sequence, sequence, 0, q_total
    first_block, n_blocks = 0, (q_total + BLOCK - 1) // BLOCK
    if sequences.cu_seqlens_q is not None:
        index, q_batch = tl.minimum(tl.maximum(sequence, 0), n_sequences - 1), 0
        q_start, n_queries = _span(sequences.cu_seqlens_q, sequence, n_sequences, q_total)
        first_block, n_blocks = _first_tile(q_start, sequence, BLOCK), _first_tile(q_total, n_sequences + 1, BLOCK)

    kv_batch, k_start = index, 0
    if sequences.cu_seqlens_k is not None:
        kv_batch = 0
        k_start, n_slots = _span(sequences.cu_seqlens_k, sequence, n_sequences, n_slots)
    if sequences.cu_seqlens_q is not None and sequences.cu_seqlens_k is None:
        n_slots = tl.where(index == sequence, n_slots, 0)
    if sequences.cache_rows is not None:
        row = tl.load(sequences.cache_rows + index).to(tl.int64)
        exists = (row >= 0) & (row < sequences.cache_size)
        kv_batch, n_slots = tl.where(exists, row, 0).to(tl.int32), tl.where(exists, n_slots, 0)

    n_keys = n_slots
    if sequences.cache_lengths is not None:
        n_keys = _load_within(sequences.cache_lengths + index, n_slots)
    if sequences.cu_seqlens_k is not None:
        n_keys = tl.where(index == sequence, n_keys, 0)  # tokens in no sequence see nothing
    if sequences.cache_starts is not None:
        k_start = _load_within(sequences.cache_starts + index, n_keys)
        n_keys, n_slots = n_keys - k_start, n_slots - k_start
    shift = 0 if sequences.top_left else n_keys - n_queries
    return SeqlenInfo(
        index, n_heads, q_batch, q_start, n_queries, q_total, first_block, n_blocks, kv_batch, k_start, n_keys, n_slots,
        shift,
    )


@triton.jit
def unravel(program: tl.tensor, n_heads: tl.tensor, n_tiles: tl.tensor) -> tl.tuple:
    """A program's batch row, head and tile. They share axis 0 of the grid, the only one that may pass 65,535."""
    plane = program // n_tiles
    return plane // n_heads, plane % n_heads, program % n_tiles


@triton.jit
def work_tile(
    program: tl.tensor, cu_seqlens: tl.tensor, n_sequences: tl.tensor, n_heads: tl.tensor, length: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tuple:
    """A program's sequence, head and first row. In a ragged batch that row may lie past the sequence's end."""
    if cu_seqlens is None:
        sequence, head, tile = unravel(program, n_heads, tl.cdiv(length, SIZE))
    else:
        _, head, tile = unravel(program, n_heads, _first_tile(length, n_sequences + 1, SIZE))
        sequence, first, after = n_sequences * 0 - 1, n_sequences * 0, n_sequences + 1
        while after - sequence > 1:
            middle = (sequence + after) >> 1
            candidate = _first_tile(_offset(cu_seqlens, middle, n_sequences, length), middle, SIZE)
            reached = candidate <= tile
            sequence, first = tl.where(reached, middle, sequence), tl.where(reached, candidate, first)
            after = tl.where(reached, after, middle)
        tile -= first
    return sequence, head, tile * SIZE


@triton.jit
def from_the_end(seq: SeqlenInfo, query: tl.tensor, BLOCK_Q: tl.constexpr) -> tl.tensor:
    """The last causal rows are the longest, so they start first."""
    return (seq.n_queries - 1) // BLOCK_Q * BLOCK_Q - query


@triton.jit
def query_addresses(tensor: Heads, seq: SeqlenInfo, heads: tl.tensor, queries: tl.tensor, cols: tl.tensor) -> tl.tuple:
    """Pointers to rows of any heads, and which of them exist."""
    matrix = Matrix(tensor.source, tensor.strides, seq.q_batch, heads, None, None)
    return addresses(matrix, seq.q_start + queries, cols), (queries < seq.n_queries) & (cols < tensor.n_cols)


@triton.jit
def key_addresses(
    tensor: Heads, seq: SeqlenInfo, heads: tl.tensor, keys: tl.tensor, cols: tl.tensor, inside: tl.tensor
) -> tl.tuple:
    """Pointers to the slots `keys`, and which of those that are `inside` exist."""
    sequences, batch, slots = tensor.sequences, seq.kv_batch, seq.k_start + keys
    if sequences.block_table is not None:
        entries = sequences.block_table + wide(batch) * sequences.table_stride + slots // sequences.page_size
        batch, slots = wide(tl.load(entries, inside, other=-1)), slots % sequences.page_size
        inside = (batch >= 0) & (batch < sequences.cache_size)
    matrix = Matrix(tensor.source, tensor.strides, batch, heads, None, None)
    return addresses(matrix, slots, cols), inside & (cols < tensor.n_cols)


@triton.jit
def _load_rows(
    tensor: Heads, batch: tl.tensor, head: tl.tensor, start: tl.tensor, n_rows: tl.tensor, row: tl.tensor,
    ROWS: tl.constexpr, COLS: tl.constexpr, MAY_OVERHANG: tl.constexpr, RAGGED: tl.constexpr,
) -> tl.tensor:
    if RAGGED and tensor.strides is None:
        return load_ragged_tile(tensor.source, head, start, n_rows, row, ROWS, COLS)
    else:
        matrix = Matrix(tensor.source, tensor.strides, batch, head, start + n_rows, tensor.n_cols)
        return load_tile(matrix, start + row, 0, ROWS, COLS, MAY_OVERHANG)


@triton.jit
def load_queries(
    tensor: Heads, seq: SeqlenInfo, head: tl.tensor, query: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr,
    MAY_OVERHANG: tl.constexpr = True,
) -> tl.tensor:
    """A tile of Q, O or dO, zero past the sequence's end."""
    RAGGED: tl.constexpr = tensor.sequences.cu_seqlens_q is not None
    return _load_rows(tensor, seq.q_batch, head, seq.q_start, seq.n_queries, query, ROWS, COLS, MAY_OVERHANG, RAGGED)


@triton.jit
def load_keys(
    tensor: Heads, seq: SeqlenInfo, head: tl.tensor, key: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr,
    MAY_OVERHANG: tl.constexpr = True,
) -> tl.tensor:
    """A tile of K or V, zero past the sequence's end."""
    if tensor.sequences.block_table is not None:
        keys = key + tl.arange(0, ROWS)[:, None]
        pointers, inside = key_addresses(tensor, seq, head, keys, tl.arange(0, COLS)[None, :], keys < seq.n_keys)
        return tl.load(pointers, inside, other=0.0)
    else:
        RAGGED: tl.constexpr = tensor.sequences.cu_seqlens_k is not None
        return _load_rows(tensor, seq.kv_batch, head, seq.k_start, seq.n_keys, key, ROWS, COLS, MAY_OVERHANG, RAGGED)


@triton.jit
def store_queries(tensor: Heads, seq: SeqlenInfo, head: tl.tensor, query: tl.tensor, values: tl.tensor) -> None:
    matrix = Matrix(tensor.source, tensor.strides, seq.q_batch, head, seq.q_start + seq.n_queries, tensor.n_cols)
    store_tile(matrix, seq.q_start + query, 0, values)


@triton.jit
def store_keys(tensor: Heads, seq: SeqlenInfo, head: tl.tensor, key: tl.tensor, values: tl.tensor) -> None:
    matrix = Matrix(tensor.source, tensor.strides, seq.kv_batch, head, seq.k_start + seq.n_slots, tensor.n_cols)
    store_tile(matrix, seq.k_start + key, 0, values)

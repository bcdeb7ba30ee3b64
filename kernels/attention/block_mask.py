"""The block mask, which says which blocks of scores to visit, and its shapes. This module does not import Triton.

It is made in two steps. A mask or bias is sorted into the states of its blocks (block_states.py). Those, with the
band and the segment ids, give lists of blocks (block_lists.py). Neither depends on a kernel's tiles.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .call import AttentionCall

BLOCK = 128  # every attention tile lies within one block
N_COUNTS = 3  # a list starts with its number of FULL, PARTIAL and SOFT_MASKED blocks, which follow in that order

# Up to this many scores a head, listing blocks and encoding TMA descriptors take longer than they save.
SHORT_CALL = 256 * 256
# With a few queries, reading the keys is all the work, and skipping pays from this many.
MAX_DECODE_QUERIES, MIN_KEYS_TO_SKIP = 16, 2048


class BlockMask(NamedTuple):
    """States are int8 [batch, head, query block, key block], and lists [batch, head, line, entry]. Both broadcast."""

    mask_states: Tensor | None = None
    bias_states: Tensor | None = None
    by_query: Tensor | None = None  # the key blocks of each block of queries; without it, kernels follow the band
    by_key: Tensor | None = None

    def for_launch(self, call: AttentionCall) -> "BlockMask":
        return self if self.by_query is None or needs_block_mask(call) else BlockMask()


class ListShape(NamedTuple):
    """Each of n_batch × n_heads planes has `n_lines` lists, of at most `n_steps` blocks."""

    n_batch: int
    n_heads: int
    n_lines: int
    n_steps: int
    dtype: torch.dtype


def _surely(condition: bool) -> bool:
    """False for a symbolic size, so that a traced program serves every length."""
    return condition is True


def count_blocks(length: int) -> int:
    return (length + BLOCK - 1) // BLOCK


def repays_block_mask(n_queries: int, n_slots: int) -> bool:
    """A trace of symbolic lengths always has a block mask, which the launchers neither fill nor read if it does not."""
    is_step = _surely(n_queries > 0) and _surely(n_queries <= MAX_DECODE_QUERIES)
    return (is_step and _surely(n_slots >= MIN_KEYS_TO_SKIP)) or not _surely(n_queries * n_slots <= SHORT_CALL)


def needs_block_mask(call: AttentionCall) -> bool:
    is_ragged_or_empty = call.cu_seqlens_q is not None or _surely(call.q.shape[0] * call.q.shape[1] == 0)
    return call.is_masked and not is_ragged_or_empty and repays_block_mask(call.q.shape[2], call.n_slots)


def entry_dtype(n_steps: int) -> torch.dtype:
    return torch.int16 if _surely(n_steps < 2**15) else torch.int32


def list_shape(call: AttentionCall, states: BlockMask, by_key: bool, n_lines: int | None = None) -> ListShape:
    """One plane for all the batch rows, or heads, that would get the same lists.

    Heads that differ also share theirs, and visit the union of their blocks, if one program serves a whole group, or
    if their own would not be small beside q.
    """
    query_blocks, key_blocks = count_blocks(call.q.shape[2]), count_blocks(call.n_slots)
    n_blocks, n_steps = (key_blocks, query_blocks) if by_key else (query_blocks, key_blocks)
    n_lines = n_blocks if n_lines is None else n_lines
    by_kv_head = by_key or not _surely(call.q.shape[2] > MAX_DECODE_QUERIES)
    given = [tensor for tensor in (states.mask_states, states.bias_states) if tensor is not None]
    by_row = call.cache_lengths is not None or call.key_ids is not None or any(each.shape[0] != 1 for each in given)
    n_batch, n_heads, dtype = call.q.shape[0] if by_row else 1, 1, entry_dtype(n_steps)
    if any(each.shape[1] != 1 for each in given):
        n_heads = (call.k if by_kv_head else call.q).shape[1]
        if _surely(n_batch * n_heads * n_lines * n_steps * dtype.itemsize > call.q.numel() // 16 + 2**20):
            n_heads = 1
    return ListShape(n_batch, n_heads, n_lines, n_steps, dtype)


def empty_states(mask: Tensor) -> Tensor:
    """Rounded up, so that all lengths share one kernel, and one trace: torch 2.11 guards on an axis that may be 1."""
    blocks = [1 if length == 1 else (count_blocks(length) + 15) // 16 * 16 for length in mask.shape[2:]]
    return mask.new_empty((*mask.shape[:2], *blocks), dtype=torch.int8)


def empty_lists(like: Tensor, shape: ListShape) -> Tensor:
    # Room for a peek past the last entry, rounded up so that all lengths share one kernel.
    room = (N_COUNTS + shape.n_steps + 16) // 16 * 16
    return like.new_empty((shape.n_batch, shape.n_heads, shape.n_lines, room), dtype=shape.dtype)

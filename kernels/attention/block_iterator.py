"""The order in which a program visits tiles: one loop for the FULL ones, and one for the PARTIAL.

Under causality, a window and lengths alone, the tiles of each loop follow from the band. Masks, biases and segments
have lists of blocks. Where they have none, every tile of the band is PARTIAL.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..tiles import wide
from . import block_mask
from .block_states import FULL, PARTIAL
from .masking import Band
from .params import AttentionParams

N_COUNTS = tl.constexpr(block_mask.N_COUNTS)


class BlockLists(NamedTuple):
    pointer: tl.tensor
    batch_stride: tl.tensor
    head_stride: tl.tensor
    line_stride: tl.tensor
    heads_per_list: tl.tensor


class BlockIterator(NamedTuple):
    """One program's list or, without `lists`, its band. A step is a tile, and a listed block takes several."""

    lists: BlockLists
    batch: tl.tensor
    head: tl.tensor
    line: tl.tensor
    steps_per_block: tl.tensor
    band: Band


class Steps(NamedTuple):
    """A program's tiles as one series, the PARTIAL ones first."""

    first_partial: tl.tensor
    n_partial: tl.tensor
    first_full: tl.tensor
    n_tiles: tl.tensor


def block_lists(lists: torch.Tensor | None, n_heads: int) -> BlockLists | None:
    if lists is None:
        return None
    (n_batch, n_planes, _, _), (batch, head, line, _) = lists.shape, lists.stride()
    return BlockLists(lists, batch * (n_batch > 1), head * (n_planes > 1), line, n_heads // n_planes)


@triton.jit
def _entry(blocks: BlockIterator, index: tl.tensor) -> tl.tensor:
    lists = blocks.lists
    plane = wide(blocks.batch) * lists.batch_stride + wide(blocks.head // lists.heads_per_list) * lists.head_stride
    return tl.load(lists.pointer + plane + wide(blocks.line) * lists.line_stride + index).to(tl.int32)


@triton.jit
def _full_in_band(attn: AttentionParams, band: Band) -> tl.tensor:
    if attn.is_masked:
        return 0  # the constant removes the loop
    else:
        return band.full_end - band.full_start


@triton.jit
def steps_of(attn: AttentionParams, blocks: BlockIterator, STATE: tl.constexpr) -> tl.tuple:
    """The first step over the tiles in this state, and their number. Those of SOFT_MASKED follow PARTIAL's."""
    if blocks.lists is not None:
        before = 0
        for EARLIER in tl.static_range(STATE):
            before += _entry(blocks, EARLIER)
        return before * blocks.steps_per_block, _entry(blocks, STATE) * blocks.steps_per_block
    elif STATE == FULL:
        return blocks.band.full_start, _full_in_band(attn, blocks.band)
    else:
        return blocks.band.start, blocks.band.end - blocks.band.start - _full_in_band(attn, blocks.band)


@triton.jit
def peek(blocks: BlockIterator, step: tl.tensor) -> tl.tensor:
    """The list's entry for `step`. Reading it a step early keeps its latency out of the load pipeline."""
    if blocks.lists is None:
        return step
    else:
        return _entry(blocks, step // blocks.steps_per_block + N_COUNTS)


@triton.jit
def advance(
    attn: AttentionParams, blocks: BlockIterator, step: tl.tensor, peeked: tl.tensor, STATE: tl.constexpr
) -> tl.tuple:
    """The tile to visit at `step`, and what to pass as `peeked` at the next."""
    if blocks.lists is not None:
        within = tl.cast(step, tl.int32) % blocks.steps_per_block
        return peeked * blocks.steps_per_block + within, peek(blocks, step + 1)
    elif STATE == PARTIAL:
        return tl.where(step < blocks.band.full_start, step, step + _full_in_band(attn, blocks.band)), peeked
    else:
        return step, peeked


@triton.jit
def ordered_steps(attn: AttentionParams, blocks: BlockIterator) -> Steps:
    first_partial, n_partial = steps_of(attn, blocks, PARTIAL)
    first_full, n_full = steps_of(attn, blocks, FULL)
    return Steps(first_partial, n_partial, first_full, n_partial + n_full)


@triton.jit
def tile_of_step(attn: AttentionParams, blocks: BlockIterator, steps: Steps, step: tl.tensor) -> tl.tensor:
    is_partial = step < steps.n_partial
    place = tl.where(is_partial, steps.first_partial + step, steps.first_full + step - steps.n_partial)
    peeked = peek(blocks, place)
    partial, _ = advance(attn, blocks, place, peeked, PARTIAL)
    full, _ = advance(attn, blocks, place, peeked, FULL)
    return tl.where(is_partial, partial, full)

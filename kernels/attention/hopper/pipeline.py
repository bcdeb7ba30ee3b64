"""Rings of tiles in shared memory, which one warp fills by TMA while two warpgroups compute.

Each side counts the tiles that it has handled. That count gives the stage, and the phase of its barriers.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from triton.tools.ragged_tma import to_ragged_indices

from ...tiles import make_descriptor
from .gluon import TensorDescriptor, gl, jit, mbarrier, tma_load

WARPGROUPS = gl.constexpr(2)


class Ring(NamedTuple):
    tiles: gl.shared_memory_descriptor  # [stage, rows, cols]
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


@cache
def shared_layout(swizzle: int, bits: int, rank: int) -> Any:
    return gl.NVMMASharedLayout(swizzle, bits, rank)


def descriptor(tensor: torch.Tensor, rows: int, cols: int, ragged: bool, narrowest: int) -> Any:
    """`narrowest` is the fewest columns that a product takes of a tile, since no slice may cut through its swizzle."""
    layout = shared_layout(min(2 * narrowest, 128), 16, 5 if ragged else 4)
    return make_descriptor(TensorDescriptor, tensor, (rows, cols), ragged, layout)


@jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@jit
def make_tiles(
    source: gl.tensor, STAGES: gl.constexpr, ROWS: gl.constexpr, COLS: gl.constexpr
) -> gl.shared_memory_descriptor:
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(source.layout.swizzle_byte_width, 16, 2)
    return gl.allocate_shared_memory(source.dtype, [STAGES, ROWS, COLS], LAYOUT)


@jit
def make_ring(source: gl.tensor, STAGES: gl.constexpr, ROWS: gl.constexpr, COLS: gl.constexpr) -> Ring:
    return Ring(make_tiles(source, STAGES, ROWS, COLS), make_barriers(STAGES, 1), make_barriers(STAGES, WARPGROUPS))


@jit
def stage_of(ring: Ring, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) % ring.tiles.shape[0]).to(gl.int32)


@jit
def _phase_of(ring: Ring, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) // ring.tiles.shape[0]).to(gl.int32) & 1


@jit
def claim(ring: Ring, count: gl.tensor, BYTES: gl.constexpr) -> gl.tuple:
    """The loader waits for a stage to be free. Returns its tile, and the barrier that awaits BYTES."""
    stage = stage_of(ring, count)
    mbarrier.wait(ring.free.index(stage), _phase_of(ring, count) ^ 1)
    mbarrier.expect(ring.full.index(stage), BYTES)
    return ring.tiles.index(stage), ring.full.index(stage)


@jit
def receive(ring: Ring, count: gl.tensor) -> gl.shared_memory_descriptor:
    mbarrier.wait(ring.full.index(stage_of(ring, count)), _phase_of(ring, count))
    return ring.tiles.index(stage_of(ring, count))


@jit
def release(ring: Ring, count: gl.tensor) -> None:
    mbarrier.arrive(ring.free.index(stage_of(ring, count)))


@jit
def copy_rows(
    tile: gl.shared_memory_descriptor, barrier: gl.shared_memory_descriptor, source: gl.tensor, batch: gl.tensor,
    head: gl.tensor, start: gl.tensor, n_rows: gl.tensor, row: gl.tensor, RAGGED: gl.constexpr,
) -> None:
    """From `row` of the sequence that has `n_rows` rows from `start`. Past its end, the tile gets zeros."""
    if RAGGED:
        outer, inner, shifted_row = to_ragged_indices(start, n_rows, row)
        tma_load(source, [outer, inner, head, shifted_row, 0], barrier, tile)
    else:
        tma_load(source, [batch, head, row, 0], barrier, tile)

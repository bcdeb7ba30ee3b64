"""Asynchronous copies, by lanes and by TMA. Each spoils its target at once, and lands as late as it may."""

from typing import NamedTuple

import numpy as np

from .barriers import group_step, mbarrier_at, shared_address
from .machine import Fault, Mask, Step, Warp, builds
from .memory import ATOMICS, addresses_of, argument_at, combine
from .program import Address, Instruction
from .registers import size_of
from .spaces import swizzled


class TensorMap(NamedTuple):
    """A TMA descriptor, outermost axis first. Strides count elements, and `swizzle` bytes."""

    pointer: int
    kind: str
    shape: list[int]
    strides: list[int]
    box: list[int]
    swizzle: int


class _Box(NamedTuple):
    kind: str
    in_shared: np.ndarray  # each element's address
    inside: np.ndarray  # which elements the tensor has
    in_global: np.ndarray  # and their addresses


def _box(warp: Warp, mask: Mask, tensor: Address, tile: Address) -> _Box:
    assert tensor.coordinates is not None
    if mask is None or mask.sum() > 1:
        raise NotImplementedError("a TMA copy from several lanes")
    descriptor: TensorMap = argument_at(warp, mask, tensor)
    corner = [warp.scalar(row, mask, "s32") for row in tensor.coordinates[::-1]]
    start, size = shared_address(warp, mask, tile), size_of(descriptor.kind)
    if start % 128 or corner[-1] * size % 16:
        raise Fault("a TMA box must start at 128 bytes in shared memory, and at 16 in the tensor")
    inside, offsets = np.ones((), bool), np.zeros((), np.int64)
    for first, extent, length, stride in zip(corner, descriptor.box, descriptor.shape, descriptor.strides, strict=True):
        indices = first + np.arange(extent)
        inside = inside[..., None] & (indices >= 0) & (indices < length)
        offsets = offsets[..., None] + indices * stride
    in_shared = swizzled(start + size * np.arange(inside.size), descriptor.swizzle)
    return _Box(descriptor.kind, in_shared, inside.ravel(), descriptor.pointer + offsets[inside] * size)


def _load_box(instruction: Instruction) -> Step:
    tile, tensor, barrier_address = instruction.operands[:3]

    def load(warp: Warp, mask: Mask) -> None:
        box, barrier = _box(warp, mask, tensor, tile), mbarrier_at(warp, mask, barrier_address)
        data = np.zeros((len(box.inside), size_of(box.kind)), np.uint8)
        data[box.inside] = warp.block.grid.memory.read(box.in_global, data.shape[1])
        write = warp.block.shared.write_asynchronously(box.in_shared, data)

        def land() -> None:
            write()
            barrier.update(n_bytes=-data.size)

        barrier.copies.append(land)

    return load


def _store_box(instruction: Instruction) -> Step:
    reduction = next((name for name in instruction.modifiers if name in ATOMICS), None)

    def store(warp: Warp, mask: Mask) -> None:
        box, shared, memory = _box(warp, mask, *instruction.operands[:2]), warp.block.shared, warp.block.grid.memory
        warp.groups["bulk"][-1].append(shared.read_asynchronously(np.unique(box.in_shared >> 4)))
        data = shared.read(box.in_shared[box.inside], size_of(box.kind))
        if reduction is not None:
            data = combine(reduction, box.kind, memory.read(box.in_global, data.shape[1]), data)
        memory.write(box.in_global, data)

    return store


def _copy_by_lanes(instruction: Instruction) -> Step:
    target, source, size_row, *wanted = instruction.operands

    def copy(warp: Warp, mask: Mask) -> None:
        targets, sources = addresses_of(warp, target, True), addresses_of(warp, source, False)
        active = np.full(targets.shape, True if mask is None else mask)
        reading = active & (warp.registers["u32"][wanted[0]] > 0) if wanted else active  # the rest write zeros
        for size in np.unique(sizes := warp.registers["u32"][size_row]).tolist():
            chosen = active & (sizes == size)
            data = np.zeros((np.count_nonzero(chosen), size), np.uint8)
            data[reading[chosen]] = warp.block.grid.memory.read(sources[reading & chosen], size)
            warp.groups["copy"][-1].append(warp.block.shared.write_asynchronously(targets[chosen], data))

    return copy


@builds("cp", batched=True)
def _copy(instruction: Instruction) -> Step:
    modifiers = set(instruction.modifiers)
    if step := group_step(instruction, "bulk" if "bulk" in modifiers else "copy"):
        return step
    if modifiers & {"ca", "cg"}:
        return _copy_by_lanes(instruction)
    if "tensor" not in modifiers:
        raise NotImplementedError(instruction.text)
    return (_load_box if instruction.operands[0].coordinates is None else _store_box)(instruction)

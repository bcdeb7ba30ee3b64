"""mma and wgmma, with float32 accumulators. Each warp of a warpgroup computes its own 16 rows."""

import re
from functools import lru_cache

import numpy as np

from .barriers import group_step
from .machine import Mask, Step, Warp, builds
from .memory import vector_rows
from .program import Instruction
from .registers import decode, size_of
from .spaces import swizzled


def _from_registers(warp: Warp, rows: np.ndarray, kind: str, height: int) -> np.ndarray:
    """[instruction, height, k]. A register holds 8 rows of 16 bytes, four lanes to a row; rows' halves alternate."""
    pieces = warp.registers["u32"][rows].reshape(len(rows), -1, height // 8, 8, 4)
    bits = np.ascontiguousarray(pieces.transpose(0, 2, 3, 1, 4)).reshape(len(rows), height, -1)
    return decode(bits.view(f"u{size_of(kind)}"), kind).astype(np.float64)


def _as_fragments(matrices: np.ndarray) -> np.ndarray:
    """[instruction, 16, N] as [instruction, register, lane]."""
    return matrices.reshape(len(matrices), 2, 8, -1, 4, 2).transpose(0, 3, 1, 5, 2, 4).reshape(len(matrices), -1, 32)


@lru_cache(maxsize=4096)
def _layout(descriptor: int, first: int, height: int, size: int, transposed: bool) -> tuple[np.ndarray, np.ndarray]:
    """The elements [row, k] of shared memory that a matrix descriptor describes, and their 16-byte chunks."""
    start, leading, stride = (((descriptor >> shift) & 0x3FFF) << 4 for shift in (0, 16, 32))
    swizzle = (0, 128, 64, 32)[descriptor >> 62]
    span = swizzle or 16
    row, k = first + np.arange(height)[:, None], np.arange(32 // size)
    if transposed:
        along, across = (leading, stride) if swizzle else (stride, leading)
        offsets = row * size % span + row * size // span * along + k % 8 * span + k // 8 * across
    else:
        within = k * size if swizzle else k * size % 16 + k * size // 16 * leading
        offsets = row % 8 * span + row // 8 * stride + within
    addresses = swizzled(start + offsets, swizzle)
    return addresses // size, np.unique(addresses >> 4)


def _from_shared(warp: Warp, row: int, first: int, height: int, kind: str, transposed: bool) -> np.ndarray:
    size, shared = size_of(kind), warp.block.shared
    elements, chunks = _layout(warp.scalar(row, None, "u64"), first, height, size, transposed)
    warp.groups["wgmma"][-1].append(shared.read_asynchronously(chunks))
    return decode(shared.bytes.view(f"u{size}").take(elements), kind).astype(np.float64)


def _operand_kinds(instruction: Instruction) -> list[str]:
    total, *kinds = instruction.modifiers[-3:] if instruction.name == "wgmma" else instruction.modifiers[-4:-1]
    if total != "f32" or not all(kind in ("f16", "bf16", "tf32") for kind in kinds):
        raise NotImplementedError(instruction.text)
    return kinds


@builds("mma", batched=True)
def _mma(instruction: Instruction) -> Step:
    (a_kind, b_kind), (d, a, b, c) = _operand_kinds(instruction), map(vector_rows, instruction.operands)

    def multiply(warp: Warp, mask: Mask) -> None:
        left, right = _from_registers(warp, a, a_kind, 16), _from_registers(warp, b, b_kind, 8)
        warp.block.grid.tensor_flops += 2 * left.size * 8
        warp.registers["f32"][d] = warp.registers["f32"][c] + _as_fragments(left @ right.swapaxes(1, 2))

    return multiply


@builds("wgmma")
def _wgmma(instruction: Instruction) -> Step:
    if instruction.modifiers[0] != "mma_async":
        return group_step(instruction, "wgmma") or (lambda warp, mask: None)
    a_kind, b_kind = _operand_kinds(instruction)
    n_cols = int(re.findall(r"\d+", instruction.modifiers[-4])[1])
    d, a, b, accumulate, a_sign, b_sign, *transposes = instruction.operands
    d, a_rows = vector_rows(d), vector_rows(a)

    def multiply(warp: Warp, mask: Mask) -> None:
        *_, a_transposed, b_transposed = False, False, *(bool(warp.scalar(row)) for row in transposes)
        if isinstance(a, list):
            left = _from_registers(warp, a_rows, a_kind, 16)
        else:
            left = _from_shared(warp, a, warp.index % 4 * 16, 16, a_kind, a_transposed)[None]
        left *= warp.scalar(a_sign, None, "s32") * warp.scalar(b_sign, None, "s32")
        total = _as_fragments(left @ _from_shared(warp, b, 0, n_cols, b_kind, b_transposed).T)
        warp.block.grid.tensor_flops += 2 * left.size * n_cols
        if warp.scalar(accumulate, None, "u8"):
            total += warp.registers["f32"][d]
        warp.registers["f32"][d] = total

    return multiply

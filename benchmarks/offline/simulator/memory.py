"""Loads, stores and atomics."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .machine import LANES, Mask, Step, Warp, builds
from .program import PARAMETER_BASE, Address, Instruction
from .registers import decode, encode, size_of
from .spaces import Space

ATOMICS: dict[str, Callable[..., Any]] = {
    "add": np.add, "min": np.minimum, "max": np.maximum, "and": np.bitwise_and, "or": np.bitwise_or,
    "xor": np.bitwise_xor, "exch": lambda old, new: new, "cas": lambda old, like, new: np.where(old == like, new, old),
}  # fmt: skip


def addresses_of(warp: Warp, address: Address, shared: bool) -> np.ndarray:
    """[instruction, lane]"""
    return (warp.registers["s32" if shared else "s64"][address.base] + address.offset).reshape(-1, 32)


def _accesses(warp: Warp, mask: Mask, address: Address, shared: bool) -> tuple[Space, np.ndarray, Any, Any]:
    """The memory and, for each access that is made: its address, its instruction within the batch, and its lane."""
    addresses = addresses_of(warp, address, shared)
    instructions, lanes = np.full(addresses.shape, True if mask is None else mask).nonzero()
    return warp.block.shared if shared else warp.block.grid.memory, addresses[instructions, lanes], instructions, lanes


def _is_shared(instruction: Instruction) -> bool:
    if not any(space.startswith(("shared", "global")) for space in instruction.modifiers):
        raise NotImplementedError(instruction.text)
    return "global" not in instruction.modifiers


def vector_rows(operand: Any) -> np.ndarray:
    """[instruction, element]"""
    elements = operand if isinstance(operand, list) else [operand]
    return np.array(elements).reshape(len(elements), -1).T


def argument_at(warp: Warp, mask: Mask, address: Address) -> Any:
    return warp.block.grid.arguments[warp.scalar(address.base, mask, "u64") - PARAMETER_BASE]


@builds("ld", batched=True)
def _load(instruction: Instruction) -> Step:
    (targets, address, *_), kind = instruction.operands, instruction.modifiers[-1]
    rows, size = vector_rows(targets), size_of(kind)
    view, code = ("s64", f"i{size}") if kind[0] == "s" else ("u64", f"u{size}")

    def load_parameter(warp: Warp, mask: Mask) -> None:
        warp.registers[view][targets] = np.frombuffer(argument_at(warp, mask, address), code, 1, address.offset)

    if "param" in instruction.modifiers:
        return load_parameter
    shared = _is_shared(instruction)

    def load(warp: Warp, mask: Mask) -> None:
        memory, addresses, instructions, lanes = _accesses(warp, mask, address, shared)
        warp.registers[view][rows[instructions], lanes[:, None]] = memory.read(addresses, size * rows.shape[1]).view(
            code
        )

    return load


@builds("st", batched=True)
def _store(instruction: Instruction) -> Step:
    if "param" in instruction.modifiers:  # the arguments of an assert
        return lambda warp, mask: None
    address, sources, *_ = instruction.operands
    rows, view, shared = vector_rows(sources), f"u{8 * size_of(instruction.modifiers[-1])}", _is_shared(instruction)

    def store(warp: Warp, mask: Mask) -> None:
        memory, addresses, instructions, lanes = _accesses(warp, mask, address, shared)
        memory.write(
            addresses, np.ascontiguousarray(warp.registers[view][rows[instructions], lanes[:, None]]).view("u1")
        )

    return store


def combine(name: str, kind: str, *data: np.ndarray) -> np.ndarray:
    """An atomic's new bytes, from the old ones and its operands'."""
    if kind in ("f16", "bf16"):
        return encode(ATOMICS[name](*(decode(each.view(np.uint16), kind) for each in data)), kind).view(np.uint8)
    code = {"f": "f", "s": "i"}.get(kind[0], "u") + str(size_of(kind))
    return ATOMICS[name](*(each.view(code) for each in data)).view(np.uint8)


@builds("atom", "red")
def _atomic(instruction: Instruction) -> Step:
    name, kind = next(name for name in instruction.modifiers if name in ATOMICS), instruction.modifiers[-1]
    returns = instruction.name == "atom"
    address, *operands = instruction.operands[returns:]
    sources, size, shared = [vector_rows(operand)[0] for operand in operands], size_of(kind), _is_shared(instruction)

    def update(warp: Warp, mask: Mask) -> None:
        memory, addresses, _, lanes = _accesses(warp, mask, address, shared)
        # Lanes that meet at an address take turns.
        for turn in np.split(np.arange(len(lanes)), 1 if len(np.unique(addresses)) == len(lanes) else len(lanes)):
            where, lane = addresses[turn], lanes[turn, None]
            old = memory.read(where, size * len(sources[0]))
            given = (warp.bytes[rows, lane, :size].reshape(old.shape) for rows in sources)
            memory.write(where, combine(name, kind.removesuffix("x2"), old, *given))
            if returns:
                warp.bytes[vector_rows(instruction.operands[0])[0], lane, :size] = old.reshape(len(turn), -1, size)

    return update


@builds("ldmatrix", "stmatrix", batched=True)
def _move_matrices(instruction: Instruction) -> Step:
    """Eight lanes give the rows' addresses of each 8 × 8 matrix, which one register then spreads over the warp."""
    if "m8n8" not in instruction.modifiers:
        raise NotImplementedError(instruction.text)
    loading = instruction.name == "ldmatrix"
    registers, address = instruction.operands if loading else instruction.operands[::-1]
    rows = vector_rows(registers)

    def oriented(data: np.ndarray) -> np.ndarray:
        matrices = data.view(np.uint16).reshape(-1, 8, 8)
        return np.ascontiguousarray(matrices.swapaxes(1, 2) if "trans" in instruction.modifiers else matrices)

    def move(warp: Warp, mask: Mask) -> None:
        addresses, shared = addresses_of(warp, address, True)[:, : 8 * rows.shape[1]].ravel(), warp.block.shared
        if loading:
            warp.registers["u32"][rows] = (
                oriented(shared.read(addresses, 16)).view("u4").reshape(*rows.shape, len(LANES))
            )
        else:
            shared.write(addresses, oriented(warp.registers["u32"][rows.ravel()]).view(np.uint8).reshape(-1, 16))

    return move

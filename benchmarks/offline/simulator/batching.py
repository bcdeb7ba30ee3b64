"""Merge independent instructions of one kind into one, whose operands are arrays of rows.

A thread holds dozens of a tile's elements, and its code repeats for each. NumPy takes hardly longer for all of
them than for one. Nothing moves across a branch, and loads, stores and barriers keep their order.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from .machine import BATCHED
from .program import JUMPS, Address, Instruction, Program

_MEMORY = -1  # stands among the rows for all that is not a register
_LOADS, _STORES = ("ld", "ldmatrix"), ("st", "stmatrix", "cp")


def _rows(operands: Iterable[Any]) -> Iterator[int]:
    for operand in operands:
        if isinstance(operand, Address):
            yield operand.base
            yield from operand.coordinates or ()
        elif isinstance(operand, list):
            yield from operand
        elif operand is not None:
            yield operand


def _kind(instruction: Instruction) -> tuple[Any, ...] | None:
    """Instructions of one kind may be merged. None if this one must run alone."""
    name, modifiers = instruction.name, instruction.modifiers
    if name not in BATCHED or "param" in modifiers or (name == "cp" and not {"ca", "cg"} & set(modifiers)):
        return None
    shapes = [len(operand) if isinstance(operand, list) else 0 for operand in instruction.operands]
    return name, *modifiers, *shapes, instruction.guard is None, instruction.negated, instruction.source


def _stacked(operands: tuple[Any, ...]) -> Any:
    if isinstance(operands[0], Address):
        bases, offsets, _ = zip(*operands, strict=True)
        return Address(np.array(bases), np.array(offsets)[:, None])
    if isinstance(operands[0], list):
        return list(np.array(operands).T)
    return None if operands[0] is None else np.array(operands)


def _merged(batch: list[Instruction]) -> Instruction:
    if len(batch) == 1:
        return batch[0]
    guard, *operands = map(_stacked, zip(*((each.guard, *each.operands) for each in batch), strict=True))
    return replace(batch[0], guard=guard, operands=operands)


def _batched(block: list[Instruction], constants: Container[int]) -> list[Instruction]:
    """Each instruction goes to the first level after all that it depends on."""
    written: dict[int, int] = defaultdict(int)  # the last level that writes a row,
    used: dict[int, int] = defaultdict(int)  # and that reads or writes it
    batches: dict[tuple[int, Any], list[Instruction]] = defaultdict(list)
    for instruction in block:
        kind, operands = _kind(instruction), instruction.operands
        n_results = 0 if instruction.name in _STORES else len(operands) - 2 if instruction.name == "setp" else 1
        reads = [*_rows([*operands[n_results:], instruction.guard]), *[_MEMORY] * (instruction.name in _LOADS)]
        writes = [row for row in _rows(operands[:n_results] if kind else operands) if row not in constants]
        level = 1 + max([0, *(written[row] for row in reads), *(used[row] for row in writes)])
        if kind is None or instruction.name in _STORES:
            joins_last_store = kind is not None and (used[_MEMORY], kind) in batches
            level = max(level, used[_MEMORY] + (not joins_last_store))
            writes.append(_MEMORY)
        for row in reads:
            used[row] = max(used[row], level)
        for row in writes:
            written[row] = used[row] = level
        batches[level, kind].append(instruction)
    return [_merged(batches[key]) for key in sorted(batches, key=lambda key: key[0])]


def batch(program: Program) -> Program:
    code = program.instructions
    jumps = [index for index, instruction in enumerate(code) if instruction.name in JUMPS]
    edges = {0, len(code)}.union(*((index, index + 1, *code[index].targets) for index in jumps))
    merged: list[Instruction] = []
    moved_to = {}
    for start, end in pairwise(sorted(edges)):
        moved_to[start] = len(merged)
        merged += _batched(code[start:end], program.constants)
    for index in jumps:
        merged[moved_to[index]] = replace(code[index], targets=[moved_to[target] for target in code[index].targets])
    return replace(program, instructions=merged)

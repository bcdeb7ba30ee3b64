"""Instructions that touch registers only. Approximate functions are computed exactly."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from .machine import ALL, LANES, Fault, Mask, Step, Warp, builds
from .program import Instruction, Row
from .registers import is_float, reader, size_of, writer


def _apply(function: Callable[..., Any], operands: list[Row], *kinds: str) -> Step:
    """`kinds` gives each operand's type, the result's first, and the last stands for the rest."""
    kinds += kinds[-1:] * len(operands)
    write, reads = writer(operands[0], kinds[0]), list(map(reader, operands[1:], kinds[1:]))
    return lambda warp, mask: write(warp, mask, function(*[read(warp) for read in reads]))


def _refuse(instruction: Instruction, *modifiers: str) -> None:
    if set(modifiers) & set(instruction.modifiers):
        raise NotImplementedError(instruction.text)


def _fma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    return a.astype(np.float64) * b + c


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "neg": np.negative, "abs": np.abs, "rem": np.fmod, "fma": _fma,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert,
    "ex2": np.exp2, "lg2": np.log2, "sqrt": np.sqrt, "rsqrt": lambda a: 1 / np.sqrt(a), "rcp": np.reciprocal,
    "tanh": np.tanh, "sin": np.sin, "cos": np.cos, "copysign": lambda sign, size: np.copysign(size, sign),
    "cvta": lambda address: address,
}  # fmt: skip


@builds(*_FUNCTIONS, batched=True)
def _plain(instruction: Instruction) -> Step:
    _refuse(instruction, "cc", "sat", "rz", "rm", "rp")
    return _apply(_FUNCTIONS[instruction.name], instruction.operands, instruction.modifiers[-1])


@builds("min", "max", batched=True)
def _extreme(instruction: Instruction) -> Step:
    keeps_nan = "NaN" in instruction.modifiers
    pick: Any = {"min": (np.fmin, np.minimum), "max": (np.fmax, np.maximum)}[instruction.name][keeps_nan]
    return _apply(lambda *values: reduce(pick, values), instruction.operands, instruction.modifiers[-1])


@builds("div", batched=True)
def _divide(instruction: Instruction) -> Step:
    kind = instruction.modifiers[-1]
    return _apply(np.divide if is_float(kind) else lambda a, b: (a - np.fmod(a, b)) // b, instruction.operands, kind)


@builds("mul", "mad", batched=True)
def _multiply(instruction: Instruction) -> Step:
    kind, part = instruction.modifiers[-1], instruction.modifiers[0]
    if is_float(kind):
        return _apply(np.multiply if instruction.name == "mul" else _fma, instruction.operands, kind)
    bits = 8 * size_of(kind)
    double = "O" if bits == 64 else f"{'i' if kind[0] == 's' else 'u'}{bits // 4}"
    result = f"{kind[0]}{2 * bits}" if part == "wide" else kind

    def product(a: np.ndarray, b: np.ndarray, c: Any = 0) -> np.ndarray:
        if part == "lo":
            return a * b + c
        whole = a.astype(double) * b.astype(double)
        return (whole if part == "wide" else (whole >> bits).astype(a.dtype)) + c

    return _apply(product, instruction.operands, result, kind, kind, result)


@builds("shl", "shr", batched=True)
def _shift(instruction: Instruction) -> Step:
    kind, shift = instruction.modifiers[-1], np.left_shift if instruction.name == "shl" else np.right_shift
    return _apply(lambda a, n: shift(a, np.minimum(n, 64).astype(a.dtype)), instruction.operands, kind, kind, "u32")


@builds("shf", batched=True)
def _funnel_shift(instruction: Instruction) -> Step:
    def shift(low: np.ndarray, high: np.ndarray, n: np.ndarray) -> np.ndarray:
        both = high.astype(np.uint64) << 32 | low
        n = n & 31 if "wrap" in instruction.modifiers else np.minimum(n, 32)
        return both << n >> 32 if "l" in instruction.modifiers else both >> n

    return _apply(shift, instruction.operands, "u32")


@builds("bfe", batched=True)
def _extract(instruction: Instruction) -> Step:
    kind = instruction.modifiers[-1]

    def extract(a: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        above = 8 * a.itemsize - length.astype(a.dtype)
        return a >> start.astype(a.dtype) << above >> above  # which extends the sign, if there is one

    return _apply(extract, instruction.operands, kind, kind, "u8")


@builds("bfi", batched=True)
def _insert(instruction: Instruction) -> Step:
    kind = instruction.modifiers[-1]

    def insert(a: np.ndarray, b: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        field = ((np.ones_like(a) << length) - 1) << start
        return (b & ~field) | ((a << start) & field)

    return _apply(insert, instruction.operands, kind, kind, kind, "u8")


@builds("popc", batched=True)
def _count_bits(instruction: Instruction) -> Step:
    return _apply(np.bitwise_count, instruction.operands, "u32", instruction.modifiers[-1])


@builds("prmt", batched=True)
def _permute(instruction: Instruction) -> Step:
    if len(instruction.modifiers) > 1:
        raise NotImplementedError(instruction.text)
    places = np.arange(4, dtype=np.uint64)

    def permute(a: np.ndarray, b: np.ndarray, selector: np.ndarray) -> np.ndarray:
        choices = selector[..., None] >> 4 * places
        picked = ((b.astype(np.uint64) << 32 | a)[..., None] >> 8 * (choices & 7)) & 0xFF
        return np.where(choices & 8, (picked >> 7) * 0xFF, picked).astype(np.uint8).view(np.uint32)[..., 0]

    return _apply(permute, instruction.operands, "u32")


@builds("selp", batched=True)
def _select(instruction: Instruction) -> Step:
    kind = instruction.modifiers[-1]
    return _apply(lambda a, b, first: np.where(first, a, b), instruction.operands, kind, kind, kind, "pred")


@builds("setp", batched=True)
def _compare(instruction: Instruction) -> Step:
    test, kind = instruction.modifiers[0], instruction.modifiers[-1]
    test = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(test, test)
    is_pair = kind.endswith("x2")
    if len(instruction.operands) != 3 + is_pair:
        raise NotImplementedError(instruction.text)
    writes = [writer(row, "pred") for row in instruction.operands[:-2]]
    left, right = (reader(row, kind) for row in instruction.operands[-2:])

    def compare(warp: Warp, mask: Mask) -> None:
        a, b = left(warp), right(warp)
        if test in ("nan", "num"):
            results = (np.isnan(a) | np.isnan(b)) == (test == "nan")
        else:
            results = getattr(operator, test[:2])(a, b)
            if is_float(kind):
                results = np.where(np.isnan(a) | np.isnan(b), test.endswith("u"), results)
        for half, write in enumerate(writes):
            write(warp, mask, results[..., half] if is_pair else results)

    return compare


@builds("mov", batched=True)
def _move(instruction: Instruction) -> Step:
    (target, source), kind = instruction.operands, instruction.modifiers[-1]
    parts = target if isinstance(target, list) else source
    if not isinstance(parts, list):
        return _apply(lambda a: a, instruction.operands, kind)
    bits = 8 * size_of(kind) // len(parts)
    if parts is source:

        def join(*pieces: np.ndarray) -> np.ndarray:
            return np.stack(pieces, -1).view(f"u{size_of(kind)}")[..., 0]

        return _apply(join, [target, *parts], kind, f"b{bits}")
    read, writes = reader(source, kind), [writer(part, f"b{bits}") for part in parts]

    def split(warp: Warp, mask: Mask) -> None:
        whole = read(warp)
        for place, write in enumerate(writes):
            write(warp, mask, whole >> place * bits)

    return split


_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@builds("cvt", batched=True)
def _convert(instruction: Instruction) -> Step:
    *options, target, source = instruction.modifiers
    _refuse(instruction, "rz", "rm", "rp", "relu", *(() if is_float(target) else ("sat",)))
    rounding = next((_ROUNDINGS[option] for option in options if option in _ROUNDINGS), None)
    integer = None if is_float(target) else np.dtype(f"{'i' if target[0] == 's' else 'u'}{size_of(target)}")

    def convert(a: np.ndarray, low: np.ndarray | None = None) -> np.ndarray:
        a = a if low is None else np.stack((low, a), -1)
        a = a if rounding is None else rounding(a)
        if integer is None:
            return np.nan_to_num(a).clip(0, 1) if "sat" in options else a
        if rounding is not None:
            a = np.nan_to_num(a.astype(np.float64)).clip(np.iinfo(integer).min, np.iinfo(integer).max)
        return a.astype(integer)

    # A narrow integer is extended to fill its register.
    return _apply(convert, instruction.operands, target if integer is None else f"{target[0]}64", source)


_NEIGHBOURS = {"up": np.subtract, "down": np.add, "bfly": np.bitwise_xor}


@builds("shfl", batched=True)
def _shuffle(instruction: Instruction) -> Step:
    if len(instruction.operands) != 5:
        raise NotImplementedError(instruction.text)
    mode = instruction.modifiers[1]

    def shuffle(values: np.ndarray, lane: np.ndarray, clamp: np.ndarray) -> np.ndarray:
        lane, segment = lane & 31, (clamp >> 8) & 31
        first = LANES & segment
        bound = first | (clamp & 31 & ~segment)
        other = first | (lane & ~segment) if mode == "idx" else _NEIGHBOURS[mode](LANES, lane)
        other = np.where(other >= bound if mode == "up" else other <= bound, other, LANES)
        return values[other] if values.ndim == 1 else np.take_along_axis(values, other, 1)

    return _apply(shuffle, instruction.operands[:4], "s32")


@builds("redux")
def _reduce(instruction: Instruction) -> Step:
    name, kind = instruction.modifiers[1], instruction.modifiers[-1]
    function: Any = {"add": np.add, "min": np.fmin, "max": np.fmax}.get(name) or getattr(np, f"bitwise_{name}")

    def over_members(values: np.ndarray, members: np.ndarray) -> np.ndarray:
        results = {group: function.reduce(values[(group >> LANES) & 1 == 1]) for group in set(members.tolist())}
        return np.array([results[group] for group in members.tolist()])

    return _apply(over_members, instruction.operands, kind, kind, "u32")


@builds("vote")
def _vote(instruction: Instruction) -> Step:
    votes: dict[str, Any] = {"all": np.all, "any": np.any, "ballot": lambda ayes: (1 << LANES[ayes]).sum()}
    return _apply(votes[instruction.modifiers[1]], instruction.operands[:2], instruction.modifiers[-1], "pred")


@builds("elect")
def _elect(instruction: Instruction) -> Step:
    write = writer(instruction.operands[1], "pred")
    return lambda warp, mask: write(warp, mask, (ALL if mask is None else mask).argmax() == LANES)


@builds("trap", "call")
def _trap(instruction: Instruction) -> Step:
    if instruction.name == "call" and "__assertfail" not in instruction.text:
        raise NotImplementedError(instruction.text)
    raise Fault("device-side assert")


@builds("setmaxnreg", "griddepcontrol", "prefetch", "membar", "createpolicy", "nanosleep")
def _without_effect(instruction: Instruction) -> Step:
    return lambda warp, mask: None

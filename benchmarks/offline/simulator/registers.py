"""Reading and writing registers as one of PTX's types. Values are [..., lane], or [..., lane, 2] for a pair."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .machine import Mask, Warp
from .program import Row

# The types that are held as bits, and computed on in float32.
_BITS = {"f16": "u16", "bf16": "u16", "tf32": "u32", "f16x2": "pair", "bf16x2": "pair"}


def size_of(kind: str) -> int:
    return 4 if kind.endswith("x2") else int(kind.lstrip("bfstu")) // 8


def is_float(kind: str) -> bool:
    return kind.startswith(("f", "bf", "tf"))


def decode(bits: np.ndarray, kind: str) -> np.ndarray:
    if kind == "f16":
        return bits.view(np.float16).astype(np.float32)
    return (bits & 0xFFFFE000 if kind == "tf32" else bits.astype(np.uint32) << 16).view(np.float32)


def encode(values: np.ndarray, kind: str) -> np.ndarray:
    if kind == "f16":
        return values.astype(np.float16).view(np.uint16)
    bits = values.astype(np.float32).view(np.uint32)
    if kind == "tf32":
        return (bits + 0x1000) & 0xFFFFE000
    return np.where(np.isnan(values), 0x7FFF, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)


def reader(row: Row, kind: str) -> Callable[[Warp], np.ndarray]:
    if kind in _BITS:
        view, element = _BITS[kind], kind.removesuffix("x2")
        return lambda warp: decode(warp.registers[view][row], element)
    if kind == "pred":
        return lambda warp: warp.registers["u8"][row] != 0
    return lambda warp: warp.registers[kind][row]


def writer(row: Row, kind: str) -> Callable[[Warp, Mask, Any], None]:
    view, element = _BITS.get(kind, kind), kind.removesuffix("x2")

    def write(warp: Warp, mask: Mask, values: Any) -> None:
        file = warp.registers[view]
        values = encode(values, element) if kind in _BITS else values
        if mask is not None:
            merged = file[row].copy()
            np.copyto(merged, values, "unsafe", mask[..., None] if view == "pair" else mask)
            values = merged
        file[row] = values

    return write

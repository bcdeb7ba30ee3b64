"""Run a compiled kernel on Triton's launch arguments, under the limits that CUDA's driver enforces."""

import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from triton.compiler import CompiledKernel

from ..spans import spans_of
from . import arithmetic, barriers, memory, tensor_cores  # noqa: F401  (they register their instructions)
from .batching import batch
from .copies import TensorMap
from .machine import Block, Fault, Grid, run_block
from .program import Program, parse
from .spaces import GlobalMemory

_FORMATS = {"i1": "b", "i8": "b", "i16": "h", "i32": "i", "i64": "q", "fp32": "f", "fp64": "d"}
_FORMATS |= {"u1": "B", "u8": "B", "u16": "H", "u32": "I", "u64": "Q"}
_KINDS = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32", torch.int32: "s32"}
_SCRATCH_POINTERS = [bytes(8), bytes(8)]  # Triton adds them to every kernel


class Launch(NamedTuple):
    kernel: CompiledKernel
    tensor_flops: int
    bytes_moved: int  # to and from global memory


@lru_cache(maxsize=16)
def program_of(ptx: str) -> Program:
    return batch(parse(ptx))


def _flatten(signature: Any, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(signature, tuple):
        for inner in zip(signature, value, strict=True):
            yield from _flatten(*inner)
    elif signature != "constexpr":
        yield signature, value


def _tensor_map(descriptor: Any, layout: dict[str, Any]) -> TensorMap:
    base, size, box = descriptor.base, layout["elem_size"], list(layout["block_size"])
    shape, strides, swizzle = list(descriptor.shape), list(descriptor.strides), (0, 32, 64, 128)[layout["swizzle"]]
    row = box[-1] * size
    rules = {
        "a base aligned to 16 bytes": base.data_ptr() % 16 == 0,
        "one to five axes of 1 to 2^32": len(shape) <= 5 and all(0 < length <= 2**32 for length in shape),
        "strides of 16n bytes, below 2^40": all(0 <= s * size < 2**40 and s * size % 16 == 0 for s in strides[:-1]),
        "a box of at most 256 on each axis": max(box) <= 256,
        "a box's row of 16n bytes, within the swizzle": row % 16 == 0 and row <= (swizzle or row),
    }
    for rule, holds in rules.items():
        if not holds:
            raise Fault(f"a TMA descriptor needs {rule}: shape {shape}, strides {strides}, box {box}")
    return TensorMap(base.data_ptr(), _KINDS.get(base.dtype, f"u{8 * size}"), shape, strides, box, swizzle)


def _marshal(kernel: CompiledKernel, values: tuple[Any, ...]) -> Iterator[bytes | TensorMap]:
    layouts = iter(getattr(kernel.metadata, "tensordesc_meta", None) or ())
    for kind, value in _flatten(tuple(kernel.src.signature.values()), values):
        if kind.startswith("tensordesc"):
            yield _tensor_map(value, next(layouts))
            yield from (struct.pack("i", length) for length in value.shape)
            yield from (struct.pack("q", stride) for stride in value.strides)
        else:
            yield struct.pack("Q", value.data_ptr()) if kind.startswith("*") else struct.pack(_FORMATS[kind], value)


def launch(kernel: CompiledKernel, shape: tuple[int, int, int], values: tuple[Any, ...]) -> Launch:
    """Blocks run one after another, and take their warps in alternating order."""
    (x, y, z), metadata = shape, kernel.metadata
    if x >= 2**31 or max(y, z) > 65535:
        raise Fault(f"the grid {shape} is too large")
    if metadata.global_scratch_size or metadata.num_ctas > 1:
        raise NotImplementedError("descriptors made on the device, and clusters")
    program = program_of(kernel.asm["ptx"])
    grid = Grid([*_marshal(kernel, values), *_SCRATCH_POINTERS], GlobalMemory(spans_of(values)))
    if len(grid.arguments) != program.n_parameters:
        raise Fault(f"{program.name} takes {program.n_parameters} parameters, and is given {len(grid.arguments)}")

    sizes = {"%nctaid.x": x, "%nctaid.y": y, "%nctaid.z": z, "%ntid.x": 32 * metadata.num_warps}
    with np.errstate(all="ignore"):
        for number, (k, j, i) in enumerate(np.ndindex(z, y, x)):
            block = Block(grid, metadata.shared, metadata.num_warps)
            run_block(program, block, sizes | {"%ctaid.x": i, "%ctaid.y": j, "%ctaid.z": k}, backwards=number % 2 == 1)
    return Launch(kernel, grid.tensor_flops, grid.memory.bytes_moved)

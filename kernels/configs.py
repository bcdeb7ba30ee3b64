"""Which GPU a launch is for, and the tile shapes to use on it.

Shapes come from tables/<architecture>.json, with tables/portable.json for whatever that leaves out.
A key reads kernel/variant/size, and serves every size up to its own.
"""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
import triton

TABLES = Path(__file__).parent / "tables"
INTERPRETING: bool = triton.knobs.runtime.interpret


class Gpu(NamedTuple):
    architecture: str
    num_sms: int
    has_tma: bool
    # Blackwell's driver misdescribes a tensor with gaps that spans fewer bytes than this (triton#10442).
    least_strided_tma: int = 0


class Tiles(NamedTuple):
    """A program's block of rows × cols, the depth of one step of a product, and Triton's launch options."""

    rows: int
    cols: int
    depth: int
    warps: int
    stages: int
    programs_per_sm: int = 1  # how many should be resident together


# The interpreter follows this card's tables, so that tests cross the tile edges that it does.
H100 = Gpu("sm_90", 132, has_tma=True)


@cache
def gpu_of(device: torch.device) -> Gpu:
    if INTERPRETING:
        return H100
    if device.type != "cuda":
        raise RuntimeError(
            "Triton was imported before TRITON_INTERPRET=1 was set, so it cannot run kernels on the CPU. "
            "Set the variable before Python starts."
        )
    target = triton.runtime.driver.active.get_current_target()
    return describe(target.backend, target.arch, torch.cuda.get_device_properties(device).multi_processor_count)


def describe(vendor: str, architecture: int | str, num_sms: int) -> Gpu:
    if vendor == "cuda":
        capability = int(architecture)
        return Gpu(f"sm_{capability}", num_sms, capability >= 90, 128 * 1024 if capability >= 100 else 0)
    return Gpu(str(architecture), num_sms, has_tma=False)


@cache
def table_of(architecture: str) -> dict[str, Tiles]:
    paths = (TABLES / "portable.json", TABLES / f"{architecture}.json")
    tables = (json.loads(path.read_bytes()) for path in paths if path.exists())
    return {key: Tiles(*shape) for table in tables for key, shape in table.items()}


@cache
def table_key(kernel: str, variant: str, size: int) -> str:
    """The key with the smallest size that is at least `size`, or else the largest."""
    prefix = f"{kernel}/{variant}/"
    sizes = sorted(int(key.removeprefix(prefix)) for key in table_of("portable") if key.startswith(prefix))
    return prefix + str(next((bound for bound in sizes if bound >= size), sizes[-1]))


def tiles_for(device: torch.device, kernel: str, variant: str, size: int) -> Tiles:
    return table_of(gpu_of(device).architecture)[table_key(kernel, variant, size)]


def options(warps: int = 4, stages: int = 3, fuse: bool = True) -> dict[str, int]:
    """Triton's launch options. It has announced that it will stop fusing multiply-adds unless asked."""
    return {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": fuse}


def register_cap(device: torch.device, warps: int) -> dict[str, int]:
    """Shares an SM's registers among `warps`. Unasked, ptxas may take a few too many, or only 32 where it spills."""
    return {"maxnreg": min(2048 // warps // 8 * 8, 255)} if gpu_of(device).architecture.startswith("sm_") else {}


def variant_of(dtype: torch.dtype) -> str:
    return "float" if dtype is torch.float32 else "half"


def precision_of(tensor: torch.Tensor) -> str:
    """tl.dot rounds float32 to TF32 unless told not to; follow torch's setting instead."""
    tf32 = tensor.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if tf32 and torch.version.hip is None else "ieee"


# Triton's own versions of these two cost microseconds a call on the host.
def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()

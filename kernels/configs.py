"""Which GPU a launch is for, and the tile shapes and options to use on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton

from .tile_tables import Tiles, table_key, table_of
from .tuned_tiles import read_tuned, tuned_path

INTERPRETING: bool = triton.knobs.runtime.interpret
_overrides: dict[str, Tiles] = {}


class Gpu(NamedTuple):
    architecture: str
    num_sms: int
    has_tma: bool
    # Blackwell's driver misdescribes a tensor with gaps that spans fewer bytes than this (triton#10442).
    least_strided_tma: int = 0
    name: str = ""  # of a real card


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
    card = torch.cuda.get_device_properties(device)
    return describe(target.backend, target.arch, card.multi_processor_count)._replace(name=card.name)


def describe(vendor: str, architecture: int | str, num_sms: int) -> Gpu:
    if vendor == "cuda":
        capability = int(architecture)
        return Gpu(f"sm_{capability}", num_sms, capability >= 90, 128 * 1024 if capability >= 100 else 0)
    return Gpu(str(architecture), num_sms, has_tma=False)


@cache
def table_for(gpu: Gpu) -> dict[str, Tiles]:
    """The shipped table, under whatever has been tuned for this card."""
    shipped = table_of(gpu.architecture)
    return shipped | read_tuned(tuned_path(gpu.name), shipped) if gpu.name else shipped


def tiles_for(device: torch.device, kernel: str, variant: str, size: int) -> Tiles:
    key = table_key(kernel, variant, size)
    return _overrides.get(key) or table_for(gpu_of(device))[key]


@contextmanager
def tiles_overridden(tiles: dict[str, Tiles]) -> Iterator[None]:
    with patch.dict(_overrides, tiles):
        yield


def entry_point(kernel: Any) -> Any:
    """For a kernel that is launched. Its globals are constants, which Triton need not compare at every launch."""
    if not INTERPRETING:
        _ = kernel.cache_key  # which collects them, and has their values in it
        kernel.used_global_vals = {}
    return kernel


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

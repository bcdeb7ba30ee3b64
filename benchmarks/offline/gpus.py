"""Stand in for a GPU that is not there: compile each launch for it and, if asked, run that on the simulator."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from tritonformer.kernels import configs
from tritonformer.ops import backends

from .hazards import hazards
from .simulator import Fault, Launch, launch


class Target(NamedTuple):
    triton: GPUTarget
    num_sms: int
    shared_memory: int  # the most that one program may use


TARGETS = {
    "sm_80": Target(GPUTarget("cuda", 80, 32), 108, 163 * 1024),
    "sm_86": Target(GPUTarget("cuda", 86, 32), 82, 99 * 1024),
    "sm_90": Target(GPUTarget("cuda", 90, 32), 132, 227 * 1024),
    "sm_100": Target(GPUTarget("cuda", 100, 32), 148, 227 * 1024),
    "sm_120": Target(GPUTarget("cuda", 120, 32), 170, 99 * 1024),
    "gfx942": Target(GPUTarget("hip", "gfx942", 64), 304, 64 * 1024),
}
SIMULATED = ("sm_80", "sm_86", "sm_90")
_compile = JITFunction.run  # taken now, so that these blocks may nest


class _AbsentDriver:
    def __init__(self, target: GPUTarget) -> None:
        self.target = target

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> str:
        return f"absent {self.target.arch}"  # Triton keeps its compiled kernels by device

    def get_current_stream(self, device: str) -> int:
        return 0


@cache
def _inspect(kernel: CompiledKernel, target: Target) -> None:
    if kernel.metadata.shared > target.shared_memory:
        raise Fault(f"{kernel.name} needs {kernel.metadata.shared} bytes of shared memory, of {target.shared_memory}")
    if found := hazards(kernel):
        raise Fault(f"the compiler has broken {kernel.name}: {found[0]}")


@contextmanager
def _standing_in(target: Target, on_launch: Callable[..., None]) -> Iterator[None]:
    if configs.INTERPRETING:
        raise RuntimeError("compiling needs a process without TRITON_INTERPRET")
    gpu = configs.describe(target.triton.backend, target.triton.arch, target.num_sms)

    def run(function: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> CompiledKernel:
        kernel = _compile(function, *args, grid=grid, warmup=True, **kwargs)
        _inspect(kernel, target)
        if not warmup:
            given = dict(zip(function.arg_names, args, strict=False)) | kwargs
            values = tuple(given.get(parameter.name, parameter.default) for parameter in function.params)
            on_launch(kernel, (*(grid(given) if callable(grid) else grid), 1, 1)[:3], values)
        return kernel

    with (
        patch.object(triton.runtime.driver, "_active", _AbsentDriver(target.triton)),
        patch.object(JITFunction, "run", run),
        patch.object(configs, "gpu_of", lambda device: gpu),
        patch.object(backends, "kernels_take_cpu_tensors", lambda: True),
    ):
        yield


@contextmanager
def compile_for(target: str | Target) -> Iterator[list[CompiledKernel]]:
    """In this block ops take CPU tensors, and each launch is compiled for `target` and listed, but not run.

    The ops' results are therefore uninitialised. A kernel that does not fit, or fails the hazard scan, raises Fault.
    """
    if isinstance(target, str):
        if target not in TARGETS:
            raise ValueError(f"target must be one of {', '.join(TARGETS)}, not {target!r}")
        target = TARGETS[target]
    kernels: list[CompiledKernel] = []
    with _standing_in(target, lambda kernel, *_: kernels.append(kernel)):
        yield kernels


@contextmanager
def run_on(target: str) -> Iterator[list[Launch]]:
    """As `compile_for`, but each launch also runs on the simulator, and its results land in the tensors."""
    if target not in SIMULATED:
        raise ValueError(f"the simulator runs {', '.join(SIMULATED)}, not {target!r}")
    launches: list[Launch] = []
    with _standing_in(TARGETS[target], lambda *call: launches.append(launch(*call))):
        yield launches

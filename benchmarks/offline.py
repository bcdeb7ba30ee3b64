"""Compile the kernels for a GPU that is not there, and read the machine code."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from tritonformer.kernels import configs
from tritonformer.ops import backends


class Target(NamedTuple):
    triton: GPUTarget
    processors: int
    shared_memory: int  # the most that one program may use; an offline compile does not check it


TARGETS = {
    "sm_80": Target(GPUTarget("cuda", 80, 32), 108, 163 * 1024),
    "sm_86": Target(GPUTarget("cuda", 86, 32), 82, 99 * 1024),
    "sm_90": Target(GPUTarget("cuda", 90, 32), 132, 227 * 1024),
    "sm_100": Target(GPUTarget("cuda", 100, 32), 148, 227 * 1024),
    "sm_120": Target(GPUTarget("cuda", 120, 32), 170, 99 * 1024),
    "gfx942": Target(GPUTarget("hip", "gfx942", 64), 304, 64 * 1024),
}


class _AbsentDriver:
    def __init__(self, target: GPUTarget) -> None:
        self.target = target

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> str:
        return f"absent {self.target.arch}"  # Triton keeps its compiled kernels by device

    def get_current_stream(self, device: str) -> int:
        return 0


@contextmanager
def compile_for(target: str | Target) -> Iterator[list[CompiledKernel]]:
    """In this block ops take CPU tensors, and each launch is compiled for `target` and listed, but not run.

    The ops' results are therefore uninitialised.
    """
    if configs.INTERPRETING:
        raise RuntimeError("compile_for needs a process without TRITON_INTERPRET")
    if isinstance(target, str):
        if target not in TARGETS:
            raise ValueError(f"target must be one of {', '.join(TARGETS)}, not {target!r}")
        target = TARGETS[target]
    gpu = configs.describe(target.triton.backend, target.triton.arch, target.processors)
    compiled: list[CompiledKernel] = []
    run = JITFunction.run

    def compile_only(kernel: JITFunction, *args: Any, **kwargs: Any) -> None:
        compiled.append(run(kernel, *args, **{**kwargs, "warmup": True}))

    with ExitStack() as stack:
        stack.enter_context(patch.object(triton.runtime.driver, "_active", _AbsentDriver(target.triton)))
        stack.enter_context(patch.object(JITFunction, "run", compile_only))
        stack.enter_context(patch.object(configs, "gpu_of", lambda device: gpu))
        stack.enter_context(patch.object(backends, "kernels_take_cpu_tensors", lambda: True))
        yield compiled


@contextmanager
def tiles_overridden(tiles: dict[str, configs.Tiles]) -> Iterator[None]:
    table_of = configs.table_of
    with patch.object(configs, "table_of", lambda architecture: table_of(architecture) | tiles):
        yield


class MachineCode(NamedTuple):
    registers: int
    spilled_bytes: int
    instructions: list[str]
    loops: list[list[str]]  # the innermost ones that use the tensor cores


def count(instructions: list[str], opcode: str) -> int:
    return sum(opcode in instruction for instruction in instructions)


def _tensor_core_loops(listing: list[tuple[int, str]]) -> list[list[str]]:
    branches = ((address, re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)) for address, text in listing)
    spans = [(int(match[1], 16), address) for address, match in branches if match]
    # A wait on a barrier branches back from beyond the kernel's exit.
    last_exit = max(address for address, text in listing if "EXIT" in text)
    bodies = {
        (start, end): [text for address, text in listing if start <= address <= end]
        for start, end in spans
        if start < end < last_exit
    }
    loops = {span: body for span, body in bodies.items() if count(body, "MMA")}
    return [
        body
        for (start, end), body in loops.items()
        if not any(start <= other[0] and other[1] <= end and other != (start, end) for other in loops)
    ]


def machine_code(kernel: CompiledKernel) -> MachineCode:
    """For NVIDIA targets, through the cuobjdump that Triton ships."""
    tool = triton.knobs.nvidia.cuobjdump.path
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        environment = {"NVDISASM_PATH": tool.removesuffix("cuobjdump")}
        dump = subprocess.check_output(
            [tool, "-res-usage", "-sass", cubin.name], text=True, env=environment, stderr=subprocess.PIPE
        )
    usage = dict(re.findall(r"\b(REG|STACK):(\d+)", dump))
    listing = [(int(address, 16), text) for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", dump)]
    return MachineCode(
        int(usage["REG"]), int(usage["STACK"]), [text for _, text in listing], _tensor_core_loops(listing)
    )

"""Offline compiles in worker processes: in parallel, and possible from a process that runs the interpreter."""

import multiprocessing
import os
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest.mock import patch

from .offline import Target, compile_for, count, machine_code, tiles_overridden
from .workloads import WORKLOADS, Maker


class Loop(NamedTuple):
    instructions: int
    wgmma: int
    waits: int  # for wgmma; about as many as there are wgmma when ptxas has serialised them
    tma_loads: int


class KernelReport(NamedTuple):
    """Registers, spills and loops are read on NVIDIA targets only."""

    name: str
    shared_memory: int
    registers: int | None = None
    spilled_bytes: int = 0
    loops: tuple[Loop, ...] = ()


class Compilers(ProcessPoolExecutor):
    def __init__(self, count: int | None = None) -> None:
        super().__init__(count, multiprocessing.get_context("spawn"))

    def submit(self, function: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        with patch.dict(os.environ):  # workers start here, and must not inherit the interpreter
            os.environ.pop("TRITON_INTERPRET", None)
            return super().submit(function, *args, **kwargs)


def compile_workload(target: str | Target, name: str, tiles: dict[str, Any] | None = None) -> list[KernelReport]:
    """Each distinct kernel of a workload, with `tiles` in place of those entries of the table."""
    with compile_for(target) as kernels, tiles_overridden(tiles or {}):
        WORKLOADS[name](Maker()).run()
    reports = []
    for kernel in dict.fromkeys(kernels):
        report = KernelReport(kernel.name, kernel.metadata.shared)
        if "cubin" in kernel.asm:
            code = machine_code(kernel)
            loops = (
                Loop(len(body), *(count(body, opcode) for opcode in ("HGMMA", "WARPGROUP.DEPBAR", "UTMALDG")))
                for body in code.loops
            )
            report = report._replace(registers=code.registers, spilled_bytes=code.spilled_bytes, loops=tuple(loops))
        reports.append(report)
    return reports

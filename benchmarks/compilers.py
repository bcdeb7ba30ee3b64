"""Offline compiles in worker processes: in parallel, and possible from a process that runs the interpreter."""

import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple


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


def _leave_the_interpreter() -> None:
    os.environ.pop("TRITON_INTERPRET", None)


@contextmanager
def compilers(count: int | None = None) -> Iterator[ProcessPoolExecutor]:
    """Workers for the functions below, which therefore import Triton only when they are called."""
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _leave_the_interpreter)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def compile_workload(target: Any, name: str, tiles: dict[str, Any] | None = None) -> list[KernelReport]:
    """Each distinct kernel of a workload, with `tiles` in place of those entries of the table."""
    from .offline import compile_for, count, machine_code, tiles_overridden
    from .workloads import WORKLOADS, Maker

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

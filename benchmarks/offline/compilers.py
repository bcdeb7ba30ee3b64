"""Offline compiles in worker processes: in parallel, and possible from a process that runs the interpreter."""

import multiprocessing
import os
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest.mock import patch

from tritonformer.accuracy.workloads import WORKLOADS, Maker

from .gpus import Target, compile_for
from .sass import machine_code


class KernelReport(NamedTuple):
    """Registers and spills are read on NVIDIA targets only."""

    name: str
    shared_memory: int
    registers: int | None = None
    spilled_bytes: int = 0


class Compilers(ProcessPoolExecutor):
    def __init__(self, count: int | None = None) -> None:
        super().__init__(count, multiprocessing.get_context("spawn"))

    def submit(self, function: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        with patch.dict(os.environ):  # workers start here, and must not inherit the interpreter
            os.environ.pop("TRITON_INTERPRET", None)
            return super().submit(function, *args, **kwargs)


def compile_workload(target: str | Target, name: str) -> list[KernelReport]:
    """Each distinct kernel of a workload."""
    with compile_for(target) as kernels:
        WORKLOADS[name](Maker()).run()
    reports = []
    for kernel in dict.fromkeys(kernels):
        code = machine_code(kernel) if "cubin" in kernel.asm else None
        usage = (code.registers, code.spilled_bytes) if code else ()
        reports.append(KernelReport(kernel.name, kernel.metadata.shared, *usage))
    return reports

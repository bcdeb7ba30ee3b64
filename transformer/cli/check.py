"""tritonformer check"""

import multiprocessing
import os
import platform
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from typing import Annotated, NamedTuple

import torch
import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text

from ..ops.backends import backend
from .runtime import Backend, prepare_device, what_runs

_MOST_WORKERS = 16
_GPU_BYTES_PER_WORKER = 3 * 2**29  # mostly its CUDA context
_has_crashed = False


class Outcome(NamedTuple):
    status: str
    result: str  # the output or gradient nearest its limit, or the error
    error: str = ""
    allowed: str = ""


def _crashed(error: BaseException) -> Outcome:
    return Outcome("CRASHED", f"{type(error).__name__}: {error}".partition("\n")[0])


def _run_workload(name: str, device: torch.device) -> Outcome | None:
    """None after an earlier crash in this worker, which may have spoilt its CUDA context for good."""
    global _has_crashed
    from ..accuracy.workloads import CHECKED, Maker

    if _has_crashed:
        return None
    torch.manual_seed(0)
    try:
        with backend("triton"):
            verdicts = CHECKED[name](Maker(device)).verdicts()
    except Exception as error:
        _has_crashed = True
        return _crashed(error)
    result, worst = max(verdicts.items(), key=lambda item: item[1].severity)
    return Outcome("ok" if worst.passed else "MISMATCH", result, f"{worst.error:.1e}", f"{worst.allowed:.1e}")


def _outcomes(names: list[str], device: torch.device) -> Iterator[tuple[str, Outcome]]:
    """Compiling takes nearly all of the time, so each core gets a process."""
    room = torch.cuda.mem_get_info(device)[0] // _GPU_BYTES_PER_WORKER if device.type == "cuda" else _MOST_WORKERS
    while names:
        workers = max(1, min(len(os.sched_getaffinity(0)), len(names), room, _MOST_WORKERS))
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,))
        try:
            jobs, names = {name: pool.submit(_run_workload, name, device) for name in names}, []
            for name, job in jobs.items():
                outcome = _crashed(error) if (error := job.exception()) else job.result()
                if outcome is None:
                    names.append(name)
                else:
                    yield name, outcome
        finally:
            pool.shutdown(cancel_futures=True)


def check(
    only: Annotated[list[str] | None, typer.Argument(help="Run just the calls whose names start so.")] = None,
) -> None:
    """Compare every kernel and path that this machine would use with the naive reference. Downloads nothing."""
    device, console = prepare_device(Backend.triton), Console()
    from ..accuracy.workloads import CHECKED  # which imports Triton

    if unknown := [start for start in only or () if not any(name.startswith(start) for name in CHECKED)]:
        kinds = ", ".join(dict.fromkeys(name.split()[0] for name in CHECKED))
        raise ValueError(f"no call's name starts with {unknown[0]!r}; they start with {kinds}")
    names = [name for name in CHECKED if name.startswith(tuple(only or [""]))]
    versions = ", ".join(f"{name} {version(name)}" for name in ("tritonformer", "torch", "triton"))
    console.print(f"{versions}, Python {platform.python_version()}\nRunning {what_runs(device)}", highlight=False)
    outcomes = dict(track(_outcomes(names, device), "Checking", len(names), console=console, transient=True))

    caption = "Of each call's outputs and gradients, the one nearest its limit. Errors are relative."
    table = Table("call", "result", "error", "allowed", "", caption=caption)
    for name in names:
        status, result, error, allowed = outcomes[name]
        table.add_row(name, Text(result), error, allowed, Text(status, "green" if status == "ok" else "red"))
    console.print(table)
    if any(outcome.status != "ok" for outcome in outcomes.values()):
        raise typer.Exit(1)

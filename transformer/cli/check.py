"""tritonformer check"""

import platform
from importlib.metadata import version
from typing import Annotated, NamedTuple

import torch
import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text

from ..accuracy.isolation import Crash, run_isolated
from ..ops.backends import backend
from .runtime import Backend, prepare_device, what_runs


class Outcome(NamedTuple):
    status: str
    result: str  # the output or gradient nearest its limit, or the error
    error: str = ""
    allowed: str = ""


def _run_workload(name: str, device: torch.device) -> Outcome:
    from ..accuracy.workloads import WORKLOADS, Maker

    torch.manual_seed(0)
    with backend("triton"):
        verdicts = WORKLOADS[name](Maker(device)).verdicts()
    result, worst = max(verdicts.items(), key=lambda item: item[1].severity)
    return Outcome("ok" if worst.passed else "MISMATCH", result, f"{worst.error:.1e}", f"{worst.allowed:.1e}")


def check(
    only: Annotated[list[str] | None, typer.Argument(help="Run just the calls whose names start so.")] = None,
) -> None:
    """Compare every kernel and path that this machine would use with the naive reference. Downloads nothing."""
    device, console = prepare_device(Backend.triton), Console()
    from ..accuracy.workloads import CHECKED, HOPPER  # these import Triton
    from ..kernels.attention.selection import has_hopper_kernels

    known = [*CHECKED, *(HOPPER if has_hopper_kernels(device) else ())]
    if unknown := [start for start in only or () if not any(name.startswith(start) for name in known)]:
        kinds = ", ".join(dict.fromkeys(name.split()[0] for name in known))
        raise ValueError(f"no call's name starts with {unknown[0]!r}; they start with {kinds}")
    names = [name for name in known if name.startswith(tuple(only or [""]))]
    versions = ", ".join(f"{name} {version(name)}" for name in ("tritonformer", "torch", "triton"))
    console.print(f"{versions}, Python {platform.python_version()}\nRunning {what_runs(device)}", highlight=False)
    results = run_isolated(_run_workload, {name: (name, device) for name in names}, device)
    outcomes = {
        name: Outcome("CRASHED", result.reason) if isinstance(result, Crash) else result
        for name, result in track(results, "Checking", len(names), console=console, transient=True)
    }

    caption = "Of each call's outputs and gradients, the one nearest its limit. Errors are relative."
    table = Table("call", "result", "error", "allowed", "", caption=caption)
    for name in names:
        status, result, error, allowed = outcomes[name]
        table.add_row(name, Text(result), error, allowed, Text(status, "green" if status == "ok" else "red"))
    console.print(table)
    if any(outcome.status != "ok" for outcome in outcomes.values()):
        raise typer.Exit(1)

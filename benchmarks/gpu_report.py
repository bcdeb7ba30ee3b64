"""Run the GPU tests and the benchmarks, most valuable first, with no network.

python -m benchmarks.gpu_report [PART ...] [--results FOLDER]

The folder gets three files for each GPU: its measurements, a log, and a report.
"""

import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from . import records, report
from .cases import PARTS

SECONDS_IN_ALL = 24 * 60
SECONDS_PER_PART = 450
_SECONDS_TO_STOP = 15
_TESTS = {
    "test-ops": ["tests/ops"],
    "test-models": ["tests/nn", "tests/dropin", "tests/checkpoints", "tests/test_generation.py"],
}
NAMES = ("first", *_TESTS, *PARTS)


class Step(NamedTuple):
    name: str
    module: list[str]  # and its arguments
    seconds: float = math.inf  # so that a hang leaves time for the rest of its part


def plan(parts: list[str], results: Path, toy: bool) -> list[list[Step]]:
    """The steps of each part. With none named, peers that compile wait until every case has the others' times."""

    def tests(name: str, *selection: str, seconds: float = math.inf) -> Step:
        options = (
            ["-k", "named or names_the_way"] if toy else ["-n", "logical", "--maxprocesses=16", "--dist=worksteal"]
        )
        return Step(name, ["pytest", "-q", "--tb=short", "-m", "not hub and not slow", *selection, *options], seconds)

    def suite(name: str, *arguments: str) -> Step:
        return Step(name, ["benchmarks.suite", *arguments, f"--results={results}", *["--toy"] * toy])

    steps = {name: [tests(name, *selection)] for name, selection in _TESTS.items()}
    steps |= {name: [suite(name, name)] for name in PARTS}
    steps["first"] = [
        Step("every kernel's values", ["tritonformer", "check", *["rotary"] * toy], 180),
        tests("CUDA graphs", "tests/nn/test_replay.py", seconds=90),
        suite("headline timings", "headline", "--quick"),
        suite("headline timings of the peers that compile", "headline"),
    ]
    if parts:
        return [steps[part] for part in parts]
    quick = [suite("timings of the peers that do not compile", "--quick")]
    return [steps["first"], steps["test-ops"], quick, steps["test-models"], [suite("timings of the other peers")]]


def run(step: Step, log: Path, deadline: float) -> str:
    seconds = min(step.seconds, deadline - time.monotonic())
    if seconds <= 0:
        return "not reached"
    with log.open("a", encoding="utf-8") as file:
        print(f"\n=== {step.name}: {records.stamp()}", file=file, flush=True)
        command = [sys.executable, "-m", *step.module]
        process = subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, start_new_session=True)
        try:
            return "passed" if process.wait(seconds) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            return "cut short"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGINT)  # pytest then still prints what has failed so far
                try:
                    process.wait(_SECONDS_TO_STOP)
                except subprocess.TimeoutExpired:
                    os.killpg(process.pid, signal.SIGKILL)


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(NAMES)}; all by default.")] = None,
    toy: Annotated[bool, typer.Option(help="Tiny sizes and a few tests, to check this tool without a GPU.")] = False,
    results: Annotated[Path, typer.Option(help="The folder for the three files.")] = records.RESULTS,
    seconds: Annotated[
        float, typer.Option(help="The limit for each part, but for the last of a whole run.")
    ] = SECONDS_PER_PART,
) -> None:
    records.check_options(parts or [], NAMES, toy, results)
    log, end, outcomes = records.file_for(results, ".log"), time.monotonic() + SECONDS_IN_ALL, []
    planned = plan(parts or [], results, toy)
    for steps in planned:
        deadline = end if not parts and steps is planned[-1] else min(time.monotonic() + seconds, end)
        for step in steps:
            started = time.monotonic()
            outcomes.append(run(step, log, deadline))
            line = f"{step.name}: {outcomes[-1]}, in {time.monotonic() - started:.0f} s"
            print(line, flush=True)
            with log.open("a", encoding="utf-8") as file:
                print(f"=== {line}", file=file)
    page = records.file_for(results, ".md")
    page.write_text(report.tables(records.read(records.file_for(results))) + "\n", encoding="utf-8")
    print(f"The report is {page}, and the log {log}.")
    raise typer.Exit(any(outcome != "passed" for outcome in outcomes))


if __name__ == "__main__":
    typer.run(main)

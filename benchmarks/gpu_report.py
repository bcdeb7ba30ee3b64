"""Run the GPU tests and the benchmarks, with no network, in parts of under eight minutes.

python -m benchmarks.gpu_report [PART ...]

Results are written as they come. Run again at the same commit, a part takes up the cases that it did not reach.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from . import records
from .cases import PARTS
from .timing import DEVICE

TEST_PARTS = {
    "test-attention": ["tests/ops/test_attention.py"],
    "test-ops": ["tests/ops", "--ignore", "tests/ops/test_attention.py"],
    "test-models": ["tests/nn", "tests/dropin", "tests/checkpoints", "tests/test_generation.py"],
}
SECONDS_PER_PART = 450
_SECONDS_TO_STOP = 20


def _run(command: list[str], log: Path, seconds: float) -> str:
    with log.open("w", encoding="utf-8") as file:
        print(records.stamp(), file=file, flush=True)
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
    parts: Annotated[
        list[str] | None, typer.Argument(help=f"Of {', '.join([*TEST_PARTS, *PARTS])}; all by default.")
    ] = None,
    toy: Annotated[bool, typer.Option(help="Tiny sizes and a few tests, to check this tool without a GPU.")] = False,
    results: Path = records.RESULTS,
    seconds: Annotated[float, typer.Option(help="The limit for each part.")] = SECONDS_PER_PART,
) -> None:
    if DEVICE != "cuda" and not toy:
        raise typer.BadParameter("there is no GPU here; `make bench` prints the counts that hold without one")
    if toy and results == records.RESULTS:
        raise typer.BadParameter("--toy needs --results, to keep its numbers apart from real ones")
    parts = parts or [*TEST_PARTS, *PARTS]
    if unknown := set(parts) - {*TEST_PARTS, *PARTS}:
        raise typer.BadParameter(f"there is no part named {unknown.pop()}")

    outcomes = []
    for part in parts:
        if part in TEST_PARTS:
            selection = ["-k", "named"] if toy else ["-n", str(min(os.cpu_count() or 1, 8))]
            arguments = [*TEST_PARTS[part], "-m", "not hub", "--tb=short", *selection]
        else:
            arguments = [
                "benchmarks/suite.py",
                "--part",
                part,
                f"--results={results}",
                "--resume",
                *(["--toy"] if toy else []),
            ]
        log = records.file_for(results, f".{part}.log")
        outcomes.append(_run([sys.executable, "-m", "pytest", "-v", *arguments], log, seconds))
        print(f"{part}: {outcomes[-1]}; see {log}", flush=True)
    raise typer.Exit(any(outcome != "passed" for outcome in outcomes))


if __name__ == "__main__":
    typer.run(main)

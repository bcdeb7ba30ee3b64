"""Time every peer of every case, and exit 1 if one was wrong or crashed.

python -m benchmarks.suite [PART ...]

What was measured on the same code stays, and what failed is tried again.
"""

import multiprocessing
import os
import traceback
from functools import cache
from pathlib import Path
from typing import Annotated

import torch

if __name__ == "__main__" and not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

import typer

import tritonformer as tf

from . import records, timing
from .cases import OURS, PARTS, Case, cases_of
from .measure import measure, outcome_of
from .records import PENDING, Record


def _compiles(peer: str) -> bool:
    return "compile" in peer or peer.startswith("FlexAttention")


def _rows_of(case: Case, path: Path) -> dict[str, Record]:
    return {row["peer"]: row for row in records.current(path) if row["case"] == case.name}


def run_case(case: Case, path: Path, toy: bool, quick: bool) -> None:
    """Measures the peers that are still pending."""
    build = cache(case.build)
    common = {"case": case.name, "series": case.series, "length": case.length, "target": case.target, "toy": toy}

    def store(peer: str, outcome: Record) -> None:
        records.store(path, common | records.stamp() | {"peer": peer} | outcome)

    def next_peer() -> str | None:
        rows = _rows_of(case, path)
        pending = [peer for peer, row in rows.items() if row["status"] == PENDING] if rows else [OURS]
        return next((peer for peer in pending if not (quick and _compiles(peer))), None)

    torch.manual_seed(0)
    while peer := next_peer():
        store(peer, {"status": "crashed", "reason": "the process died or hung"})  # unless it lives to say otherwise
        try:
            for other in [other for other in build().peers if other not in _rows_of(case, path)]:
                store(other, {"status": PENDING})
            with tf.backend("triton"):
                outcome = measure(case, build(), peer, toy)
        except KeyboardInterrupt:
            store(peer, {"status": PENDING})
            raise
        except Exception as error:
            outcome = outcome_of(error)
            if records.is_failure({"peer": peer} | outcome):
                traceback.print_exc()
        store(peer, outcome)
        print(f"{case.name}: {peer}: {outcome['status']}", flush=True)
        timing.synchronize()  # ends this process if a fault has spoilt its CUDA context
    if build.cache_info().currsize:
        torch.compiler.reset()


def _run_parts(parts: list[str], path: Path, toy: bool, quick: bool) -> None:
    for case in cases_of(parts, toy):
        run_case(case, path, toy, quick)


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(PARTS)}; all by default.")] = None,
    toy: Annotated[bool, typer.Option(help="Tiny sizes, to check this tool without a GPU.")] = False,
    quick: Annotated[bool, typer.Option(help="Leave the peers that compile for a later run.")] = False,
    results: Path = records.RESULTS,
) -> None:
    parts = parts or list(PARTS)
    records.check_options(parts, PARTS, toy, results)
    path, names = records.file_for(results), {case.name for case in cases_of(parts, toy)}

    def failures() -> list[Record]:
        return [row for row in records.current(path) if row["case"] in names and records.is_failure(row)]

    for row in failures():
        if not (quick and _compiles(row["peer"])):
            records.store(path, row | {"status": PENDING})
    while True:  # a peer may take the process down with it, and the next process goes on from there
        before = records.read(path)
        worker = multiprocessing.get_context("spawn").Process(target=_run_parts, args=(parts, path, toy, quick))
        worker.start()
        worker.join()
        if worker.exitcode == 0 or records.read(path) == before:
            break
    for row in failures():
        print(f"FAILED: {row['case']}: {row['peer']}: {row['status']}: {row['reason']}")
    raise typer.Exit(1 if worker.exitcode or failures() else 0)


if __name__ == "__main__":
    typer.run(main)

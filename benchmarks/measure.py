"""Check one peer's result, and then time it."""

import gc
import statistics

import torch

from . import timing
from .cases import Case, Problem
from .cases.case import NotInstalled
from .records import Record

LARGEST_ERROR = 0.03  # of the result's norm: a few roundings to bfloat16
SECONDS_PER_PEER = 0.2
_SDPA_REFUSALS = ("No available kernel", "No viable backend")


def _allocated() -> int:
    gc.collect()
    return torch.cuda.memory_allocated() if timing.DEVICE == "cuda" else 0


def measure(case: Case, problem: Problem, peer: str, toy: bool) -> Record:
    timing.flush_l2()  # its buffer is no peer's memory
    before = _allocated()
    run = problem.peers[peer]()
    result, unchecked = run(), _allocated()
    error = problem.error(result)
    before += _allocated() - unchecked  # nor is the expected result, which is kept
    del result
    if not error <= LARGEST_ERROR:
        return {"status": "wrong", "reason": f"relative error {error:.2g}"}

    if timing.DEVICE == "cuda":
        run()  # torch.compile's CUDA graphs are recorded on a later call
        torch.cuda.reset_peak_memory_stats()
    timed = timing.without_host_time(run) if case.graphed else run
    times = timing.device_seconds(timed, 1) * 2 if toy else timing.sample_seconds(timed, SECONDS_PER_PEER)
    peak = torch.cuda.max_memory_allocated() - before if timing.DEVICE == "cuda" else 0
    low, median, high = statistics.quantiles(times, method="inclusive")
    host = times[0] if toy else timing.host_seconds(run, min(len(times) - 2, 20))
    return {
        "status": "ok",
        # Flushing lets the host run ahead, but a call that keeps it busy for longer is no faster than that.
        "median": median if case.graphed else max(median, host),
        "spread": high - low,
        "host": host,
        "peak_bytes": peak,
        "flops": problem.flops,
        "bytes": problem.bytes_moved,
        "ceilings": timing.ceilings(),
    }


def outcome_of(error: Exception) -> Record:
    """Only the known ways of declining are excused."""
    status = "crashed"
    if isinstance(error, NotInstalled):
        status = "not installed"
    elif isinstance(error, torch.OutOfMemoryError):
        status = "out of memory"
    elif isinstance(error, NotImplementedError) or str(error).startswith(_SDPA_REFUSALS):
        status = "refused"
    return {"status": status, "reason": f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0][:200]}

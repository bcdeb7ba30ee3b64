"""Timing on a GPU, whose work finishes after the call that queues it returns."""

import statistics
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from tritonformer.generation import capture
from tritonformer.ops.backends import kernels_take_cpu_tensors

DEVICE = "cuda" if torch.cuda.is_available() and not kernels_take_cpu_tensors() else "cpu"
ROUND_SECONDS = 0.01


def settled_clock() -> float:
    """The time once the device has finished all that it was given."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds_of(run: Callable[[], Any], calls: int = 1) -> float:
    start = settled_clock()
    for _ in range(calls):
        run()
    return (settled_clock() - start) / calls


def calls_per_round(seconds_per_call: float) -> int:
    """Enough back to back that waiting for the device at either end does not count."""
    return max(1, min(int(ROUND_SECONDS / seconds_per_call), 500))


def median_seconds(run: Callable[[], Any], rounds: int = 5) -> float:
    calls = calls_per_round(seconds_of(run))
    return statistics.median(seconds_of(run, calls) for _ in range(rounds))


def host_seconds(run: Callable[[], Any], rounds: int) -> float:
    """How long a call takes to return when the device's queue is empty."""
    times = []
    for _ in range(rounds):
        start = settled_clock()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def without_host_time(run: Callable[[], Any]) -> Callable[[], Any]:
    """`run`, which must have run before, as a CUDA graph."""
    return capture(run, torch.device(DEVICE)) if DEVICE == "cuda" else run


@cache
def ceilings() -> dict[str, float]:
    """What this card reaches in a large matrix product and in a copy."""
    side = 8192 if DEVICE == "cuda" else 64
    a, b = (torch.randn(side, side, device=DEVICE, dtype=torch.bfloat16) for _ in range(2))
    source = a.repeat(4, 1)
    target = torch.empty_like(source)
    return {
        "flops": 2 * side**3 / median_seconds(lambda: a @ b),
        "bytes": 2 * source.nbytes / median_seconds(lambda: target.copy_(source)),
    }

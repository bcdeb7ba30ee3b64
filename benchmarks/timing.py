"""Timing on a GPU, whose work finishes after the call that queues it returns."""

import statistics
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from tritonformer.ops.backends import kernels_take_cpu_tensors

DEVICE = "cuda" if torch.cuda.is_available() and not kernels_take_cpu_tensors() else "cpu"


class _HostEvent:
    """Stands in for a CUDA event in toy runs."""

    def record(self) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end: "_HostEvent") -> float:
        return (end.seconds - self.seconds) * 1e3


def _event() -> Any:
    return torch.cuda.Event(enable_timing=True) if DEVICE == "cuda" else _HostEvent()


def synchronize() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


@cache
def _larger_than_l2() -> torch.Tensor:
    size = torch.cuda.get_device_properties(DEVICE).L2_cache_size if DEVICE == "cuda" else 1
    return torch.zeros(size, dtype=torch.float32, device=DEVICE)  # four times its bytes


def flush_l2() -> None:
    """By reading. Writing would leave dirty lines, and the next kernel would pay to write them back."""
    _larger_than_l2().sum()


def device_seconds(run: Callable[[], Any], calls: int) -> list[float]:
    """The time of each of `calls`, from a cold L2."""
    spans = [(_event(), _event()) for _ in range(calls)]
    for start, end in spans:
        flush_l2()
        start.record()
        run()
        end.record()
    synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in spans]


def sample_seconds(run: Callable[[], Any], budget: float) -> list[float]:
    """Times of about as many calls as fit in `budget` seconds, and of at least three."""
    (first,) = device_seconds(run, 1)
    return device_seconds(run, max(3, min(int(budget / first), 200)))


def median_seconds(run: Callable[[], Any], budget: float = 0.05) -> float:
    return statistics.median(sample_seconds(run, budget))


def host_seconds(run: Callable[[], Any], calls: int) -> float:
    """How long a call takes to return when the device's queue is empty."""
    times = []
    for _ in range(calls):
        synchronize()
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def without_host_time(run: Callable[[], Any]) -> Callable[[], Any]:
    """`run` as a CUDA graph. It must have run before in the present state, or torch.compile would compile again."""
    if DEVICE != "cuda":
        return run
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        run()
    return graph.replay


@cache
def ceilings() -> dict[str, float]:
    """What this card reaches in a large matrix product and in a copy."""
    side = 8192 if DEVICE == "cuda" else 64
    a, b = (torch.randn(side, side, device=DEVICE, dtype=torch.bfloat16) for _ in range(2))
    source = a.repeat(4, 1)
    target = torch.empty_like(source)
    a @ b  # the first product also starts cuBLAS
    return {
        "flops": 2 * side**3 / median_seconds(lambda: a @ b),
        "bytes": 2 * source.nbytes / median_seconds(lambda: target.copy_(source)),
    }

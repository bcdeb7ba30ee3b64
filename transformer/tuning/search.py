"""The search for one table entry. Every shape runs in a child process, since a bad one may crash or hang it."""

from collections.abc import Callable
from typing import Any

import torch
from triton.testing import do_bench

from ..accuracy.isolation import run_isolated
from ..accuracy.workloads import Maker, workloads_of
from ..kernels.configs import Tiles, tiles_overridden
from ..ops.backends import backend

NOISE = 0.02  # a new shape must win by more than this
Table = dict[str, Tiles]


def seconds_of(run: Callable[[], Any]) -> float:
    """The median, each call from a cold L2."""
    return do_bench(run, warmup=10, rep=50, return_mode="median") / 1e3


def is_right(key: str, table: Table, device: torch.device) -> bool:
    """On each of the entry's calls, the last of which needs the most shared memory."""
    torch.manual_seed(0)
    with tiles_overridden(table), backend("triton"):
        calls = (workload(Maker(device)) for workload in workloads_of(key).values())
        return all(verdict.passed for call in calls for verdict in call.verdicts().values())


def time_of(key: str, table: Table, device: torch.device) -> float:
    call = next(iter(workloads_of(key).values()))(Maker(device, large=device.type == "cuda"))
    with tiles_overridden(table), backend("triton"):
        return seconds_of(call.run)


def search(key: str, shapes: list[Tiles], table: Table, device: torch.device, seconds: float) -> dict[Tiles, float]:
    """The time of each shape that gives right values. Those not checked within `seconds` are left out."""
    jobs = {shape: (key, table | {key: shape}, device) for shape in shapes}
    # Checking compiles, which takes most of the time and many cores. Timing needs the GPU to itself.
    right = {shape: jobs[shape] for shape, result in run_isolated(is_right, jobs, device, seconds) if result is True}
    times = run_isolated(time_of, right, device, most_workers=1)
    return {shape: result for shape, result in times if isinstance(result, float)}


def winner(times: dict[Tiles, float], current: Tiles) -> Tiles:
    return min(times, key=lambda shape: times[shape] * (1 - NOISE if shape == current else 1))

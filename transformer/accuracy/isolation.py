"""Running kernels in child processes, so that one that crashes or hangs costs only its own result."""

import math
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, wait
from typing import Any, NamedTuple, TypeVar

import torch

Key = TypeVar("Key")

LONGEST_JOB = 300  # seconds
_GPU_BYTES_PER_WORKER = 3 * 2**29  # mostly its CUDA context
_has_crashed = False


class Crash(NamedTuple):
    reason: str


def _attempt(function: Callable[..., Any], arguments: tuple[Any, ...], deadline: float) -> Any:
    """None if it is too late, or after an earlier crash in this worker, which may have spoilt its CUDA context."""
    global _has_crashed
    if _has_crashed or time.time() > deadline:
        return None
    try:
        return function(*arguments)
    except Exception as error:
        _has_crashed = type(error).__name__ != "OutOfResources"  # Triton refuses such a kernel before it runs
        return Crash(f"{type(error).__name__}: {error}".partition("\n")[0])


def run_isolated(
    function: Callable[..., Any],
    jobs: dict[Key, tuple[Any, ...]],
    device: torch.device,
    seconds: float = math.inf,
    most_workers: int = 16,
) -> Iterator[tuple[Key, Any]]:
    """Each job's key, with its result or a Crash. No job starts after `seconds`. Each core gets a process."""
    deadline, left = time.time() + seconds, list(jobs)
    if device.type == "cuda":
        most_workers = min(most_workers, torch.cuda.mem_get_info(device)[0] // _GPU_BYTES_PER_WORKER)
    while left and time.time() < deadline:
        workers = max(1, min(len(os.sched_getaffinity(0)), len(left), most_workers))
        others = set(multiprocessing.active_children())
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,))
        try:
            futures, left = {key: pool.submit(_attempt, function, jobs[key], deadline) for key in left}, []
            is_broken = False
            for key, future in futures.items():
                if not is_broken and not wait([future], LONGEST_JOB).done:
                    is_broken = True
                    yield key, Crash(f"it did not end within {LONGEST_JOB} seconds")
                elif not is_broken and isinstance(future.exception(), BrokenExecutor):
                    # Any job that was running may have killed its process. Alone, the first shows whether it did.
                    is_broken = True
                    if workers == 1:
                        yield key, Crash("its process died")
                    else:
                        left.append(key)
                        most_workers = 1
                elif future.done() and not future.exception() and future.result() is not None:
                    yield key, future.result()
                else:
                    left.append(key)
        finally:
            for child in set(multiprocessing.active_children()) - others:
                child.kill()
            pool.shutdown(cancel_futures=True)

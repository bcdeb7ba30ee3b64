"""Search for faster tile shapes on this GPU, and write them to its table.

python -m benchmarks.tune [KEY_PREFIX ...] [--seconds 400]
"""

import itertools
import json
import math
import os
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import Annotated

import torch

if __name__ == "__main__" and not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

import triton
import typer

from tritonformer.accuracy.workloads import Maker, workloads_of
from tritonformer.kernels import configs

from . import timing
from .offline import TARGETS, Target, tiles_overridden
from .offline.compilers import Compilers, compile_workload
from .timing import DEVICE

_CHOICES: dict[str, dict[str, tuple[int, ...]]] = {
    "attention": {"rows": (16, 32, 64, 128), "cols": (32, 64, 128), "warps": (4, 8), "stages": (1, 2, 3, 4)},
    "norm_forward": {"rows": (1, 2, 4, 8), "warps": (2, 4, 8, 16)},
    "norm_backward": {"rows": (1, 2, 4), "warps": (4, 8, 16), "stages": (1, 2, 3), "programs_per_sm": (1, 2, 3, 4, 8)},
    "cross_entropy_rows": {"cols": (1024, 2048, 4096, 8192, 16384), "warps": (4, 8, 16)},
    "": {
        "rows": (16, 64, 128, 256),
        "cols": (32, 64, 128, 256),
        "depth": (32, 64, 128, 256),
        "warps": (4, 8),
        "stages": (2, 3, 4, 5),
    },
}
Shape = tuple[int, ...]


def candidates(key: str, current: Shape) -> list[Shape]:
    """Every shape that the kernel allows, the nearest to the current one first."""
    choices = next(choices for prefix, choices in _CHOICES.items() if key.startswith(prefix))
    axes = [choices.get(field, (value,)) for field, value in configs.Tiles(*current)._asdict().items()]
    shapes = [shape for shape in itertools.product(*axes) if shape != configs.Tiles(*current)]
    if key.startswith("attention_bias_gradient"):
        shapes = [shape for shape in shapes if shape[0] >= shape[1]]  # its diagonals advance by whole key tiles
    return sorted(
        shapes,
        key=lambda shape: sum(
            abs(math.log2(new / old)) for new, old in zip(shape, configs.Tiles(*current), strict=True) if old
        ),
    )


class Tuner:
    def __init__(self, pool: Executor, toy: bool) -> None:
        self.pool, self.toy, self.maker = pool, toy, Maker(DEVICE, large=not toy)
        self.gpu = configs.gpu_of(torch.device(DEVICE))
        self.target = TARGETS["sm_90"]
        if DEVICE == "cuda":
            driver = triton.runtime.driver.active
            shared = driver.utils.get_device_properties(torch.cuda.current_device())["max_shared_mem"]
            self.target = Target(driver.get_current_target(), self.gpu.num_sms, shared)

    def viable(self, key: str, shapes: list[Shape], deadline: float) -> Iterator[Shape]:
        """Those of `shapes` that compile soundly, fit, and spill no more than the first. No others reach the GPU."""
        jobs = {
            shape: [
                self.pool.submit(compile_workload, self.target, name, {key: configs.Tiles(*shape)})
                for name in workloads_of(key)
            ]
            for shape in shapes
        }
        spill_limit = None
        for shape, futures in jobs.items():
            if time.monotonic() > deadline:
                for future in futures:
                    future.cancel()
            elif not any(future.exception() for future in futures):
                kernels = futures[0].result()
                spilled = max(kernel.spilled_bytes for kernel in kernels if kernel.name == key.partition("/")[0])
                spill_limit = spilled if spill_limit is None else spill_limit
                if spilled <= spill_limit:
                    yield shape

    def search(self, key: str, deadline: float, limit: int) -> dict[Shape, float]:
        """The seconds that the workload takes with each shape that gives right results."""
        current = tuple(configs.table_of(self.gpu.architecture)[key])
        workload = next(iter(workloads_of(key).values()))
        timed, checked, times = workload(self.maker), workload(Maker(self.maker.device)), {}
        for shape in self.viable(key, [current, *candidates(key, current)[:limit]], deadline):
            with tiles_overridden({key: configs.Tiles(*shape)}):
                if all(verdict.passed for verdict in checked.verdicts().values()):
                    timed.run()
                    times[shape] = timing.median_seconds(timing.without_host_time(timed.run), 0 if self.toy else 0.05)
        return times


def record(path: Path, key: str, shape: Shape) -> None:
    table = (json.loads(path.read_bytes()) if path.exists() else {}) | {key: list(shape)}
    draft = path.with_suffix(".draft")
    draft.write_text(
        "{\n" + ",\n".join(f'  "{name}": {entry}' for name, entry in table.items()) + "\n}\n", encoding="utf-8"
    )
    draft.replace(path)


def main(
    prefixes: Annotated[
        list[str] | None, typer.Argument(help="Keys of kernels/tables/portable.json, or their starts.")
    ] = None,
    seconds: Annotated[float, typer.Option(help="The budget, shared equally among the keys.")] = 400,
    most: Annotated[int, typer.Option(min=1, help="Candidates to try for each key.")] = 24,
    toy: Annotated[bool, typer.Option(help="Small sizes, to check this tool without a GPU.")] = False,
    tables: Annotated[Path | None, typer.Option(help="The folder to write to; kernels/tables by default.")] = None,
) -> None:
    if (configs.INTERPRETING and not toy) or (toy and tables is None):
        raise typer.BadParameter("tuning needs a GPU; without one, give --toy and a scratch folder as --tables")
    wanted = tuple(
        prefixes or [f"attention_{kernel}/half/{size}" for size in (64, 128) for kernel in ("forward", "dq", "dkdv")]
    )
    keys = [key for key in configs.table_of("portable") if key.startswith(wanted)]
    if not keys:
        raise typer.BadParameter(f"no key of the tile tables starts with {' or '.join(wanted)}")

    end = time.monotonic() + seconds
    with Compilers() as pool:
        tuner = Tuner(pool, toy)
        for index, key in enumerate(keys):
            current = tuple(configs.table_of(tuner.gpu.architecture)[key])
            times = tuner.search(key, time.monotonic() + (end - time.monotonic()) / (len(keys) - index), most)
            if not times:
                print(f"{key}: no shape was timed", flush=True)
                continue
            # A new shape must win by more than the noise.
            best = min(times, key=lambda shape: times[shape] * (0.99 if shape == current else 1))
            gain = f", {times[current] / times[best]:.2f}× the speed of {list(current)}" if current in times else ""
            print(f"{key}: {list(best)} of {len(times)} timed{gain}", flush=True)
            record((tables or configs.TABLES) / f"{tuner.gpu.architecture}.json", key, best)


if __name__ == "__main__":
    typer.run(main)

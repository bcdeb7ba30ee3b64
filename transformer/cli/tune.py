"""tritonformer tune"""

import time
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.table import Table

from .runtime import Backend, prepare_device

# The portable kernels come first, so that the Hopper kernels have to beat them at their best.
_KERNELS = ("forward", "dq", "dkdv", "decode", "hopper_forward", "hopper_backward")
_DEFAULT_KEYS = [f"attention_{kernel}/half/{size}" for kernel in _KERNELS for size in (64, 128)]


def _gpu() -> torch.device:
    if not torch.cuda.is_available() or prepare_device(Backend.triton).type != "cuda":
        raise ValueError("tuning needs a GPU, and TRITON_INTERPRET unset")
    return torch.device("cuda")


def _print_summary(console: Console, table: dict, device: torch.device) -> None:
    from ..accuracy.isolation import Crash, run_isolated
    from ..tuning.summary import CASES, seconds_beside_sdpa

    jobs = {name: (case, table, device) for name, case in CASES.items()}
    summary = Table("bfloat16; both passes, but for decoding", "ours, ms", "SDPA, ms", "speed-up")
    for name, result in run_isolated(seconds_beside_sdpa, jobs, device, most_workers=1):
        if isinstance(result, Crash):
            console.print(f"{name}: {result.reason}")
        else:
            summary.add_row(name, *(f"{seconds * 1e3:.3f}" for seconds in result), f"{result[1] / result[0]:.2f}×")
    console.print(summary)


def tune(
    only: Annotated[
        list[str] | None,
        typer.Argument(help="Keys of the tile tables, or their starts. By default, plain attention's."),
    ] = None,
    seconds: Annotated[float, typer.Option(min=1, help="Roughly how long to search, shared among the keys.")] = 600,
    most: Annotated[int, typer.Option(min=2, help="Shapes to try for each key.")] = 24,
    tables: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="Write to a checkout's kernels/tables instead.")
    ] = None,
) -> None:
    """Time tile shapes and implementations on this GPU, check their values, and keep the fastest for later runs."""
    device, console = _gpu(), Console(markup=False, highlight=False, soft_wrap=True)
    from ..kernels import configs, tile_tables, tuned_tiles  # these import Triton
    from ..kernels.attention.selection import has_hopper_kernels
    from ..tuning.search import search, winner

    gpu = configs.gpu_of(device)
    shipped, path = tile_tables.table_of(gpu.architecture), tuned_tiles.tuned_path(gpu.name)
    known = [key for key in shipped if "hopper" not in key or has_hopper_kernels(device)]
    if unknown := [start for start in only or () if not any(key.startswith(start) for key in known)]:
        kernels = ", ".join(dict.fromkeys(key.partition("/")[0] for key in known))
        raise ValueError(f"no key of the tile tables starts with {unknown[0]!r}; they start with {kernels}")
    keys = sorted(
        (key for key in known if key.startswith(tuple(only or _DEFAULT_KEYS))), key=lambda key: "hopper" in key
    )

    tuned, end = tuned_tiles.read_tuned(path, shipped), time.monotonic() + seconds
    for index, key in enumerate(keys):
        current = (shipped | tuned)[key]
        shapes = list(dict.fromkeys((current, *tuned_tiles.candidates(key, shipped[key]))))[:most]
        times = search(key, shapes, shipped | tuned, device, (end - time.monotonic()) / (len(keys) - index))
        if not times:
            console.print(f"{key}: no shape was checked and timed, so it stays as it was")
            continue
        best = tuned[key] = winner(times, current)
        choice = "the portable kernels" if best == tile_tables.NO_TILES else str(list(best))
        gain = f"{times[current] / times[best]:.2f}× as fast as before" if current in times else "the old shape failed"
        console.print(f"{key}: {choice}, of {len(times)} timed; {gain}")
        if tables is None:
            tuned_tiles.write_tuned(path, tuned)  # after each key, so that stopping loses little
        else:
            tile_tables.record(tables / f"{gpu.architecture}.json", key, best)
    if tuned and tables is None:
        console.print(f"The choices are in {path}. Delete it to go back to the shipped ones.")
    _print_summary(console, shipped | tuned, device)

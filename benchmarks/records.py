"""Results on disk: a file for each GPU, with a line of JSON for each measurement, written as it is made."""

import hashlib
import json
import os
import re
import subprocess
from collections.abc import Collection
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import typer

from .timing import DEVICE

RESULTS = Path(__file__).parent / "results"
OURS = "tritonformer"
PENDING = "not reached"
Record = dict[str, Any]


def is_failure(record: Record) -> bool:
    """Another package may decline a case, but ours may not."""
    excused = () if record["peer"] == OURS else ("refused", "not installed", "out of memory")
    return record["status"] not in ("ok", PENDING, *excused)


def check_options(parts: list[str], known: Collection[str], toy: bool, folder: Path) -> None:
    if DEVICE != "cuda" and not toy:
        raise typer.BadParameter("there is no GPU here; `make bench` prints the counts that hold without one")
    if toy and folder == RESULTS:
        raise typer.BadParameter("--toy needs --results, to keep its numbers apart from real ones")
    if unknown := set(parts) - set(known):
        raise typer.BadParameter(f"there is no part named {unknown.pop()}")


def _commit() -> str:
    """With a digest of the code, if git cannot vouch for it. COMMIT names a copy that lacks its history."""
    root, folders = RESULTS.parents[1], ("kernels", "transformer", "benchmarks")
    # New results and figures do not make the code dirty.
    command = f"git rev-parse --short HEAD && git status --porcelain {' '.join(folders)} :^benchmarks/results"
    lines = subprocess.run(command, shell=True, cwd=root, capture_output=True, text=True).stdout.splitlines()
    if len(lines) == 1:
        return lines[0]
    files = sorted(path for folder in folders for kind in ("py", "json") for path in (root / folder).rglob(f"*.{kind}"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:7]
    return f"{lines[0] if lines else os.environ.get('COMMIT', 'unknown')}+{digest}"


@cache
def stamp() -> dict[str, str]:
    gpu = torch.cuda.get_device_name() if DEVICE == "cuda" else "no GPU"
    return {"gpu": gpu, "commit": _commit(), **{name: version(name) for name in ("torch", "triton", "transformers")}}


def file_for(folder: Path, suffix: str = ".jsonl") -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder / (re.sub(r"\W+", "-", stamp()["gpu"]).lower() + suffix)


def read(path: Path) -> list[Record]:
    lines = path.read_text(encoding="utf-8-sig").splitlines() if path.exists() else []
    return [json.loads(line) for line in lines if line.strip()]


def current(path: Path) -> list[Record]:
    """The measurements of this very code."""
    return [record for record in read(path) if stamp().items() <= record.items()]


def store(path: Path, record: Record) -> None:
    """Replaces an earlier measurement of the same case and peer."""
    rows = {(row["case"], row["peer"]): row for row in (*read(path), record)}
    draft = path.with_suffix(".draft")
    draft.write_text("".join(json.dumps(each) + "\n" for each in rows.values()), encoding="utf-8")
    draft.replace(path)

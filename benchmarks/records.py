"""Results on disk: a file for each GPU, with a line of JSON for each measurement, written as it is made."""

import json
import os
import re
import subprocess
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from .timing import DEVICE

RESULTS = Path(__file__).parent / "results"
Record = dict[str, Any]


def _commit() -> str:
    """A copy of the tree may lack its history; COMMIT then names it."""
    # New results and figures do not make the code dirty.
    command = "git rev-parse --short HEAD && git status --porcelain kernels transformer benchmarks :^benchmarks/results"
    lines = subprocess.run(
        command, shell=True, cwd=RESULTS.parents[1], capture_output=True, text=True
    ).stdout.splitlines()
    return os.environ.get("COMMIT") or (lines[0] + "-dirty" * (len(lines) > 1) if lines else "unknown")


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


def store(path: Path, record: Record) -> None:
    """Replaces an earlier measurement of the same case and peer."""
    kept = [old for old in read(path) if (old["case"], old["peer"]) != (record["case"], record["peer"])]
    draft = path.with_suffix(".draft")
    draft.write_text("".join(json.dumps(each) + "\n" for each in (*kept, record)), encoding="utf-8")
    draft.replace(path)

"""The shipped tile shapes: tables/<architecture>.json, with tables/portable.json for whatever that leaves out.

A key reads kernel/variant/size, and serves every size up to its own.
"""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

TABLES = Path(__file__).parent / "tables"


class Tiles(NamedTuple):
    """A program's block of rows × cols, the depth of one step of a product, and Triton's launch options."""

    rows: int
    cols: int
    depth: int
    warps: int
    stages: int
    programs_per_sm: int = 1  # how many should be resident together


NO_TILES = Tiles(0, 0, 0, 0, 0)  # in place of a Hopper kernel's, where a timing has preferred the portable ones


def _read(path: Path) -> dict[str, list[int]]:
    return json.loads(path.read_bytes()) if path.exists() else {}


@cache
def table_of(architecture: str) -> dict[str, Tiles]:
    table = _read(TABLES / "portable.json") | _read(TABLES / f"{architecture}.json")
    return {key: Tiles(*shape) for key, shape in table.items()}


@cache
def table_key(kernel: str, variant: str, size: int) -> str:
    """The key with the smallest size that is at least `size`, or else the largest."""
    prefix = f"{kernel}/{variant}/"
    keys = table_of("sm_90")  # which alone has the Hopper kernels' too
    sizes = sorted(int(key.removeprefix(prefix)) for key in keys if key.startswith(prefix))
    return prefix + str(next((bound for bound in sizes if bound >= size), sizes[-1]))


def record(path: Path, key: str, tiles: Tiles) -> None:
    entries = (f'  "{name}": {shape}' for name, shape in (_read(path) | {key: list(tiles)}).items())
    draft = path.with_suffix(".draft")
    draft.write_text("{\n" + ",\n".join(entries) + "\n}\n", encoding="utf-8")
    draft.replace(path)

"""The tile shapes that `tritonformer tune` may choose, and the file in which it keeps them for a GPU."""

import hashlib
import itertools
import json
import math
import os
import re
import warnings
from functools import cache
from pathlib import Path

import triton

from .tile_tables import NO_TILES, Tiles

# By the start of a table key. The first that matches applies.
_CHOICES: dict[str, dict[str, tuple[int, ...]]] = {
    "attention_hopper_forward": {"cols": (64, 128), "stages": (2, 3, 4)},
    "attention_hopper_backward": {"stages": (2, 3, 4)},
    "attention": {"rows": (16, 32, 64, 128), "cols": (32, 64, 128), "warps": (4, 8), "stages": (1, 2, 3, 4)},
    "norm_forward": {"rows": (1, 2, 4, 8), "warps": (2, 4, 8, 16)},
    "norm_backward": {"rows": (1, 2, 4), "warps": (4, 8, 16), "stages": (1, 2, 3), "programs_per_sm": (1, 2, 3, 4, 8)},
    "cross_entropy_rows": {"cols": (1024, 2048, 4096, 8192, 16384), "warps": (4, 8, 16)},
    "": {
        "rows": (16, 64, 128, 256), "cols": (32, 64, 128, 256), "depth": (32, 64, 128, 256), "warps": (4, 8),
        "stages": (2, 3, 4, 5),
    },
}


def candidates(key: str, shipped: Tiles) -> list[Tiles]:
    """The shipped shape, and then every other that the kernel allows, the nearest first."""
    choices = next(choices for prefix, choices in _CHOICES.items() if key.startswith(prefix))
    axes = [dict.fromkeys((value, *choices.get(field, ()))) for field, value in shipped._asdict().items()]
    shapes = [Tiles(*shape) for shape in itertools.product(*axes)]
    if key.startswith("attention_bias_gradient"):
        shapes = [shape for shape in shapes if shape.rows >= shape.cols]  # its diagonals advance by whole key tiles
    if key.startswith("attention"):  # a cap on registers suits only the shape that it was chosen for
        shapes = [shape if shape[:4] == shipped[:4] else shape._replace(programs_per_sm=1) for shape in shapes]
    shapes.sort(key=lambda shape: sum(abs(math.log2(a / b)) for a, b in zip(shape, shipped, strict=True) if b))
    return [shapes[0], NO_TILES, *shapes[1:]] if key.startswith("attention_hopper") else shapes


def tuned_path(gpu_name: str) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tritonformer"
    return folder / (re.sub(r"[^\w.]+", "-", f"{gpu_name} triton {triton.__version__}") + ".json")


@cache
def _fingerprint() -> str:
    """Of the kernels and their tables. A shape that was checked and timed on other code proves nothing of this."""
    files = sorted(path for pattern in ("*.py", "*.json") for path in Path(__file__).parent.rglob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _parse(path: Path, shipped: dict[str, Tiles]) -> dict[str, Tiles]:
    content = json.loads(path.read_bytes())
    if content["kernels"] != _fingerprint():
        raise ValueError("it was tuned for another version of the kernels")
    table = {key: Tiles(*shape) for key, shape in content["tiles"].items()}
    for key, tiles in table.items():
        if tiles not in candidates(key, shipped[key]) or any(type(number) is not int for number in tiles):
            raise ValueError(f"its entry {key} is not a possible shape")
    return table


def read_tuned(path: Path, shipped: dict[str, Tiles]) -> dict[str, Tiles]:
    try:
        return _parse(path, shipped)
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        reason = str(error) if type(error) is ValueError else f"it is damaged ({error!r})"
        warnings.warn(f"tritonformer ignores {path}: {reason}. `tritonformer tune` replaces it.", stacklevel=2)
        return {}


def write_tuned(path: Path, table: dict[str, Tiles]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}.draft")
    draft.write_text(json.dumps({"kernels": _fingerprint(), "tiles": table}), encoding="utf-8")
    draft.replace(path)

"""What reading and writing checkpoints share."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

Source = str | PathLike[str]


class CheckpointError(ValueError):
    """A checkpoint is damaged, or holds something that cannot be run faithfully."""


def existing(path: Path) -> Path:
    if not path.is_file():
        raise FileNotFoundError(f"{path.name} is missing from {path.parent}")
    return path


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        content = json.loads(existing(path).read_bytes())
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, kind):
        raise CheckpointError(f"{path} should hold a JSON {'object' if kind is dict else 'list'}")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}

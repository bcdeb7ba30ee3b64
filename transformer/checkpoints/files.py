"""Finding a checkpoint's files and opening them."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

Source = str | PathLike[str]


class CheckpointError(ValueError):
    """A checkpoint is damaged, or holds something that cannot be run faithfully."""


def folder_with(source: Source, *patterns: str) -> Path:
    """`source` if it is a folder; else the hub's cache of that model, with the files that match downloaded."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise NotADirectoryError(f"{source} is a file; give the folder that holds the checkpoint")
    if not isinstance(source, str) or path.is_absolute() or source.startswith("."):
        raise FileNotFoundError(f"the checkpoint folder {source} does not exist")

    from huggingface_hub import snapshot_download, utils  # slow to import, and most programs never need it

    class ShownIfSlow(utils.tqdm):
        """No progress bars for files that are already cached."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 1})

    try:
        return Path(snapshot_download(source, allow_patterns=list(patterns), tqdm_class=ShownIfSlow))
    except Exception as error:  # its HTTP client's errors share no base class with its own
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{source} is not a folder, and fetching it from the Hugging Face hub failed: {reason}"
        ) from error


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


def read_tensors(folder: Path, name: Any) -> dict[str, Tensor]:
    """The tensors of the safetensors file that a checkpoint's JSON names, mapped rather than read."""
    if not isinstance(name, str) or Path(name).name != name:
        raise CheckpointError(f"the checkpoint in {folder} names {name!r}, which is not a file in that folder")
    try:
        with safe_open(existing(folder / name), "pt") as file:
            return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise CheckpointError(f"{folder / name} is cut off or damaged: {error}") from error


def read_hub_tensors(folder: Path) -> dict[str, Tensor]:
    """The weights as transformers saves them: in one file, or in shards with an index."""
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists():
        return read_tensors(folder, "model.safetensors")
    if not index.exists():
        raise FileNotFoundError(
            f"model.safetensors is missing from {folder}; pickled weights (.bin, .pt) are never read"
        )
    shards = dict.fromkeys(read_json(index).get("weight_map", {}).values())
    return {key: tensor for shard in shards for key, tensor in read_tensors(folder, shard).items()}

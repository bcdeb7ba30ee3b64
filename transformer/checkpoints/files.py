"""Finding a checkpoint's files and opening them."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..storage import CheckpointError, Source, existing, read_json

# A branch may move between the downloads of a config, its weights and its tokenizer, so it is looked up once.
_commits: dict[tuple[str, str | None], str] = {}


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download, utils  # slow to import, and most programs never need it

    class ShownIfSlow(utils.tqdm):
        """No progress bars for files that are already cached."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 1})

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=ShownIfSlow))
    except errors.GatedRepoError as error:
        raise PermissionError(
            f"{name} is gated: ask for access on its page of the Hugging Face hub, then run `hf auth login`"
        ) from error
    except errors.RepositoryNotFoundError as error:  # the hub does not tell a private model from none
        raise FileNotFoundError(
            f"{name} is neither a folder nor a public model on the Hugging Face hub: check its spelling or, "
            "if it is private, run `hf auth login`"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise FileNotFoundError(f"{name} has no branch, tag or commit named {revision!r}") from error
    except Exception as error:  # its HTTP client's errors share no base class with its own
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{name} is not a folder, and fetching it from the Hugging Face hub failed: {reason}"
        ) from error


def folder_with(source: Source, revision: str | None, *patterns: str) -> Path:
    """`source` if it is a folder; else the hub's cache of that model, with the files that match downloaded."""
    path = Path(source).expanduser()
    if path.is_dir():
        if revision is not None:
            raise ValueError(f"{source} is a folder, so it has no revision {revision!r}")
        return path
    if path.exists():
        raise NotADirectoryError(f"{source} is a file; give the folder that holds the checkpoint")
    if not isinstance(source, str) or path.is_absolute() or source.startswith("."):
        raise FileNotFoundError(f"the checkpoint folder {source} does not exist")
    snapshot = _download(source, _commits.get((source, revision), revision), list(patterns))
    _commits.setdefault((source, revision), snapshot.name)
    return snapshot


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

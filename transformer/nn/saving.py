"""Writing our own format: a versioned config.json that names one safetensors file.

A save puts its files in place under names with a new tag. Replacing config.json, which is atomic, then switches to
them all. Whatever config.json does not name is left over, and is cleared away.
"""

import dataclasses
import json
import os
import re
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from ..storage import CheckpointError, Source, read_optional_json
from .config import Config

if TYPE_CHECKING:
    from tokenizers import Tokenizer

FORMAT, VERSION = "tritonformer", 1
_TAGGED = re.compile(r"model-[0-9a-f]{12}\.(safetensors|tokenizer\.json)")
_DRAFTS, _LOCK = ".saving", ".saving.lock"


def check_fit(model: nn.Module, weights: dict[str, Tensor]) -> None:
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    for name in shapes | weights:
        if name not in weights:
            raise CheckpointError(f"the weight {name} is missing")
        if name not in shapes:
            raise CheckpointError(f"the config has no place for the weight {name}")
        if weights[name].shape != shapes[name]:
            raise CheckpointError(
                f"{name} has shape {tuple(weights[name].shape)}, but the config needs {tuple(shapes[name])}"
            )


def _weights_of(model: nn.Module, fresh: nn.Module) -> dict[str, Tensor]:
    """Checked against a fresh model, so that what cannot be loaded is never written."""
    state = {name.replace("._orig_mod", ""): tensor for name, tensor in model.state_dict().items()}  # compiled blocks
    if any(type(tensor) is not Tensor for tensor in state.values()):
        raise CheckpointError(
            "sharded or quantised weights cannot be saved: load their full state_dict into a plain model first"
        )
    places = fresh.state_dict().keys()
    if surplus := [name for name in state if name not in places]:
        raise CheckpointError(
            f"the config has no place for the weight {surplus[0]}: if it is an adapter's, such as LoRA's, "
            "merge the adapters into the model before saving it"
        )
    for name in places - dict(fresh.named_parameters()).keys():
        if name in state and not torch.equal(state.pop(name), state["embedding.weight"]):
            raise CheckpointError(f"the config ties {name} to the embedding, but the two differ")
    check_fit(fresh, state)
    return {name: tensor.contiguous() for name, tensor in state.items()}


def check_destination(folder: Path) -> None:
    if (folder / "config.json").exists() and read_optional_json(folder / "config.json").get("format") != FORMAT:
        raise FileExistsError(f"{folder} holds a config.json in another format, which saving would destroy")


def tokenizer_path(folder: Path, description: dict[str, Any]) -> Path:
    """A save that was stopped just after its switch leaves the tokenizer under the weights' tag."""
    tagged = Path(str(description.get("weights"))).with_suffix(".tokenizer.json").name
    return folder / (tagged if (folder / tagged).exists() else "tokenizer.json")


def _tidy(folder: Path) -> None:
    """Finishes the last save that made its switch, and clears away what any other left."""
    description = read_optional_json(folder / "config.json")
    if (tokenizer := tokenizer_path(folder, description)).name != "tokenizer.json":
        os.replace(tokenizer, folder / "tokenizer.json")
    for path in folder.iterdir():
        if _TAGGED.fullmatch(path.name) and path.name != description.get("weights"):
            path.unlink()
    shutil.rmtree(folder / _DRAFTS, ignore_errors=True)


def _write(folder: Path, weights_name: str, weights: dict[str, Tensor], texts: dict[str, str]) -> None:
    """The last of `texts` goes into place last."""
    drafts = folder / _DRAFTS
    drafts.mkdir()
    save_file(weights, drafts / weights_name)
    for name, text in texts.items():
        (drafts / name).write_text(text, encoding="utf-8")
    shutil.copymode(drafts / "config.json", drafts / weights_name)  # safetensors makes its file private
    for name in (weights_name, *texts):
        with (drafts / name).open("r+b") as file:
            os.fsync(file.fileno())
        os.replace(drafts / name, folder / name)


def save(model: nn.Module, stack: type, config: Config, destination: Source, tokenizer: "Tokenizer | None") -> None:
    folder = Path(destination).expanduser()
    check_destination(folder)
    with torch.device("meta"):
        fresh = stack(config)
    weights, stem = _weights_of(model, fresh), f"model-{uuid.uuid4().hex[:12]}"
    description = {"format": FORMAT, "version": VERSION, "stack": stack.__name__, "weights": f"{stem}.safetensors"}
    texts = {} if tokenizer is None else {f"{stem}.tokenizer.json": tokenizer.to_str()}
    texts["config.json"] = json.dumps(description | {"config": dataclasses.asdict(config)}, indent=2) + "\n"

    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / _LOCK):  # or one save would clear away another's files
        _tidy(folder)
        try:
            _write(folder, f"{stem}.safetensors", weights, texts)
        except (OSError, SafetensorError) as error:
            raise OSError(f"cannot save to {folder}, and any earlier model there is unchanged: {error}") from error
        finally:
            _tidy(folder)
            with suppress(PermissionError):  # Windows removes no open file
                (folder / _LOCK).unlink()

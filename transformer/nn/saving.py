"""Writing our own format: a versioned config.json that names one safetensors file.

A save puts its files in place under names with a new tag. Replacing config.json, which is atomic, then switches to
them all. Whatever config.json does not name is left over, and is cleared away.
"""

import dataclasses
import os
import re
import uuid
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from ..storage import CheckpointError, Source, read_optional_json
from ..writing import Files, drafted, json_bytes, saving_to

FORMAT, VERSION = "tritonformer", 2
_TAGGED = re.compile(r"model-[0-9a-f]{12}\.(safetensors|tokenizer\.json)")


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


def weights_of(model: Any, stack: type) -> dict[str, Tensor]:
    """Checked against a fresh model, so that what cannot be loaded is never written."""
    with torch.device("meta"):
        fresh = stack(model.config)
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


def save(model: Any, stack: type, destination: Source, tokenizer: Tokenizer | None) -> None:
    folder = Path(destination).expanduser()
    check_destination(folder)
    weights, stem = weights_of(model, stack), f"model-{uuid.uuid4().hex[:12]}"
    description = {"format": FORMAT, "version": VERSION, "stack": stack.__name__, "weights": f"{stem}.safetensors"}
    description |= {"config": dataclasses.asdict(model.config), "notes": dict(model.origin.notes)}
    files: Files = {f"{stem}.safetensors": weights}
    if tokenizer is not None:
        files[f"{stem}.tokenizer.json"] = tokenizer.to_str().encode()
    files["config.json"] = json_bytes(description)
    with saving_to(folder, _tidy):
        drafts = drafted(folder, files)
        for name in files:  # config.json last
            os.replace(drafts / name, folder / name)

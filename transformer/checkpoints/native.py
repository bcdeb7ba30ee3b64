"""Our own format: a versioned config.json that names one safetensors file."""

import dataclasses
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..nn.config import Config, RotaryScaling
from ..nn.model import Model
from ..nn.stacks import Decoder, Encoder, EncoderDecoder
from .files import CheckpointError, Source, read_json, read_tensors

if TYPE_CHECKING:
    from tokenizers import Tokenizer

FORMAT, VERSION = "tritonformer", 1
STACKS: dict[str, Any] = {stack.__name__: stack for stack in (Encoder, Decoder, EncoderDecoder)}
_WEIGHTS_NAME = re.compile(r"model-[0-9a-f]{12}\.safetensors")


def skeleton(stack: Callable[[Config], Model], config: Config, n_tensors: int) -> Model:
    """The model on the meta device, unless the checkpoint has plainly too few tensors to fill it."""
    n_layers = max(config.n_layers, config.n_decoder_layers or 0)
    if n_layers > n_tensors:
        raise CheckpointError(
            f"weights are missing: the config has {n_layers} layers, but there are {n_tensors} tensors"
        )
    with torch.device("meta"):
        return stack(config)


def _check_fit(model: Model, weights: dict[str, Tensor]) -> None:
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


def read(folder: Path, description: dict[str, Any]) -> tuple[Model, dict[str, Tensor]]:
    """A model without weights, and the weights for it."""
    if (version := description.get("version")) != VERSION:
        raise CheckpointError(
            f"the format version is {version}, but this release reads {VERSION}: upgrade tritonformer"
        )
    fields = dict(description["config"])
    fields["eos_token_ids"] = tuple(fields.get("eos_token_ids", ()))
    if fields.get("rotary_scaling") is not None:
        fields["rotary_scaling"] = RotaryScaling(*fields["rotary_scaling"])
    weights = read_tensors(folder, description["weights"])
    model = skeleton(STACKS[description["stack"]], Config(**fields), len(weights))
    _check_fit(model, weights)
    return model, weights


def _weights_of(model: Model, stack: str) -> dict[str, Tensor]:
    """Checked against a fresh model, so that what cannot be loaded is never written."""
    state = {name.replace("._orig_mod", ""): tensor for name, tensor in model.state_dict().items()}  # compiled blocks
    if any(type(tensor) is not Tensor for tensor in state.values()):
        raise CheckpointError(
            "sharded or quantised weights cannot be saved: load their full state_dict into a plain model first"
        )
    fresh = skeleton(STACKS[stack], model.config, len(state))
    for name in fresh.state_dict().keys() - dict(fresh.named_parameters()).keys():
        if name in state and not torch.equal(state.pop(name), state["embedding.weight"]):
            raise CheckpointError(f"the config ties {name} to the embedding, but the two differ")
    _check_fit(fresh, state)
    return {name: tensor.contiguous() for name, tensor in state.items()}


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def save(model: Model, destination: Source, tokenizer: "Tokenizer | None") -> None:
    """The weights get a new name each time. Replacing config.json, which is atomic, then switches to them."""
    folder = Path(destination).expanduser()
    config_path = folder / "config.json"
    previous = read_json(config_path) if config_path.exists() else None
    if previous is not None and previous.get("format") != FORMAT:
        raise FileExistsError(f"{folder} holds a config.json in another format, which saving would destroy")
    stack = next(name for name, kind in STACKS.items() if isinstance(model, kind))
    weights = _weights_of(model, stack)
    tag = uuid.uuid4().hex[:12]
    weights_path = folder / f"model-{tag}.safetensors"
    description = {"format": FORMAT, "version": VERSION, "stack": stack, "weights": weights_path.name}
    texts = {} if tokenizer is None else {"tokenizer.json": tokenizer.to_str()}
    texts["config.json"] = json.dumps(description | {"config": dataclasses.asdict(model.config)}, indent=2) + "\n"
    drafts = {name: folder / f".{name}.{tag}" for name in texts}

    folder.mkdir(parents=True, exist_ok=True)
    try:
        save_file(weights, weights_path)
        for name, text in texts.items():
            drafts[name].write_text(text, encoding="utf-8")
        shutil.copymode(drafts["config.json"], weights_path)  # safetensors makes its file private
        for path in (weights_path, *drafts.values()):
            _flush(path)
        for name, draft in drafts.items():
            os.replace(draft, folder / name)
    finally:
        # However far this got, config.json says which weights are the model's.
        current = read_json(config_path).get("weights") if config_path.exists() else None
        for name in (weights_path.name, str((previous or {}).get("weights"))):
            if name != current and _WEIGHTS_NAME.fullmatch(name):
                (folder / name).unlink(missing_ok=True)
        for draft in drafts.values():
            draft.unlink(missing_ok=True)

"""Reading our own format, which nn/saving.py writes."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..families.origin import Origin
from ..nn.config import Config
from ..nn.model import Model
from ..nn.saving import VERSION, check_fit, tokenizer_path
from ..nn.stacks import Decoder, Encoder, EncoderDecoder
from ..storage import CheckpointError, read_json
from .files import read_tensors

STACKS: dict[str, Any] = {stack.__name__: stack for stack in (Encoder, Decoder, EncoderDecoder)}


def skeleton(stack: Callable[[Config], Model], config: Config, n_tensors: int) -> Model:
    """The model on the meta device, unless the checkpoint has plainly too few tensors to fill it."""
    n_layers = max(config.n_layers, config.n_decoder_layers or 0)
    if n_layers > n_tensors:
        raise CheckpointError(
            f"weights are missing: the config has {n_layers} layers, but there are {n_tensors} tensors"
        )
    with torch.device("meta"):
        return stack(config)


def _tokenizer_file(folder: Path, description: dict[str, Any]) -> dict[str, bytes]:
    for path in (tokenizer_path(folder, description), folder / "tokenizer.json"):  # a save may be renaming it
        with suppress(FileNotFoundError):
            return {"tokenizer.json": path.read_bytes()}
    return {}


def read(folder: Path, description: dict[str, Any]) -> tuple[Model, dict[str, Tensor]]:
    """A model without weights, and the weights for it."""
    # Version 2 only added fields, whose defaults are what version 1 meant.
    if (version := description.get("version")) not in range(1, VERSION + 1):
        raise CheckpointError(
            f"the format version is {version}, but this release reads 1 to {VERSION}: upgrade tritonformer"
        )
    try:
        weights = read_tensors(folder, description["weights"])
    except (FileNotFoundError, RuntimeError):  # the second is torch's, which opens the file again to map it
        if (newer := read_json(folder / "config.json")) == description:
            raise
        return read(folder, newer)  # a save has switched to other weights meanwhile
    model = skeleton(STACKS[description["stack"]], Config(**description["config"]), len(weights))
    check_fit(model, weights)
    model.origin = Origin(dict(description.get("notes", {})), _tokenizer_file(folder, description))
    return model, weights

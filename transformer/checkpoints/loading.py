"""load and load_tokenizer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from ..nn.model import Model
from . import hub_format, native
from .files import CheckpointError, Source, existing, folder_with, read_hub_tensors, read_json

_DESCRIPTIONS = ("config.json", "generation_config.json", "modules.json", "*_Pooling/config.json")
_WEIGHTS = ("model.safetensors", "model-*.safetensors", "model.safetensors.index.json")


@contextmanager
def _naming(source: Source) -> Iterator[None]:
    """Errors in a checkpoint's contents say which checkpoint."""
    try:
        yield
    except KeyError as error:
        raise CheckpointError(f"cannot load {source}: its config lacks or misnames {error}") from error
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"cannot load {source}: {error}") from error


def _fill(model: Model, weights: dict[str, Tensor], device: torch.device, dtype: torch.dtype | None) -> Model:
    def parameter(name: str) -> nn.Parameter:
        # A copy, so that the model does not depend on the mapped file.
        return nn.Parameter(weights.pop(name).to(device, dtype, copy=True, memory_format=torch.contiguous_format))

    loaded = {empty: parameter(name) for name, empty in model.named_parameters()}
    model.load_state_dict(
        {name: loaded[empty] for name, empty in model.named_parameters(remove_duplicate=False)}, assign=True
    )
    return model.eval()


def load(
    hub_name_or_folder: Source, *, device: torch.device | str | None = None, dtype: torch.dtype | None = None
) -> Any:
    """An Encoder, Decoder or EncoderDecoder in eval mode, from a GPT-2, BERT, T5 or Llama checkpoint or from `save`.

    By default a model from `save` keeps its dtype. Any other is float32, or on a GPU bfloat16 if stored so.
    """
    source = hub_name_or_folder
    device = torch.get_default_device() if device is None else torch.device(device)
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
    folder = folder_with(source, *_DESCRIPTIONS)
    with _naming(source):
        description = read_json(folder / "config.json")
        if description.get("format") == native.FORMAT:
            return _fill(*native.read(folder_with(source, *_WEIGHTS), description), device, dtype)

        family = hub_format.family_of(description)
        if dtype is torch.float16 and family.overflows_float16:
            raise CheckpointError("this family's activations overflow float16; use bfloat16 or float32")
        fields = hub_format.config_fields(family, description, folder)
        model, weights = hub_format.convert(family, fields, read_hub_tensors(folder_with(source, *_WEIGHTS)))
    if dtype is None:
        keeps_bfloat16 = device.type == "cuda" and weights["embedding.weight"].dtype is torch.bfloat16
        dtype = torch.bfloat16 if keeps_bfloat16 else torch.float32
    return _fill(model, weights, device, dtype)


def load_tokenizer(hub_name_or_folder: Source) -> Tokenizer:
    """The checkpoint's `tokenizers.Tokenizer`, with any padding and truncation that its file asks for turned off."""
    path = existing(folder_with(hub_name_or_folder, "tokenizer.json") / "tokenizer.json")
    try:
        tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # the only class that tokenizers raises
        raise CheckpointError(f"{path} is cut off or damaged: {error}") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer

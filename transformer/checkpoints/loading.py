"""load."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..families import sentence
from ..families.fields import Description
from ..families.origin import TOKENIZER_FILES, origin_in
from ..nn.model import Model
from ..nn.saving import FORMAT
from ..storage import CheckpointError, Source, read_json
from . import hub_format, native
from .files import folder_with, read_hub_tensors

_DESCRIPTIONS = ("config.json", "generation_config.json", "tokenizer_config.json", hub_format.ADAPTER, *sentence.FILES)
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
    hub_name_or_folder: Source,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    ignore: Collection[str] = (),
) -> Any:
    """An Encoder, Decoder or EncoderDecoder in eval mode, from a checkpoint of a known family or from `save`.

    By default a model from `save` keeps its dtype. Any other is float32, or on a GPU bfloat16 if stored so.
    `revision` is a branch, tag or commit on the hub. A field that would be refused is skipped if `ignore` names it.
    """
    source = hub_name_or_folder
    device = torch.get_default_device() if device is None else torch.device(device)
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
    folder = folder_with(source, revision, *_DESCRIPTIONS)
    with _naming(source):
        description = read_json(folder / "config.json")
        if description.get("format") == FORMAT:
            return _fill(
                *native.read(folder_with(source, revision, *_WEIGHTS, "tokenizer.json"), description), device, dtype
            )

        family = hub_format.family_of(description)
        if dtype is torch.float16 and family.overflows_float16:
            raise CheckpointError("this family's activations overflow float16; use bfloat16 or float32")
        fields = hub_format.config_fields(family, Description(folder, {ignore} if isinstance(ignore, str) else ignore))
        folder = folder_with(source, revision, *_WEIGHTS, *TOKENIZER_FILES)
        model, weights = hub_format.convert(family, fields, read_hub_tensors(folder))
        model.origin = origin_in(folder, description)
    if dtype is None:
        keeps_bfloat16 = device.type == "cuda" and weights["embedding.weight"].dtype is torch.bfloat16
        dtype = torch.bfloat16 if keeps_bfloat16 else torch.float32
    return _fill(model, weights, device, dtype)

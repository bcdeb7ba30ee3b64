"""How a family of transformers checkpoints maps onto a stack."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..nn.model import Model
from ..storage import CheckpointError
from .fields import Fields, Known

_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def activation_named(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise CheckpointError(f"the activation {name!r} is not implemented; {', '.join(_ACTIVATIONS)} are")
    return _ACTIVATIONS[name]


@dataclass(frozen=True)
class Family:
    """
    Attributes:
        heads: our head for each of the family's `architectures`.
        defaults: transformers' values for the fields that `configure` reads, which a config.json may omit.
        others: the family's other fields.
        configure: our Config's fields, from theirs.
        modules: for each of our modules, theirs. `#` is the layer; several are concatenated.
        output_weight: their name for the vocabulary projection, which a tied checkpoint may omit.
        renames: patterns that bring the spellings of a weight's name to one.
        unused: the weights that a checkpoint may hold and we have no use for.
        transposed: our modules whose weight they store as [in, out].
    """

    stack: Callable[..., Model]
    heads: dict[str, str]
    defaults: Fields
    others: Known
    configure: Callable[[Fields], Fields]
    modules: dict[str, str | tuple[str, ...]]
    output_weight: str = "lm_head.weight"
    renames: dict[str, str] = field(default_factory=dict)
    unused: str = "(?!)"
    transposed: str = "(?!)"
    overflows_float16: bool = False

    def renamed(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Where two names become one, the tensor that already had it wins."""
        result: dict[str, Tensor] = {}
        for original, tensor in tensors.items():
            name = original
            for pattern, replacement in self.renames.items():
                name = re.sub(pattern, replacement, name)
            if name not in result or name == original:
                result[name] = tensor
        return result

    def sources_of(self, parameter: str) -> list[str]:
        module, _, leaf = parameter.rpartition(".")
        layer = re.search(r"\d+", module)
        theirs = self.modules[re.sub(r"\d+", "#", module)]
        names = [theirs] if isinstance(theirs, str) else theirs
        return [f"{name.replace('#', layer[0] if layer else '')}.{leaf}" for name in names]

    def convert(self, parameter: str, shape: torch.Size, tensors: dict[str, Tensor]) -> Tensor:
        """Our `parameter`, taken out of their `tensors`."""
        names = self.sources_of(parameter)
        for name in names:
            if name not in tensors:
                raise CheckpointError(f"the weight {name} is missing")
        stored = [tensors.pop(name) for name in names]
        parts = [part.T if part.dim() == 2 and re.search(self.transposed, parameter) else part for part in stored]
        fits = all(part.dim() == len(shape) and part.shape[1:] == shape[1:] for part in parts)
        if not fits or sum(map(len, parts)) != shape[0]:
            found = ", ".join(f"{name} has shape {tuple(part.shape)}" for name, part in zip(names, stored, strict=True))
            raise CheckpointError(f"{found}, which does not fit the config: {parameter} needs {tuple(shape)}")
        if not all(part.is_floating_point() and part.element_size() > 1 for part in parts):
            raise CheckpointError(f"{names[0]} has dtype {parts[0].dtype}; quantised weights are not implemented")
        return torch.cat(parts) if len(parts) > 1 else parts[0]

"""How a family of transformers checkpoints maps onto a stack."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..storage import CheckpointError
from .fields import Fields, Known

Modules = dict[str, str | tuple[str, ...]]

# Their names for each of ours. The first is the one that we write.
_ACTIVATIONS = {
    "relu": ("relu",),
    "gelu": ("gelu", "gelu_python"),
    "silu": ("silu", "swish"),
    "gelu_tanh": ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"),
}


def activation_named(name: str) -> str:
    for ours, theirs in _ACTIVATIONS.items():
        if name in theirs:
            return ours
    raise CheckpointError(f"the activation {name!r} is not implemented; {', '.join(chain(*_ACTIVATIONS.values()))} are")


def name_of_activation(ours: str) -> str:
    return _ACTIVATIONS[ours][0]


class Derived(NamedTuple):
    """Fields that do not map one to one. `defaults` are transformers' values for those that `read` needs."""

    defaults: Fields
    read: Callable[[Fields], Fields]
    write: Callable[[Fields], Fields]


@dataclass(frozen=True)
class Family:
    """
    Attributes:
        heads: our head for each of the family's `architectures`. The first with a head is the one that we write.
        fields: for fields of our Config, theirs and its default, since a config.json may omit it.
        constants: our fields that have one value throughout the family.
        others: the family's fields that none of those reads.
        modules: for each of our modules, theirs. `#` is the layer; several are concatenated.
        modules_when: changes to those, where one of our fields has a certain value.
        prefix: what their names start with in a model with a head, unless they match `outside`.
        renames: patterns that bring the other spellings of a weight's name to one.
        aliases: a second name under which they hold a weight.
        unused: the weights that a checkpoint may hold and we have no use for.
        transposed: our modules whose weight they store as [in, out].
    """

    stack: str
    heads: dict[str, str]
    fields: dict[str, tuple[str, Any]]
    constants: Fields
    derived: tuple[Derived, ...]
    others: Known
    modules: Modules
    modules_when: dict[tuple[str, Any], Modules] = field(default_factory=dict)
    prefix: str = ""
    outside: str = r"lm_head\."
    renames: dict[str, str] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    unused: str = "(?!)"
    transposed: str = "(?!)"
    overflows_float16: bool = False

    @property
    def defaults(self) -> Fields:
        return dict(self.fields.values()) | {
            name: value for each in self.derived for name, value in each.defaults.items()
        }

    def read(self, theirs: Fields) -> Fields:
        """Our Config's fields."""
        theirs = self.defaults | theirs
        ours = self.constants | {name: theirs[their_name] for name, (their_name, _) in self.fields.items()}
        if "activation" in self.fields:
            ours["activation"] = activation_named(ours["activation"])
        for each in self.derived:
            ours |= each.read(theirs)
        return ours

    def write(self, ours: Fields) -> Fields:
        """The nearest that their config comes to all of our fields. Only reading it back tells how near."""
        spelt = ours | {"activation": name_of_activation(ours["activation"])}
        theirs = {their_name: spelt[name] for name, (their_name, _) in reversed(self.fields.items())}
        for each in self.derived:
            theirs |= each.write(ours)
        return theirs

    def for_model(self, ours: Fields) -> "Family":
        modules = dict(self.modules)
        for (name, value), changes in self.modules_when.items():
            modules |= changes if ours.get(name) == value else {}
        return replace(self, modules=modules)

    def renamed(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Where two names become one, the tensor that already had it wins."""
        result: dict[str, Tensor] = {}
        for original, tensor in tensors.items():
            name = original.removeprefix(self.prefix)
            for pattern, replacement in self.renames.items():
                name = re.sub(pattern, replacement, name)
            name = next((usual for usual, alias in self.aliases.items() if name == alias), name)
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

    def convert_back(self, parameter: str, tensor: Tensor, ours: Fields, has_head: bool) -> dict[str, Tensor]:
        """Their tensors for our `parameter`."""
        names = self.sources_of(parameter)
        kv_rows = ours["n_kv_heads"] * ours["head_size"]  # only K and V ever follow the first part
        parts = tensor.split([len(tensor) - kv_rows * (len(names) - 1), *[kv_rows] * (len(names) - 1)])
        tensors = {
            name: part.T if part.dim() == 2 and re.search(self.transposed, parameter) else part
            for name, part in zip(names, parts, strict=True)
        }
        tensors |= {self.aliases[name]: tensors[name].clone() for name in names if name in self.aliases}
        return {
            (self.prefix if has_head and not re.match(self.outside, name) else "") + name: part.contiguous()
            for name, part in tensors.items()
        }

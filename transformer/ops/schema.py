"""An operator's schema, from annotations. A NamedTuple stands for its fields, each an argument of its own."""

import inspect
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.attention.call import Mutated

# torch.library.infer_schema knows no records, and refuses the optional results that stand for what is not wanted.
_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    Mutated: "Tensor({name}!)",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    float | None: "float?",
    bool: "bool",
    list[bool]: "bool[]",
    str: "str",
    str | None: "str?",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
}


def is_record(annotation: Any) -> bool:
    return hasattr(annotation, "_fields")


def parameters_of(function: Callable[..., Any]) -> dict[str, Any]:
    return {name: parameter.annotation for name, parameter in inspect.signature(function).parameters.items()}


def _fields(parameters: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, annotation in parameters.items():
        yield from annotation.__annotations__.items() if is_record(annotation) else [(name, annotation)]


def schema_of(parameters: dict[str, Any], returns: Any) -> str:
    arguments = ", ".join(f"{_TYPES[kind].format(name=name)} {name}" for name, kind in _fields(parameters))
    return f"({arguments}) -> ({', '.join(_TYPES[result] for result in typing.get_args(returns))})"


def flattened(args: Sequence[Any]) -> list[Any]:
    return [value for arg in args for value in (arg if isinstance(arg, tuple) else (arg,))]


def regrouped(parameters: dict[str, Any], values: Sequence[Any]) -> list[Any]:
    """Undoes `flattened`."""
    rest = iter(values)
    return [
        kind(*[next(rest) for _ in kind._fields]) if is_record(kind) else next(rest) for kind in parameters.values()
    ]


def unwrapped(results: tuple[Any, ...]) -> Any:
    """An operator with one result returns it bare."""
    return results if len(results) > 1 else results[0]


def wrapped(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)

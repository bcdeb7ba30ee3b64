"""A tensor that is not computed unless a model does something with it that we have no cheaper way to do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


def _on_values(function: Callable[..., Any], args: Any, kwargs: Any = None) -> Any:
    args, kwargs = tree_map_only(Deferred, lambda each: each.value(), (args, kwargs or {}))
    return function(*args, **kwargs)


class Deferred:
    """No subclass of Tensor, which torch.compile could not make. No dataclass, which FSDP would copy."""

    def __init__(self, compute: Callable[[], Tensor], shape: tuple[int, ...], device: torch.device) -> None:
        self.compute, self.shape, self.ndim, self.device = compute, torch.Size(shape), len(shape), device
        self.computed: Tensor | None = None

    def value(self) -> Tensor:
        if self.computed is None:
            self.computed = self.compute()
        return self.computed

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> Any:
        return self if self.computed is None else self.computed.contiguous()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _on_values(function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.value(), name)


def _operator(name: str) -> Callable[..., Any]:
    return lambda *args: _on_values(getattr(Tensor, name), args)


_BINARY = ("add", "sub", "mul", "truediv", "pow", "matmul", "and", "or")
_OTHERS = ("neg", "invert", "eq", "ne", "lt", "le", "gt", "ge", "getitem", "setitem", "len", "iter", "bool")
for _name in (*_BINARY, *(f"r{each}" for each in _BINARY), *_OTHERS):
    setattr(Deferred, f"__{_name}__", _operator(f"__{_name}__"))

"""Moving one module onto the kernels by giving it a subclass of its own class, made for the purpose."""

from collections.abc import Callable, Hashable
from functools import cache
from types import MethodType
from typing import Any

from torch import nn

MakeForward = Callable[..., Callable[..., Any]]  # the original class and the settings → the new `forward`


@cache
def _subclass(make_forward: MakeForward, base: Any, *settings: Hashable) -> Any:
    def reduce(module: Any, protocol: int) -> Any:
        return _blank, (make_forward, base, *settings), module.__getstate__()

    # transformers, FSDP's policies and saved configs all go by the class's names.
    members = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__reduce_ex__": reduce}
    return type(base.__name__, (base,), members | {"forward": make_forward(base, *settings), "_moved_by": make_forward})


def _blank(*recipe: Any) -> Any:
    return object.__new__(_subclass(*recipe))


def moved_by(module: nn.Module) -> MakeForward | None:
    return getattr(type(module), "_moved_by", None)


def runs_its_class(module: nn.Module) -> bool:
    """False if its `forward` was replaced, unless by accelerate's device hooks, which call the one that they keep."""
    kept = vars(module).get("_old_forward")
    return "forward" not in vars(module) or getattr(kept, "__func__", None) is type(module).forward


def change_class(module: nn.Module, new_class: Any) -> None:
    module.__class__ = new_class
    if "_old_forward" in vars(module):
        vars(module)["_old_forward"] = MethodType(new_class.forward, module)


def move(module: nn.Module, make_forward: MakeForward, *settings: Any) -> None:
    base: Any = type(module)
    change_class(module, _subclass(make_forward, base, *settings))

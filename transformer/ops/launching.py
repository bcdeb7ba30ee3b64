"""How an op reaches its launcher: directly, or through a registered operator when it is being traced."""

import importlib
import inspect
import typing
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Allocate = TypeVar("Allocate", bound=Callable[..., Any])

_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "int",
    int | None: "SymInt?",
    float: "float",
    float | None: "float?",
    bool: "bool",
    list[bool]: "bool[]",
    str: "str",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
}


def _schema_of(function: Callable[..., Any]) -> str:
    """torch.library.infer_schema refuses optional results, which stand here for gradients not wanted."""
    signature = inspect.signature(function)
    arguments = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in arguments:
            arguments.append("*")
        arguments.append(f"{_SCHEMA_TYPES[parameter.annotation]} {parameter.name}")
    results = typing.get_args(signature.return_annotation) or [signature.return_annotation]
    return f"({', '.join(arguments)}) -> ({', '.join(_SCHEMA_TYPES[result] for result in results)})"


@cache
def _launcher(path: str) -> Callable[..., None]:
    """Imported on first use, so that a program can still choose Triton's interpreter after importing us."""
    from ..kernels.configs import INTERPRETING

    module, name = path.split(":")
    launcher = getattr(importlib.import_module(f"..kernels.{module}", __package__), name)
    if not INTERPRETING:
        return launcher
    from ..kernels.interpreter import brisk_interpreter  # leans on Triton's internals, which a GPU run must not

    return brisk_interpreter()(launcher)


def filled_by(path: str) -> Callable[[Allocate], Allocate]:
    """Turn a function that allocates results into one that also has the launcher at `path` fill them.

    The launcher receives the results and then the positional arguments. For tracing, the pair is registered
    as an operator in torch.ops.tritonformer, with the allocation alone as its fake implementation.
    """

    def decorate(allocate: Allocate) -> Allocate:
        def launch(*args: Any, **kwargs: Any) -> Any:
            if args[0].is_cuda and args[0].get_device() != torch.cuda.current_device():
                with torch.cuda.device(args[0].device):  # Triton launches on the current device
                    return launch(*args, **kwargs)
            results = allocate(*args, **kwargs)
            _launcher(path)(*(results if isinstance(results, tuple) else (results,)), *args)
            return results

        name = f"tritonformer::{allocate.__name__}"
        torch.library.define(name, _schema_of(allocate))
        torch.library.impl(name, "default", launch)
        torch.library.register_fake(name, allocate)
        operator = getattr(torch.ops.tritonformer, allocate.__name__).default

        @wraps(allocate)
        def call(*args: Any, **kwargs: Any) -> Any:
            # The dispatcher costs about 10 µs a call, so only compilers and dispatch modes go through it.
            if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
                return operator(*args, **kwargs)
            return launch(*args, **kwargs)

        return cast(Allocate, call)

    return decorate

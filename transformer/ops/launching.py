"""How an op reaches its launcher: directly, or through a registered operator when it is being traced."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

import torch

from .schema import flattened, parameters_of, regrouped, schema_of, unwrapped, wrapped

Launcher = Callable[..., None]
Allocate = TypeVar("Allocate", bound=Callable[..., Any])


def is_traced() -> bool:
    """The dispatcher costs about 10 µs a call, so only compilers and dispatch modes go through it."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    torch.library.define(f"tritonformer::{name}", schema)
    torch.library.impl(f"tritonformer::{name}", "default", run)
    torch.library.register_fake(f"tritonformer::{name}", fake)
    return getattr(torch.ops.tritonformer, name).default


@cache
def _loaded(load: Callable[[], Launcher]) -> Launcher:
    from ..kernels.configs import INTERPRETING

    if not INTERPRETING:
        return load()
    from ..kernels.interpreter import brisk_interpreter  # leans on Triton's internals, which a GPU run must not

    return brisk_interpreter()(load())


def filled_by(load: Callable[[], Launcher]) -> Callable[[Allocate], Allocate]:
    """Turn a function that allocates a tuple of results into one that also has a launcher fill them.

    The launcher receives that tuple and then the same arguments. `load` imports it on first use, so that a program
    can still choose Triton's interpreter after importing us. The pair is registered as an operator, with the
    allocation alone as its fake implementation.
    """

    def decorate(allocate: Allocate) -> Allocate:
        name, parameters = allocate.__name__, parameters_of(allocate)

        def launch(*args: Any) -> Any:
            first = args[0][0] if isinstance(args[0], tuple) else args[0]
            if first.is_cuda and first.get_device() != torch.cuda.current_device():
                with torch.cuda.device(first.device):  # Triton launches on the current device
                    return launch(*args)
            results = allocate(*args)
            _loaded(load)(results, *args)
            return results

        def refuse_gradient(*_: Any) -> Any:
            raise RuntimeError(f"tritonformer::{name} is one pass of an op, and has no derivative of its own")

        operator = define(
            name,
            schema_of(parameters, allocate.__annotations__["return"]),
            lambda *values: unwrapped(launch(*regrouped(parameters, values))),
            lambda *values: unwrapped(allocate(*regrouped(parameters, values))),
        )
        if not operator._schema.is_mutable:
            torch.library.register_autograd(operator, refuse_gradient)

        @wraps(allocate)
        def call(*args: Any) -> Any:
            return wrapped(operator(*flattened(args))) if is_traced() else launch(*args)

        return cast(Allocate, call)

    return decorate

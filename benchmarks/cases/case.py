"""What a benchmark case is, and the helpers that cases share."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..records import OURS as OURS
from ..timing import DEVICE

DTYPE = torch.bfloat16

Run = Callable[[], Tensor]
Peer = Callable[[], Run]  # does its set-up, which is not timed, and returns the call to time


@dataclass
class Problem:
    """Attributes:
    error: how far a peer's result is from the right one, relative to its size.
    flops, bytes_moved: the least that the job needs, the same for every peer.
    """

    peers: dict[str, Peer]
    error: Callable[[Tensor], float]
    flops: float = 0
    bytes_moved: float = 0


@dataclass(frozen=True)
class Case:
    """Attributes:
    target: the key in targets.TARGETS that this case bears on, if any.
    series, length: cases of one series are plotted together against their length.
    graphed: time a CUDA graph of the call, where the device would otherwise wait for the host.
    headline: it runs in the first part of `make gpu-report`.
    """

    series: str
    build: Callable[[], Problem]
    target: str | None = None
    length: int | None = None
    graphed: bool = False
    headline: bool = False

    @property
    def name(self) -> str:
        return self.series if self.length is None else f"{self.series}, length {self.length}"


class NotInstalled(Exception):
    pass


def installed(module: str, name: str) -> Any:
    """A function of a package that may be absent, or too old to have it. One that fails to import is a crash."""
    try:
        function = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        function = None
    if function is None:
        raise NotInstalled(f"there is no {module}.{name}")
    return function


def random(*shape: int, scale: float = 1.0, trained: bool = True) -> Tensor:
    return (torch.randn(shape, device=DEVICE, dtype=DTYPE) * scale).requires_grad_(trained)


def compiled(function: Any, autotuned: bool = False) -> Any:
    """Toy runs on the CPU trace it, but generate no code."""
    options: dict[str, Any] = {"mode": "max-autotune-no-cudagraphs"} if autotuned else {}
    return torch.compile(function, dynamic=False, **(options if DEVICE == "cuda" else {"backend": "aot_eager"}))


def with_backward(forward: Callable[[], Any], leaves: Sequence[Tensor]) -> Run:
    """Both passes, if there is anything to train. The result is the first output."""
    trained = [leaf for leaf in leaves if leaf.requires_grad]
    upstream: list[Tensor] = []

    def run() -> Tensor:
        with torch.set_grad_enabled(bool(trained)):
            outputs = forward()
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        if trained:
            if not upstream:
                upstream.extend(torch.randn_like(output) for output in outputs)
            torch.autograd.grad(outputs, trained, upstream)
        return outputs[0].detach()

    return run


def peers_of(functions: dict[str, Callable[..., Any]], *inputs: Tensor) -> dict[str, Peer]:
    def peer(function: Callable[..., Any]) -> Peer:
        return lambda: with_backward(lambda: function(*inputs), inputs)

    return {name: peer(function) for name, function in functions.items()}


def error_from(expected: Callable[[], Tensor], part: Any = ...) -> Callable[[Tensor], float]:
    """`expected` gives `part` of the result: the whole may not fit in memory when computed naively."""
    once = cache(torch.no_grad()(expected))
    return lambda result: ((result[part].float() - once()).norm() / once().float().norm()).item()

"""Rotary positions for one model's attention modules, which call a function that their whole family shares."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial, update_wrapper
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ...nn.fusing import is_ordinary
from ...ops.rotary import rotary
from .subclasses import move
from .terms import formula_of, inputs, match

_APPLY = "apply_rotary_pos_emb"


def _patterns() -> Iterator[Any]:
    q, k, cos, sin = inputs("q k cos sin")
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)

    def rotated(x: Any) -> Any:
        half = x.shape[-1] // 2
        return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin

    size = cos.shape[-1]
    yield rotated(q), rotated(k)
    yield [torch.cat((rotated(x[..., :size]), x[..., size:]), -1) for x in (q, k)]  # Phi-3


def _is_ours(apply: Callable[..., Any]) -> bool:
    def holds(function: Callable[..., Any], dtype: torch.dtype) -> bool:
        leaves = inputs("q k cos sin", dtype)
        formula = formula_of(function, leaves, *leaves)
        return any(match(pattern, formula, {}) is not None for pattern in _patterns())

    return holds(apply, torch.float32) and holds(partial(apply, unsqueeze_dim=1), torch.bfloat16)


def _fits(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Whether they are [B, H, L, D] and [B or 1, L, at most D], with constant angles."""
    if not all(is_ordinary(each) for each in (x, cos, sin)) or x.dim() != 4 or cos.dim() != 3 or cos.shape != sin.shape:
        return False
    n_rows, length, size = cos.shape
    covers = (n_rows == 1 or n_rows == x.shape[0]) and length == x.shape[2] and 0 < size <= x.shape[3] and size % 2 == 0
    return covers and cos.device == sin.device == x.device and not (cos.requires_grad or sin.requires_grad)


def _with_global(function: Any, name: str, value: Any) -> Any:
    """The same code, which sees another value of one global. Its decorators are kept."""
    scope, cells, inner = function.__globals__, function.__closure__, getattr(function, "__wrapped__", None)
    if inner is None:
        # Given the module's name, torch.compile would look the global up there.
        scope = {key: each for key, each in scope.items() if key != "__name__"} | {name: value}
    else:
        rebound = CellType(_with_global(inner, name, value))
        cells = tuple(rebound if cell.cell_contents is inner else cell for cell in cells)
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(copy, function)


def rotary_forward(base: Any) -> Callable[..., Any]:
    theirs = inspect.unwrap(base.forward).__globals__[_APPLY]

    def apply(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 4 or kwargs not in ({}, {"unsqueeze_dim": 1}) or not all(_fits(x, *args[2:]) for x in args[:2]):
            return theirs(*args, **kwargs)
        q, k, cos, sin = args
        return tuple(rotary(x.transpose(1, 2), cos, sin, x.shape[1]).transpose(1, 2) for x in (q, k))

    return _with_global(base.forward, _APPLY, apply)


def move_rotary(module: nn.Module) -> None:
    forward = inspect.unwrap(type(module).forward)
    calls_it = isinstance(forward, FunctionType) and _APPLY in forward.__code__.co_names
    if calls_it and _is_ours(forward.__globals__.get(_APPLY)):  # type: ignore[arg-type]
        move(module, rotary_forward)

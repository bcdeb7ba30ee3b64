"""A feed-forward network that is made of modules, on whichever kernels may stand in for them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import reference
from ..ops.feed_forward import feed_forward
from ..ops.gating import gated_activation
from .fusing import is_plain

Linear = tuple[Tensor, Tensor | None]  # a weight laid out as nn.Linear's, and a bias

_FUNCTIONS = ((F.relu, "relu"), (torch.relu, "relu"), (F.gelu, "gelu"), (F.silu, "silu"))
_MODULES = ((nn.ReLU, "relu"), (nn.GELU, "gelu"), (nn.SiLU, "silu"))


def activation_name(activation: Any) -> str | None:
    """Of one of torch's functions or modules that the kernels have, and may stand in for."""
    if not isinstance(activation, nn.Module):
        return next((name for function, name in _FUNCTIONS if activation is function), None)
    name = next((name for kind, name in _MODULES if is_plain(activation, kind)), None)
    return "gelu_tanh" if name == "gelu" and activation.approximate == "tanh" else name


def dropout_rate(dropout: Any) -> float | None:
    """None unless it is a plain nn.Dropout."""
    return (dropout.p if dropout.training else 0.0) if is_plain(dropout, nn.Dropout) else None


def plain_linear(module: nn.Module) -> Linear | None:
    linear: Any = module
    return (linear.weight, linear.bias) if is_plain(module) else None


def run_feed_forward(
    x: Tensor,
    up: nn.Module,
    down: nn.Module,
    gate: nn.Module | None,
    activation: str,
    dropout_p: float = 0.0,
    linear_of: Callable[[nn.Module], Linear | None] = plain_linear,
    is_fused: bool = False,
) -> Tensor:
    """If `is_fused`, `gate` and `up` are one projection, which gives the gate and then the other half.

    The way is chosen at each call, since adapters and hooks may come and go.
    """
    ups, downs, gates = linear_of(up), linear_of(down), (None, None) if gate is None else linear_of(gate)
    if ups is None or downs is None or gates is None:
        if gate is None:
            hidden = reference.ACTIVATIONS[activation](up(x))
        else:
            hidden = gated_activation(gate(x), None if is_fused else up(x), activation)
        return down(F.dropout(hidden, dropout_p) if dropout_p else hidden)
    (w_up, b_up), (w_down, b_down), (w_gate, b_gate) = ups, downs, gates
    if is_fused:
        (w_gate, w_up), (b_gate, b_up) = w_up.chunk(2), (None, None) if b_up is None else b_up.chunk(2)
    return feed_forward(
        x, w_up, w_down, b_up, b_down, activation=activation, w_gate=w_gate, b_gate=b_gate, dropout_p=dropout_p
    )

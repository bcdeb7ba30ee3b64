"""The norms and feed-forward networks of transformers' models, known by their formulas."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from ...nn.feed_forward import Linear, activation_name, dropout_rate, plain_linear, run_feed_forward
from ...nn.fusing import is_ordinary, is_plain
from ...ops.backends import KERNEL_DTYPES
from ...ops.norm import rms_norm
from .subclasses import move
from .terms import Bindings, forward_formula, inputs, match, variables

Forward = Callable[..., Any]


def _norm_patterns() -> Iterator[tuple[Any, float]]:
    """Each with what it adds to its weight."""
    (x,), (weight, eps) = inputs("x"), variables("weight eps")
    mean_square = x.pow(2).mean(-1, keepdim=True) + eps
    for normed in (x * torch.rsqrt(mean_square), x * torch.pow(mean_square, -0.5)):
        yield weight * normed, 0.0  # Llama, Mistral, Qwen, Phi-3, T5
        yield (1.0 + weight) * normed, 1.0  # Gemma


def _network_patterns() -> Iterator[Any]:
    (x,) = inputs("x")
    gate, up, gate_up, down, act, dropout, last = variables("gate up gate_up down act dropout last")
    first, second = gate_up(x).chunk(2, dim=-1)
    hiddens = (
        act(gate(x)) * up(x),  # Llama, Mistral, Qwen, Gemma
        act(first) * second,  # Phi-3, ModernBERT
        act(up(x)),  # GPT-2, ViT
    )
    for hidden in hiddens:
        for out in (down(hidden), down(dropout(hidden))):
            yield from (out, last(out))


_NORMS, _NETWORKS = list(_norm_patterns()), list(_network_patterns())


def _only_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    given = (*args, *kwargs.values())
    return given[0] if len(given) == 1 and is_ordinary(given[0]) and given[0].dim() else None


def norm_forward(base: Any, weight_name: str, eps_name: str, offset: float, dtypes: tuple[Any, ...]) -> Forward:
    out_dtypes = dict(dtypes)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        x, weight = _only_input(args, kwargs), getattr(self, weight_name)
        out_dtype = None if x is None else out_dtypes.get((x.dtype, weight.dtype))
        if x is None or out_dtype is None or not is_ordinary(weight) or weight.shape != x.shape[-1:]:
            return base.forward(self, *args, **kwargs)
        gain = weight.float() + offset if offset else weight
        return rms_norm(x, gain, eps=getattr(self, eps_name), out_dtype=out_dtype)

    return forward


def network_forward(base: Any, roles: tuple[tuple[str, str], ...], act_type: type, activation: str) -> Forward:
    from transformers.pytorch_utils import Conv1D

    def linear_of(module: Any) -> Linear | None:
        return (module.weight.T, module.bias) if is_plain(module, Conv1D) else plain_linear(module)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        x, parts = _only_input(args, kwargs), {role: getattr(self, name) for role, name in roles}
        dropout_p = dropout_rate(parts["dropout"]) if "dropout" in parts else 0.0
        if x is None or dropout_p is None or not is_plain(parts["act"], act_type):
            return base.forward(self, *args, **kwargs)
        is_fused = "gate_up" in parts
        gate, up = (parts["gate_up"], parts["gate_up"]) if is_fused else (parts.get("gate"), parts["up"])
        out = run_feed_forward(x, up, parts["down"], gate, activation, dropout_p, linear_of, is_fused)
        return parts["last"](out) if "last" in parts else out

    return forward


def _activation_of(module: Any) -> str | None:
    from transformers import activations as theirs

    known = {theirs.SiLUActivation: "silu", theirs.GELUActivation: "gelu"}
    known |= dict.fromkeys((theirs.GELUTanh, theirs.NewGELUActivation), "gelu_tanh")
    return known.get(type(module)) or activation_name(module)


def _is_network(module: nn.Module, roles: Bindings) -> bool:
    from transformers.pytorch_utils import Conv1D

    def fits(role: str, part: Any) -> bool:
        if role in ("dropout", "last"):
            return isinstance(part, nn.Dropout)
        return bool(_activation_of(part)) if role == "act" else hasattr(part, "in_features") or isinstance(part, Conv1D)

    are_apart = "gate" not in roles or roles["gate"] != roles["up"]
    return are_apart and all(fits(role, getattr(module, name)) for role, name in roles.items())


def _is_norm(module: nn.Module, roles: Bindings) -> bool:
    weight, eps = (getattr(module, name) if isinstance(name, str) else None for name in (roles["weight"], roles["eps"]))
    return isinstance(weight, Tensor) and weight.dim() == 1 and isinstance(eps, float)


def _out_dtypes(module: nn.Module, pattern: Any, roles: Bindings) -> tuple[Any, ...] | None:
    """For each dtype of the input and of the weight, if the formula holds for them all, in training and out of it."""
    out_dtypes = {}
    for x_dtype, weight_dtype, training in product(KERNEL_DTYPES, KERNEL_DTYPES, (False, True)):
        formula = forward_formula(module, x_dtype, weight_dtype, training)
        if match(pattern, formula, {}) != roles:
            return None
        out_dtypes[x_dtype, weight_dtype] = formula.dtype
    return tuple(out_dtypes.items())


def move_layer(module: nn.Module) -> None:
    """If it is an RMS norm or a feed-forward network."""
    if (formula := forward_formula(module, torch.float32, torch.float32, False)) is None:
        return None
    for pattern, offset in _NORMS:
        roles = match(pattern, formula, {})
        if roles and _is_norm(module, roles) and (dtypes := _out_dtypes(module, pattern, roles)):
            return move(module, norm_forward, roles["weight"], roles["eps"], offset, dtypes)
    for pattern in _NETWORKS:
        roles = match(pattern, formula, {})
        if roles and _is_network(module, roles) and _out_dtypes(module, pattern, roles):
            act = getattr(module, roles["act"])
            return move(module, network_forward, tuple(roles.items()), type(act), _activation_of(act))
    return None

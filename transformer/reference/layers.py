"""The twins of the norms, the feed-forward network, the loss and rotary positions."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None,
    out_dtype: torch.dtype | None,
    centred: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    summed = x if residual is None else x + residual
    out = widened(summed)
    if centred:
        out = out - out.mean(-1, keepdim=True)
    out = out * torch.rsqrt(out.square().mean(-1, keepdim=True) + eps)
    if weight is not None:
        out = out * weight
    if bias is not None:
        out = out + bias
    out = out.to(out_dtype or x.dtype)
    return out if residual is None else (out, summed)


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    return _norm(x, weight, bias, eps, residual, out_dtype, centred=True)


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    return _norm(x, weight, None, eps, residual, out_dtype, centred=False)


def feed_forward(
    x: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    *,
    activation: str = "gelu",
    w_gate: Tensor | None = None,
    b_gate: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    activate, up = ACTIVATIONS[activation], F.linear(x, w_up, b_up)
    hidden = activate(up) if w_gate is None else activate(F.linear(x, w_gate, b_gate)) * up
    return F.linear(F.dropout(hidden, dropout_p), w_down, b_down)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    logits = widened(F.linear(hidden, weight, bias)).reshape(target.numel(), len(weight))
    loss = F.cross_entropy(logits, target.reshape(-1).long(), ignore_index=ignore_index, reduction=reduction)
    return loss.view(target.shape) if reduction == "none" else loss


def rotary(x: Tensor, cos_sin: Tensor, n_rotated: int) -> Tensor:
    low, high = widened(x[:, :, :n_rotated]).chunk(2, dim=-1)
    cos, sin = cos_sin[:, :, None].unbind(-2)
    rotated = torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1)
    return torch.cat((rotated.to(x.dtype), x[:, :, n_rotated:]), dim=2)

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
    out = out.to(out_dtype or x.dtype).contiguous()  # as the kernels' and torch's are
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


def gated_activation(gate_up: Tensor, up: Tensor | None, activation: str) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1) if up is None else (gate_up, up)
    return ACTIVATIONS[activation](gate) * up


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


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    z_loss: float = 0.0,
) -> Tensor:
    logits, classes = widened(logits).reshape(target.numel(), logits.shape[-1]), target.reshape(-1).long()
    if logit_scale != 1:
        logits = logits * logit_scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    loss = F.cross_entropy(
        logits, classes, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )
    if z_loss:
        counted = classes != ignore_index
        terms = torch.where(counted, z_loss * logits.logsumexp(1).square(), 0)
        loss = loss + (terms if reduction == "none" else terms.sum() / (counted.sum() if reduction == "mean" else 1))
    return loss.view(target.shape) if reduction == "none" else loss


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    z_loss: float = 0.0,
) -> Tensor:
    logits = F.linear(hidden, weight, bias)
    return cross_entropy(logits, target, ignore_index, reduction, label_smoothing, softcap, logit_scale, z_loss)


def rotary(x: Tensor, cos: Tensor, sin: Tensor, n_rotated: int) -> Tensor:
    heads, size = x[:, :, :n_rotated], cos.shape[2]
    pairs = widened(heads[..., :size])
    low, high = pairs.chunk(2, dim=3)
    pairs = pairs * cos[:, :, None] + torch.cat((-high, low), dim=3) * sin[:, :, None]
    return torch.cat((torch.cat((pairs.to(x.dtype), heads[..., size:]), dim=3), x[:, :, n_rotated:]), dim=2)

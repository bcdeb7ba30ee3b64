"""The linear_cross_entropy op."""

from typing import Any

import torch
from torch import Tensor

from .. import reference
from .autograd import apply, autocast, empty_if, needs_grad, refuse_second_derivative
from .backends import runs_kernels
from .checks import check_rows, check_tensor, check_values
from .launching import filled_by

REDUCTIONS = ("mean", "sum", "none")


@filled_by("cross_entropy:linear_cross_entropy")
def chunked_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    row_scales: Tensor | None,
    ignore_index: int,
    *,
    wanted: list[bool],
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Each token's loss, and the gradients of their sum weighted by `row_scales`."""
    losses = hidden.new_empty(hidden.shape[0], dtype=torch.float32)
    d_weight, d_bias = empty_if(wanted[1], weight, torch.float32), empty_if(wanted[2], bias, torch.float32)
    return losses, empty_if(wanted[0], hidden), d_weight, d_bias


def _working_scale(dtype: torch.dtype) -> float:
    """The scale at which the logits' gradient is formed, whatever the loss's own.

    In float16 it lifts the small probabilities of a large vocabulary clear of underflow.
    """
    return 256.0 if dtype is torch.float16 else 1.0


def _rescaled(gradients: Any, factor: Tensor, dtype: torch.dtype) -> list[Tensor | None]:
    # A factor with a dimension, unlike a scalar, makes torch multiply in float32.
    return [None if gradient is None else (gradient * factor.reshape(1)).to(dtype) for gradient in gradients]


class _SummedLoss(torch.autograd.Function):
    """A sum's gradients are known up to a factor, so they are formed while the logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        ignore_index: int,
        divisor: Tensor | None,
    ) -> Tensor:
        scales = hidden.new_full(targets.shape, _working_scale(hidden.dtype), dtype=torch.float32)
        wanted = [tensor is not None and tensor.requires_grad for tensor in (hidden, weight, bias)]
        losses, *gradients = chunked_cross_entropy(hidden, weight, bias, targets, scales, ignore_index, wanted=wanted)
        ctx.save_for_backward(divisor, *gradients)
        ctx.dtype = hidden.dtype
        return _reduced(losses, divisor)

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("linear_cross_entropy")
        divisor, *gradients = ctx.saved_tensors
        factor = d_loss / _working_scale(ctx.dtype)
        if divisor is not None:
            factor = factor / divisor.clamp(min=1)  # with every label ignored, the gradients are zero
        return *_rescaled(gradients, factor, ctx.dtype), None, None, None


class _TokenLosses(torch.autograd.Function):
    """Each token's weight arrives only in the backward pass, which therefore computes the logits again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, ignore_index: int
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.ignore_index = ignore_index
        return _losses(hidden, weight, bias, targets, ignore_index)

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("linear_cross_entropy")
        hidden, weight, bias, targets = ctx.saved_tensors
        d_losses = d_losses.masked_fill(targets == ctx.ignore_index, 0)
        largest = torch.cat((d_losses.abs(), d_losses.new_full((1,), 1e-30))).max()
        factor = largest / _working_scale(hidden.dtype)
        _, *gradients = chunked_cross_entropy(
            hidden, weight, bias, targets, d_losses / factor, ctx.ignore_index, wanted=list(ctx.needs_input_grad[:3])
        )
        return *_rescaled(gradients, factor, hidden.dtype), None, None


def _losses(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, ignore_index: int) -> Tensor:
    return chunked_cross_entropy(hidden, weight, bias, targets, None, ignore_index, wanted=[False] * 3)[0]


def _reduced(losses: Tensor, divisor: Tensor | None) -> Tensor:
    return losses.sum() if divisor is None else losses.sum() / divisor


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """F.cross_entropy(F.linear(hidden, weight, bias), target), in float32, without holding all the logits.

    `hidden` is [..., width], `weight` is [classes, width], and `target` holds a class for each row of `hidden`.
    """
    hidden, weight, bias = autocast(hidden, weight, bias)
    check_rows("hidden", hidden)
    if weight.dim() != 2 or weight.shape[0] == 0:
        raise ValueError(f"weight must have shape [classes, width], not {tuple(weight.shape)}")
    n_classes, width = weight.shape[0], hidden.shape[-1]
    check_tensor("weight", weight, hidden, hidden.dtype, (n_classes, width))
    check_tensor("bias", bias, hidden, hidden.dtype, (n_classes,))
    check_tensor("target", target, hidden, "integer", hidden.shape[:-1])
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(REDUCTIONS)}, not {reduction!r}")
    targets = target.long().reshape(-1).contiguous()
    ignored = targets == ignore_index
    in_range = (targets >= 0) & (targets < n_classes)
    check_values(in_range | ignored, "a target label is out of range: it is neither a class nor ignore_index")

    if not runs_kernels(hidden):
        return reference.linear_cross_entropy(
            hidden, weight, target, bias=bias, ignore_index=ignore_index, reduction=reduction
        )

    args = (hidden.reshape(targets.shape[0], width), weight, bias, targets, ignore_index)
    differentiable = needs_grad(hidden, weight, bias)
    if reduction == "none":
        return (apply(_TokenLosses, *args) if differentiable else _losses(*args)).view(target.shape)
    divisor = (~ignored).sum() if reduction == "mean" else None
    return apply(_SummedLoss, *args, divisor) if differentiable else _reduced(_losses(*args), divisor)

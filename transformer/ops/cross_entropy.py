"""The linear_cross_entropy op."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import reference
from .backends import runs_kernels
from .checks import check_finite, check_probability, check_rows, check_tensor, check_values
from .launching import Launcher, filled_by
from .op import Gradients, Op, Tensors, Wanted
from .tensors import autocast, empty_if

REDUCTIONS = ("mean", "sum", "none")
_DIFFERENTIABLE = ("hidden", "weight", "bias")


class LossCall(NamedTuple):
    hidden: Tensor  # [tokens, width]
    weight: Tensor
    bias: Tensor | None
    target: Tensor
    ignore_index: int
    reduction: str
    label_smoothing: float
    softcap: float | None
    logit_scale: float
    z_loss: float


def _launcher() -> Launcher:
    from ..kernels.cross_entropy import LossOptions, linear_cross_entropy

    def launch(results: Tensors, call: LossCall, row_scales: Tensor | None, *_: Any) -> None:
        losses, d_hidden, d_weight, d_bias = results
        inputs = call.hidden, call.weight, call.bias, call.target
        logit_scale = None if call.logit_scale == 1 else call.logit_scale
        options = LossOptions(call.label_smoothing or None, call.softcap, logit_scale, call.z_loss or None)
        linear_cross_entropy(losses, d_hidden, d_weight, d_bias, *inputs, row_scales, call.ignore_index, options)

    return launch


@filled_by(_launcher)
def chunked_cross_entropy(
    call: LossCall, row_scales: Tensor | None, wanted: list[bool]
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Each token's loss, and the gradients of their sum weighted by `row_scales`, short of the factor `logit_scale`."""
    losses = call.hidden.new_empty(call.hidden.shape[0], dtype=torch.float32)
    d_weight, d_bias = empty_if(wanted[1], call.weight, torch.float32), empty_if(wanted[2], call.bias, torch.float32)
    return losses, empty_if(wanted[0], call.hidden), d_weight, d_bias


def _working_scale(dtype: torch.dtype) -> float:
    """The scale at which the logits' gradient is formed, whatever the loss's own.

    In float16 it lifts the small probabilities of a large vocabulary clear of underflow.
    """
    return 256.0 if dtype is torch.float16 else 1.0


class _Loss(Op[LossCall]):
    """A sum's gradients are known up to a factor, so they are formed while the logits are at hand.

    Under the reduction "none" each token's weight arrives only in the backward pass, which computes the logits again.
    """

    name, record, returns = "linear_cross_entropy", LossCall, tuple[Tensor]

    def forward(self, call: LossCall, wanted: Wanted) -> tuple[Tensors, Tensors]:
        early = [name in wanted and call.reduction != "none" for name in _DIFFERENTIABLE]
        scale = _working_scale(call.hidden.dtype)
        row_scales = call.hidden.new_full(call.target.shape, scale, dtype=torch.float32) if any(early) else None
        losses, *gradients = chunked_cross_entropy(call, row_scales, early)
        if call.reduction == "none":
            return (losses,), ()
        count = (call.target != call.ignore_index).sum() if call.reduction == "mean" else None
        return (losses.sum() if count is None else losses.sum() / count,), (count, *gradients)

    def backward(self, call: LossCall, kept: Tensors, d_outputs: Tensors, wanted: Wanted) -> Gradients:
        (d_loss,), scale = d_outputs, _working_scale(call.hidden.dtype)
        if call.reduction == "none":
            d_loss = d_loss.masked_fill(call.target == call.ignore_index, 0)
            factor = torch.cat((d_loss.abs(), d_loss.new_full((1,), 1e-30))).max() / scale
            _, *gradients = chunked_cross_entropy(call, d_loss / factor, [name in wanted for name in _DIFFERENTIABLE])
        else:
            count, *gradients = kept
            # With every label ignored, the gradients are zero.
            factor = d_loss / scale if count is None else d_loss / scale / count.clamp(min=1)
        if call.logit_scale != 1:  # which float16 might not have held
            factor = factor * call.logit_scale
        # A factor with a dimension, unlike a scalar, makes torch multiply in float32.
        return {
            name: (gradient * factor.reshape(1)).to(wanted[name])
            for name, gradient in zip(_DIFFERENTIABLE, gradients, strict=True)
            if gradient is not None
        }

    def twin(self, call: LossCall) -> Tensors:
        return (reference.linear_cross_entropy(**call._asdict()),)


_loss = _Loss()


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
    """F.cross_entropy(F.linear(hidden, weight, bias), target), in float32, without holding all the logits.

    `hidden` is [..., width], `weight` is [classes, width], and `target` holds a class for each row of `hidden`.

    Args:
        label_smoothing: as torch's; the share of the target's probability that is spread over all the classes.
        softcap, logit_scale: the logits are multiplied by the scale, and then become softcap × tanh(logit / softcap).
        z_loss: each counted token's loss gains z_loss × (its logits' log-sum-exp)².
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
    check_probability("label_smoothing", label_smoothing)
    check_finite("softcap", softcap, positive=True)
    check_finite("logit_scale", logit_scale)
    check_finite("z_loss", z_loss or None, positive=True)
    targets = target.long().reshape(-1).contiguous()
    is_valid = ((targets >= 0) & (targets < n_classes)) | (targets == ignore_index)
    check_values(is_valid, "a target label is out of range: it is neither a class nor ignore_index")

    numbers = float(label_smoothing), None if softcap is None else float(softcap), float(logit_scale), float(z_loss)
    call = LossCall(hidden.reshape(targets.shape[0], width), weight, bias, targets, ignore_index, reduction, *numbers)
    (loss,) = _loss(call) if runs_kernels(hidden) else _loss.twin(call)
    return loss.view(target.shape) if reduction == "none" else loss

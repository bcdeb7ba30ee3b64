"""The layer_norm and rms_norm ops."""

import math
from typing import Any

import torch
from torch import Tensor

from .. import reference
from .autograd import apply, autocast_dtype, contiguous, empty_if, needs_grad, refuse_second_derivative
from .backends import KERNEL_DTYPES, runs_kernels
from .checks import check_rows, check_tensor
from .launching import filled_by

MAX_WIDTH = 65536

# On a GPU, autocast makes torch's layer_norm return float32; its rms_norm only in the later releases.
_AUTOCAST_WIDENS_RMS_NORM = torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA")


@filled_by("norm:forward")
def norm_forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centred: bool,
    *,
    out_dtype: torch.dtype,
    keep_stats: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    summed = None if residual is None else x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, residual.dtype))
    stats = x.new_empty((math.prod(x.shape[:-1]), 2), dtype=torch.float32) if keep_stats else None
    return x.new_empty(x.shape, dtype=out_dtype), summed, stats


@filled_by("norm:backward")
def norm_backward(
    d_out: Tensor,
    d_summed: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    stats: Tensor,
    centred: bool,
    *,
    dx_dtype: torch.dtype | None,
    copy_dtype: torch.dtype | None,
    want_weight: bool,
    bias_dtype: torch.dtype | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    dx, copy = empty_if(dx_dtype is not None, x, dx_dtype), empty_if(copy_dtype is not None, x, copy_dtype)
    d_bias = None if bias_dtype is None else x.new_empty(x.shape[-1], dtype=bias_dtype)
    return dx, copy, empty_if(want_weight, weight), d_bias


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        centred: bool,
        out_dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor | None]:
        out, summed, stats = norm_forward(x, residual, weight, bias, eps, centred, out_dtype=out_dtype, keep_stats=True)
        ctx.save_for_backward(x if summed is None else summed, weight, stats)
        ctx.centred = centred
        ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in (x, residual, weight, bias)]
        ctx.set_materialize_grads(False)
        return out, summed

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_summed: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("layer_norm" if ctx.centred else "rms_norm")
        x, weight, stats = ctx.saved_tensors
        x_dtype, residual_dtype, weight_dtype, bias_dtype = (
            dtype if wanted else None for dtype, wanted in zip(ctx.dtypes, ctx.needs_input_grad, strict=False)
        )
        # The two addends have one gradient, written twice only if they want it in different dtypes.
        first_dtype = x_dtype or residual_dtype
        dx, copy, d_weight, d_bias = norm_backward(
            x.new_zeros(()).expand_as(x) if d_out is None else d_out,
            d_summed,
            x,
            weight,
            stats,
            ctx.centred,
            dx_dtype=first_dtype,
            copy_dtype=None if residual_dtype == first_dtype else residual_dtype,
            want_weight=weight_dtype is not None,
            bias_dtype=bias_dtype,
        )
        d_residual = dx if copy is None else copy
        return (dx if x_dtype else None, d_residual if residual_dtype else None, d_weight, d_bias, None, None, None)


def _norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None,
    out_dtype: torch.dtype | None,
    centred: bool,
) -> Any:
    check_rows("x", x)
    width = x.shape[-1]
    check_tensor("weight", weight, x, "float", (width,))
    check_tensor("bias", bias, x, "float", (width,))
    check_tensor("residual", residual, x, "float", x.shape)
    if out_dtype is None:
        widens = x.is_cuda and (centred or _AUTOCAST_WIDENS_RMS_NORM) and autocast_dtype(x) is not None
        out_dtype = torch.float32 if widens else x.dtype
    elif not out_dtype.is_floating_point:
        raise TypeError(f"out_dtype must be a floating-point dtype, not {out_dtype}")

    past_limit = None
    if width > MAX_WIDTH:
        past_limit = f"a norm's width may be at most {MAX_WIDTH}"
    elif out_dtype not in KERNEL_DTYPES or (residual is not None and residual.dtype not in KERNEL_DTYPES):
        past_limit = "the residual and out_dtype must be float16, bfloat16 or float32"
    if not runs_kernels(x, past_limit):
        if centred:
            return reference.layer_norm(x, weight, bias, eps=eps, residual=residual, out_dtype=out_dtype)
        return reference.rms_norm(x, weight, eps=eps, residual=residual, out_dtype=out_dtype)

    args = (x, residual, contiguous(weight), contiguous(bias), float(eps), centred)
    if needs_grad(x, residual, weight, bias):
        out, summed = apply(_Norm, *args, out_dtype)
    else:
        out, summed, _ = norm_forward(*args, out_dtype=out_dtype, keep_stats=False)
    return out if residual is None else (out, summed)


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """Normalise the last axis of `x` to zero mean and unit variance, in float32, then scale and shift it.

    With `residual`, returns (norm(x + residual), x + residual) from one kernel; a float32 residual keeps the
    sum in float32. The normed result has `out_dtype`, by default that of torch's own op on `x`.
    """
    return _norm(x, weight, bias, eps, residual, out_dtype, centred=True)


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """As `layer_norm`, but divides by the root mean square, without centring."""
    return _norm(x, weight, None, eps, residual, out_dtype, centred=False)

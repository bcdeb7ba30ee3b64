"""The layer_norm and rms_norm ops."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import reference
from .backends import KERNEL_DTYPES, runs_kernels
from .checks import check_rows, check_tensor
from .launching import Launcher, filled_by
from .op import Gradients, Op, Tensors, Wanted
from .tensors import autocast_dtype, empty_if

MAX_WIDTH = 65536

# On a GPU, autocast makes torch's layer_norm return float32; its rms_norm only in the later releases.
_AUTOCAST_WIDENS_RMS_NORM = torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA")


class NormCall(NamedTuple):
    x: Tensor
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    centred: bool
    out_dtype: torch.dtype


def _forward_launcher() -> Launcher:
    from ..kernels.norm import forward

    def launch(results: Tensors, call: NormCall, *_: Any) -> None:
        out, summed, stats = results
        forward(out, summed, stats, call.x, call.residual, call.weight, call.bias, call.eps, call.centred)

    return launch


@filled_by(_forward_launcher)
def norm_forward(call: NormCall, keep_stats: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
    x, residual = call.x, call.residual
    summed = None if residual is None else x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, residual.dtype))
    stats = x.new_empty((math.prod(x.shape[:-1]), 1 + call.centred), dtype=torch.float32) if keep_stats else None
    return x.new_empty(x.shape, dtype=call.out_dtype), summed, stats


def _backward_launcher() -> Launcher:
    from ..kernels.norm import backward

    def launch(
        results: Tensors, call: NormCall, stats: Tensor, d_out: Tensor, d_summed: Tensor | None, *_: Any
    ) -> None:
        dx, copy, d_weight, d_bias = results
        backward(dx, copy, d_weight, d_bias, d_out, d_summed, call.x, call.weight, stats, call.centred)

    return launch


@filled_by(_backward_launcher)
def norm_backward(
    call: NormCall,
    stats: Tensor,
    d_out: Tensor,
    d_summed: Tensor | None,
    dx_dtype: torch.dtype | None,
    copy_dtype: torch.dtype | None,
    want_weight: bool,
    want_bias: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    dx, copy = empty_if(dx_dtype is not None, call.x, dx_dtype), empty_if(copy_dtype is not None, call.x, copy_dtype)
    return dx, copy, empty_if(want_weight, call.weight), empty_if(want_bias, call.bias)


class _Norm(Op[NormCall]):
    name, record, returns = "norm", NormCall, tuple[Tensor, Tensor | None]

    def forward(self, call: NormCall, wanted: Wanted) -> tuple[Tensors, Tensors]:
        out, summed, stats = norm_forward(call, bool(wanted))
        return (out, summed), (stats,)

    def to_save(self, call: NormCall, outputs: Tensors) -> NormCall:
        """The sum stands for its two addends."""
        return call if call.residual is None else call._replace(x=outputs[1], residual=None)

    def backward(self, call: NormCall, kept: Tensors, d_outputs: Tensors, wanted: Wanted) -> Gradients:
        (stats,), (d_out, d_summed) = kept, d_outputs
        if d_out is None:
            d_out = call.x.new_zeros(()).expand_as(call.x)
        # The addends have one gradient, written twice only if they want it in different dtypes.
        dx_dtype = wanted.get("x") or wanted.get("residual")
        copy_dtype = None if wanted.get("residual") is dx_dtype else wanted.get("residual")
        dx, copy, d_weight, d_bias = norm_backward(
            call, stats, d_out, d_summed, dx_dtype, copy_dtype, "weight" in wanted, "bias" in wanted
        )
        return {"x": dx, "residual": dx if copy is None else copy, "weight": d_weight, "bias": d_bias}

    def twin(self, call: NormCall) -> Tensors:
        options: dict[str, Any] = {"eps": call.eps, "residual": call.residual, "out_dtype": call.out_dtype}
        if call.centred:
            result = reference.layer_norm(call.x, call.weight, call.bias, **options)
        else:
            result = reference.rms_norm(call.x, call.weight, **options)
        return result if isinstance(result, tuple) else (result, None)

    def twin_backward(self, call: NormCall, d_outputs: Tensors, wanted: Wanted) -> Gradients:
        (d_out, d_summed), of_sum = d_outputs, {name.replace("residual", "x"): wanted[name] for name in wanted}
        gradients = super().twin_backward(call, (d_out, None), of_sum)
        dx = gradients.get("x")
        if d_summed is not None:
            dx = d_summed if dx is None else dx + d_summed
        return gradients | {"x": dx, "residual": dx}


_norm_op = _Norm()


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
    if weight is not None:
        check_tensor("weight", weight, x, "float", (width,))
        weight = weight.contiguous()
    if bias is not None:
        check_tensor("bias", bias, x, "float", (width,))
        bias = bias.contiguous()
    if residual is not None:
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
    call = NormCall(x, residual, weight, bias, float(eps), centred, out_dtype)
    out, summed = _norm_op(call) if runs_kernels(x, past_limit) else _norm_op.twin(call)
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

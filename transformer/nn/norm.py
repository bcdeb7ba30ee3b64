"""torch.nn's norms on the kernels: same constructors and state_dict, and an optional fused residual add."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.norm import layer_norm, rms_norm
from .tracing import Untraceable


def _over_last_axes(
    op: Callable[..., Any],
    shape: tuple[int, ...],
    x: Tensor,
    residual: Tensor | None,
    *parameters: Tensor | None,
    **options: Any,
) -> Any:
    axes = len(shape)
    if x.shape[-axes:] != shape:
        raise ValueError(f"expected an input of shape [..., {', '.join(map(str, shape))}], not {tuple(x.shape)}")
    if axes == 1:
        return op(x, *parameters, residual=residual, **options)
    rows, residual, *flat = (None if tensor is None else tensor.flatten(-axes) for tensor in (x, residual, *parameters))
    result = op(rows, *flat, residual=residual, **options)
    return result.view(x.shape) if residual is None else tuple(tensor.view(x.shape) for tensor in result)


class LayerNorm(Untraceable, nn.LayerNorm):
    def forward(self, input: Tensor, residual: Tensor | None = None, out_dtype: torch.dtype | None = None) -> Any:
        """With `residual`, returns (norm(input + residual), input + residual)."""
        self.refuse_proxy(input)
        if input.is_nested and residual is None and out_dtype is None:
            return super().forward(input)
        return _over_last_axes(
            layer_norm,
            self.normalized_shape,
            input,
            residual,
            self.weight,
            self.bias,
            eps=self.eps,
            out_dtype=out_dtype,
        )


class RMSNorm(Untraceable, nn.RMSNorm):
    def forward(self, x: Tensor, residual: Tensor | None = None, out_dtype: torch.dtype | None = None) -> Any:
        """With `residual`, returns (norm(x + residual), x + residual)."""
        self.refuse_proxy(x)
        if x.is_nested and residual is None and out_dtype is None:
            return super().forward(x)
        # torch's default is the epsilon of the dtype that it computes in.
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if self.eps is None else self.eps
        return _over_last_axes(rms_norm, self.normalized_shape, x, residual, self.weight, eps=eps, out_dtype=out_dtype)

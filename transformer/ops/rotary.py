"""The rotary op, which the stacks apply to their packed QKV."""

from typing import Any

import torch
from torch import Tensor

from .. import reference
from .autograd import needs_grad, refuse_second_derivative
from .backends import runs_kernels
from .launching import filled_by


@filled_by("rotary:rotate")
def rotate(x: Tensor, turns: Tensor, n_rotated: int, inverse: bool) -> Tensor:
    return x.new_empty(x.shape)


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, turns: Tensor, n_rotated: int) -> Tensor:
        ctx.save_for_backward(turns)
        ctx.n_rotated = n_rotated
        return rotate(x, turns, n_rotated, False)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None]:
        refuse_second_derivative("rotary")
        return rotate(d_out, ctx.saved_tensors[0], ctx.n_rotated, True), None, None


def rotary(x: Tensor, turns: Tensor, n_rotated: int) -> Tensor:
    """Rotate the first `n_rotated` heads of x [B, T, H, D], and copy the rest.

    `turns` is float32 [B or 1, T, 2, D / 2]: each token's cosines, then its sines.
    """
    if not runs_kernels(x):
        return reference.rotary(x, turns, n_rotated)
    return _Rotary.apply(x, turns, n_rotated) if needs_grad(x) else rotate(x, turns, n_rotated, False)

"""What the ops share in dealing with autograd, autocast and torch's random numbers."""

from typing import Any

import torch
from torch import Tensor


def needs_grad(*tensors: Tensor | None) -> bool:
    """If not, an op skips its autograd.Function and keeps nothing for a backward pass."""
    if torch.autograd.forward_ad._current_level >= 0:
        return True  # the Function refuses a tangent, where skipping it would drop one silently
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def apply(function: type[torch.autograd.Function], *args: Any) -> Any:
    if torch.compiler.is_compiling():
        # torch.compile refuses one tensor passed twice, as in attention(x, x, x).
        args = tuple(arg.view_as(arg) if isinstance(arg, Tensor) else arg for arg in args)
    return function.apply(*args)


def refuse_second_derivative(op: str) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"the kernels of {op} have no second derivative (create_graph=True): "
            'run the forward pass under tritonformer.backend("reference")'
        )


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype in which autocast would multiply `tensor`, or None where it would leave it alone."""
    if not torch._C._is_any_autocast_enabled() or tensor.is_meta:
        return None
    eligible = tensor.is_floating_point() and tensor.dtype is not torch.float64
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if eligible and torch.is_autocast_enabled(device) else None


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """Cast the operands of a matrix product as torch would. None passes through."""
    if not torch._C._is_any_autocast_enabled():
        return tensors
    return tuple(None if tensor is None else tensor.to(autocast_dtype(tensor) or tensor.dtype) for tensor in tensors)


def dropout_seed(probability: float, like: Tensor) -> Tensor | None:
    """Drawn by torch on the device, so that seeding, checkpointing and CUDA graphs treat it as their own."""
    return torch.randint(2**62, (1,), device=like.device) if probability > 0 else None


def empty_if(wanted: bool, like: Tensor | None, dtype: torch.dtype | None = None) -> Tensor | None:
    return like.new_empty(like.shape, dtype=dtype) if wanted and like is not None else None


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()

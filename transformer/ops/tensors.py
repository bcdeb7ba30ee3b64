"""What the ops share in preparing tensors: autocast, dropout's seed, and optional ones."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from .backends import active_transform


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


def may_read(tensor: Tensor) -> bool:
    """Whether the host may look at its values, and choose by them."""
    if torch.compiler.is_compiling() or active_transform() or tensor.is_meta or isinstance(tensor, FakeTensor):
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def empty_if(wanted: bool, like: Tensor | None, dtype: torch.dtype | None = None) -> Tensor | None:
    return like.new_empty(like.shape, dtype=dtype) if wanted and like is not None else None


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor[None]


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()

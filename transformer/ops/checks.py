"""Argument checks that several ops share. Each error names the argument and what it holds."""

import math

import torch
from torch import Tensor

INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_tensor(
    name: str, tensor: Tensor | None, beside: Tensor, dtype: torch.dtype | str, shape: tuple[int, ...] | None = None
) -> None:
    """`tensor`, if given, must be on the device of `beside`. `dtype` may also be "float", "integer" or "any"."""
    if tensor is None:
        return
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.is_nested:
        raise TypeError(f"{name} is a nested tensor, which the ops do not take: pass its values, with cu_seqlens")
    if tensor.dtype is not dtype and dtype != "any":
        is_float = dtype == "float" and tensor.is_floating_point()
        if not is_float and not (dtype == "integer" and tensor.dtype in INTEGER_DTYPES):
            raise TypeError(f"{name} must have dtype {dtype}, not {tensor.dtype}")
    if tensor.device != beside.device:
        raise ValueError(f"{name} is on device {tensor.device}, but the other inputs are on {beside.device}")
    if shape is not None and tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(tensor.shape)}")


def check_rows(name: str, tensor: Tensor) -> None:
    """A floating-point tensor of shape [..., width]."""
    check_tensor(name, tensor, tensor, "float")
    if tensor.dim() == 0:
        raise ValueError(f"{name} must have shape [..., width], but it is a scalar")


def check_probability(name: str, probability: float) -> None:
    if not 0 <= probability <= 1:
        raise ValueError(f"{name} must be between 0 and 1, not {probability}")


def check_finite(name: str, value: float | None, positive: bool = False) -> None:
    if isinstance(value, Tensor):
        raise TypeError(f"{name} must be a number, not a tensor")
    if value is not None and not (0 if positive else -math.inf) < value < math.inf:
        raise ValueError(f"{name} must be {'positive and ' if positive else ''}finite, not {value}")


def check_values(holds: Tensor, message: str) -> None:
    """A check on a tensor's contents that the host does not wait for. On a GPU it is a device-side assert."""
    if torch._C._are_functorch_transforms_active():
        return  # vmap cannot assert; the reference's own indexing refuses the same values
    try:
        torch._assert_async(holds.all(), message)
    except RuntimeError:
        if not holds.is_cpu:
            raise
        raise ValueError(message) from None

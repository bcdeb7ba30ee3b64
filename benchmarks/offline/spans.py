"""The memory that a kernel may touch."""

from collections.abc import Iterator
from typing import Any

import torch

from tritonformer.kernels.tiles import extent_of


def spans_of(argument: Any) -> Iterator[tuple[int, int]]:
    """The addresses [start, end) of each tensor in a kernel's argument."""
    if hasattr(argument, "block_shape"):  # a TMA descriptor, Triton's or Gluon's
        argument = argument.base
    if isinstance(argument, tuple):
        for item in argument:
            yield from spans_of(item)
    elif isinstance(argument, torch.Tensor) and argument.numel():
        yield argument.data_ptr(), argument.data_ptr() + extent_of(argument)

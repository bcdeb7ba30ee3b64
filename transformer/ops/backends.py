"""The one rule for whether a call runs the kernels or the reference."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

BACKENDS = ("auto", "triton", "reference")
KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
HAS_TRITON = importlib.util.find_spec("triton") is not None

# A plain global, because torch.compile can trace neither a ContextVar nor a thread-local.
_selected = "auto"


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Run every op in the block, in every thread, on "triton", on "reference", or by the default rule, "auto".

    Under "auto", a call that the kernels cannot take goes to the reference. Under "triton" it is an error.
    """
    global _selected
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {name!r}")
    previous, _selected = _selected, name
    try:
        yield
    finally:
        _selected = previous


def kernels_take_cpu_tensors() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _predates_ampere(device: torch.device) -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability(device)[0] < 8


_known_to_predate_ampere = cache(_predates_ampere)


def obstacle_to(tensor: torch.Tensor) -> str | None:
    if not HAS_TRITON:
        return "Triton is not installed"
    if tensor.dtype not in KERNEL_DTYPES:
        return f"they take float16, bfloat16 and float32, not {tensor.dtype}"
    if tensor.is_cuda:
        too_old = _predates_ampere if torch.compiler.is_compiling() else _known_to_predate_ampere
        return "Triton needs a GPU of compute capability 8.0 or later" if too_old(tensor.device) else None
    if not tensor.is_cpu:
        return f"they do not run on {tensor.device.type} tensors"
    if not kernels_take_cpu_tensors():
        return "CPU tensors need Triton's interpreter; set TRITON_INTERPRET=1 before Python starts"
    return None


def runs_kernels(tensor: torch.Tensor, past_limit: str | None = None) -> bool:
    """Whether a call on `tensor` goes to the kernels. `past_limit` names a size that they cannot take."""
    if _selected == "reference":
        return False
    obstacle = obstacle_to(tensor) or past_limit
    if obstacle is not None and _selected == "triton":
        raise RuntimeError(f'backend("triton") cannot run the kernels: {obstacle}')
    return obstacle is None

"""The one rule for whether a call runs the kernels or the reference."""

import importlib.util
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

BACKENDS = ("auto", "triton", "reference")
KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
HAS_TRITON = importlib.util.find_spec("triton") is not None

# A plain global, because torch.compile can trace neither a ContextVar nor a thread-local.
_selected = "auto"
_open_blocks: dict[object, str] = {}  # in the order of entry; threads may leave them in any
_choosing = threading.RLock()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Run every op in the block, in every thread, on "triton", on "reference", or by the default rule, "auto".

    Under "auto", a call that the kernels cannot take goes to the reference. Under "triton" it is an error. Of the
    blocks that are open, the last one entered decides.
    """
    global _selected
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {name!r}")
    block = object()
    with _choosing:
        _selected = _open_blocks[block] = name
    try:
        yield
    finally:
        with _choosing:
            del _open_blocks[block]
            _selected = next(reversed(_open_blocks.values()), "auto")


def active_transform() -> str | None:
    """A transform of torch's that only the reference can follow."""
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform"
    if torch.autograd.forward_ad._current_level >= 0:
        return "a forward-mode derivative"
    return "torch.jit.trace" if torch.jit.is_tracing() else None


def allow_reference(obstacle: str) -> None:
    if _selected == "triton":
        raise RuntimeError(f'backend("triton") cannot run the kernels: {obstacle}')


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
    if obstacle is None and (transform := active_transform()):
        obstacle = f"there are none for {transform}"
    if obstacle is not None:
        allow_reference(obstacle)
    return obstacle is None

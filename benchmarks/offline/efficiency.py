"""The modelled efficiency of attention's loops on sm_90. It ranks designs, and is never a timing."""

import os
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch

import tritonformer as tf
from tritonformer.kernels.attention.selection import HOPPER_SWITCH

from .gpus import run_on
from .loop_model import model_loops

LENGTH = 768
PEAK_FLOPS_PER_CYCLE = 4096  # of one SM, in half precision


def _mask() -> dict[str, Any]:
    return {"mask": torch.ones(LENGTH, LENGTH, dtype=torch.bool)}


def _relative_bias() -> dict[str, Any]:
    return {"relative_bias": torch.randn(1, 2 * LENGTH - 1, dtype=torch.bfloat16, requires_grad=True)}


# The head size, the options, and the target.
CALLS: dict[str, tuple[int, Callable[[], dict[str, Any]], float]] = {
    "Dense, head 128": (128, dict, 0.85),
    "Dense, head 64": (64, dict, 0.70),
    "Dense, head 96": (96, dict, 0.65),
    "Dense, head 256": (256, dict, 0.55),
    "Bool mask, head 128": (128, _mask, 0.80),
    "Bool mask, head 64": (64, _mask, 0.65),
    "Dropout, head 64": (64, lambda: {"dropout_p": 0.1}, 0.35),
    "Learned relative bias, head 64": (64, _relative_bias, 0.40),
}


def modelled_efficiency(name: str, hopper: bool) -> float:
    """Seven products at the tensor cores' peak, over the cycles of a call's own, each kernel at its best loop."""
    size, options, _ = CALLS[name]
    q, k, v = (torch.randn(1, 1, LENGTH, size, dtype=torch.bfloat16, requires_grad=True) for _ in "qkv")
    with run_on("sm_90") as launches, patch.dict(os.environ, {HOPPER_SWITCH: str(int(hopper))}):
        tf.attention(q, k, v, **options()).backward(q.detach())
    cycles = sum(
        launch.tensor_flops / max(loop.flops_per_cycle for loop in model_loops(launch.kernel))
        for launch in launches
        if launch.tensor_flops
    )
    return 7 * 2 * LENGTH**2 * size / PEAK_FLOPS_PER_CYCLE / cycles

"""The Python time of a call up to the driver, as a multiple of torch's whole SDPA on one CPU element."""

import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

import tritonformer as tf

from .gpus import compile_for

_run = JITFunction.run  # Triton's own


def _least_seconds(run: Callable[[], Any], calls: int = 200, rounds: int = 30) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            run()
        return (time.perf_counter() - start) / calls

    return min(seconds() for _ in range(rounds))


def _call(sdpa: Callable[..., Any], length: int, size: int, trains: bool) -> Callable[[], Any]:
    inputs = [torch.zeros(1, 1, length, size, dtype=torch.bfloat16, requires_grad=trains) for _ in "qkv"]
    mask, d_out = torch.ones(length, length, dtype=torch.bool), torch.zeros(1, 1, length, size, dtype=torch.bfloat16)
    if trains:
        return lambda: torch.autograd.grad(sdpa(*inputs, mask), inputs, d_out)
    return lambda: sdpa(*inputs, is_causal=True)


# The length, whether it is masked and runs both passes, and the target.
CALLS = {"Causal forward, length 32": (32, False, 5), "Masked forward and backward, length 512": (512, True, 7)}


def python_time(name: str) -> tuple[float, float]:
    """Ours and torch's, in seconds, with the kernels that sm_90 would select. Triton's Python counts."""
    length, trains, _ = CALLS[name]
    torch.set_num_threads(1)
    with (
        compile_for("sm_90"),
        patch.object(JITFunction, "run", _run),
        patch.multiple(CompiledKernel, run=staticmethod(lambda *args: None), _init_handles=lambda kernel: None),
    ):
        ours = _least_seconds(_call(tf.scaled_dot_product_attention, length, 64, trains))
    return ours, _least_seconds(_call(F.scaled_dot_product_attention, 1, 1, trains))

"""Activations on float32 tiles. Each returns its value and its slope; the compiler drops an unused one."""

import triton
import triton.language as tl

from .tiles import LOG2E


@triton.jit
def _gated_by_sigmoid(x: tl.tensor, logit: tl.tensor, logit_slope: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    gate = 1 / (1 + tl.exp2(logit * -LOG2E))
    value = x * gate
    return value, gate + value * (1 - gate) * logit_slope


@triton.jit
def relu(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.where(x <= 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)


@triton.jit
def gelu(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    # Abramowitz and Stegun 26.2.17 gives the normal tail within 7.5e-8, under float32's epsilon. It has no
    # branch, unlike erf, and shares its one exponential with the slope.
    density = 0.3989422804014327 * tl.exp2(x * x * (-0.5 * LOG2E))
    divisor = 1 + 0.2316419 * tl.abs(x)
    t = tl.rsqrt(divisor * divisor)  # a third of the instructions of a division
    series = 0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429)))
    tail = density * t * series
    below = tl.where(x < 0, tail, 1 - tail)
    return x * below, below + x * density


@triton.jit
def gelu_tanh(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    # (1 + tanh(u)) / 2 is sigmoid(2u).
    LINEAR: tl.constexpr = 2 * 0.7978845608028654
    CUBIC: tl.constexpr = LINEAR * 0.044715
    square = x * x
    return _gated_by_sigmoid(x, x * (LINEAR + CUBIC * square), LINEAR + 3 * CUBIC * square)


@triton.jit
def silu(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return _gated_by_sigmoid(x, x, 1.0)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the exponential form cancels, and a soft-cap would magnify that; a series takes over."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.0625, series, 1 - 2 / (1 + tl.exp2(x * (2 * LOG2E))))


ACTIVATIONS = {"relu": relu, "gelu": gelu, "gelu_tanh": gelu_tanh, "silu": silu}

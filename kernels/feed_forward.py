"""The two products of a feed-forward network that have element-wise work to absorb.

Forward: the up-projection, with bias, activation, gate and dropout. Backward: the product that gives the hidden
layer's gradient, with all their derivatives. The remaining products are plain, and left to cuBLAS.

In a wide layer, a pass over the hidden layer costs less than our products might lose to cuBLAS's. There cuBLAS
multiplies, and these kernels do the rest in place.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from . import configs
from .activations import ACTIVATIONS
from .dropout import Dropout, dropout_of, kept
from .matmul import MIN_ROWS_FOR_TMA, STRIP, biased, products, strips, tile_of_program
from .partial_sums import sum_partials
from .tiles import Matrix, load_tile, store_tile, tile_source

MIN_WIDTH_FOR_CUBLAS = 2048


class Spot(NamedTuple):
    """Where a strip lies in the contiguous [n_rows, n_hidden] tensors."""

    row: tl.tensor
    col: tl.tensor
    n_rows: tl.tensor
    n_hidden: tl.tensor


@triton.jit
def _load(source: tl.tensor, spot: Spot, ROWS: tl.constexpr) -> tl.tensor:
    matrix = Matrix(source, (spot.n_hidden, 1), None, None, spot.n_rows, spot.n_hidden)
    return load_tile(matrix, spot.row, spot.col, ROWS, STRIP).to(tl.float32)


@triton.jit
def _store(target: tl.tensor, spot: Spot, values: tl.tensor) -> None:
    if target is not None:
        store_tile(
            Matrix(target, (spot.n_hidden, 1), None, None, spot.n_rows, spot.n_hidden), spot.row, spot.col, values
        )


@triton.jit
def _dropout_factor(dropout: Dropout, spot: Spot, ROWS: tl.constexpr) -> tl.tensor:
    if dropout is None:
        return 1.0
    else:
        return tl.where(kept(dropout, 0, spot.row, spot.col, ROWS, STRIP), dropout.keep_scale, 0.0)


@configs.entry_point
@triton.jit(do_not_specialize=["n_rows"])
def feed_forward_up(
    hidden: tl.tensor, saved_up: tl.tensor, saved_gate: tl.tensor, x: tl.tensor, x_strides: tl.tuple,
    w_up: tl.tensor, w_up_strides: tl.tuple, w_gate: tl.tensor, w_gate_strides: tl.tuple, b_up: tl.tensor,
    b_gate: tl.tensor, dropout: Dropout, n_rows: tl.tensor, n_hidden: tl.tensor, width: tl.tensor,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> None:
    """Without `x`, the projections are already in `saved_up` and `saved_gate`."""
    row, col = tile_of_program(n_rows, n_hidden, ROWS, COLS)
    if x is not None:
        ups, gates = products(
            Matrix(x, x_strides, None, None, n_rows, width),
            Matrix(w_up, w_up_strides, None, None, n_hidden, width),
            Matrix(w_gate, w_gate_strides, None, None, n_hidden, width),
            row, col, width, w_gate is not None, False, True, ROWS, COLS, DEPTH, PRECISION,
        )
        up_strips, gate_strips = strips(ups), strips(gates)
    for INDEX in tl.static_range(COLS // STRIP):
        spot = Spot(row, col + INDEX * STRIP, n_rows, n_hidden)
        if x is None:
            up = _load(saved_up, spot, ROWS)
            gate = None if saved_gate is None else _load(saved_gate, spot, ROWS)
        else:
            up = biased(up_strips[INDEX], b_up, spot.col, n_hidden)
            _store(saved_up, spot, up)
            gate = None if w_gate is None else biased(gate_strips[INDEX], b_gate, spot.col, n_hidden)
            _store(saved_gate, spot, gate)
        values = ACTIVATION(up)[0] if gate is None else ACTIVATION(gate)[0] * up
        _store(hidden, spot, values * _dropout_factor(dropout, spot, ROWS))


@triton.jit
def _store_gradient(target: tl.tensor, bias_partials: tl.tensor, spot: Spot, gradient: tl.tensor) -> None:
    _store(target, spot, gradient)
    if bias_partials is not None:
        one_row = Spot(spot.row // gradient.shape[0], spot.col, spot.n_rows, spot.n_hidden)
        _store(bias_partials, one_row, tl.sum(gradient, 0, keep_dims=True))


@configs.entry_point
@triton.jit(do_not_specialize=["n_rows"])
def feed_forward_backward(
    hidden: tl.tensor, d_up: tl.tensor, d_gate: tl.tensor, d_b_ups: tl.tensor, d_b_gates: tl.tensor,
    d_out: tl.tensor, d_out_strides: tl.tuple, w_down: tl.tensor, w_down_strides: tl.tuple, saved_up: tl.tensor,
    saved_gate: tl.tensor, dropout: Dropout, n_rows: tl.tensor, n_hidden: tl.tensor, width: tl.tensor,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> None:
    """Also rebuilds the hidden layer, which the down-projection's gradient needs, so that it is never kept.

    Without `d_out`, the hidden layer's gradient is already in `d_up`.
    """
    row, col = tile_of_program(n_rows, n_hidden, ROWS, COLS)
    if d_out is not None:
        d_hiddens, _ = products(
            Matrix(d_out, d_out_strides, None, None, n_rows, width),
            Matrix(w_down, w_down_strides, None, None, width, n_hidden),
            None, row, col, 0 if d_up is None else width, False, False, False, ROWS, COLS, DEPTH, PRECISION,
        )
        d_hidden_strips = strips(d_hiddens)
    for INDEX in tl.static_range(COLS // STRIP):
        spot = Spot(row, col + INDEX * STRIP, n_rows, n_hidden)
        factor = _dropout_factor(dropout, spot, ROWS)
        d_hidden = (_load(d_up, spot, ROWS) if d_out is None else d_hidden_strips[INDEX]) * factor
        up = _load(saved_up, spot, ROWS)
        if saved_gate is None:
            value, slope = ACTIVATION(up)
            _store(hidden, spot, value * factor)
            _store_gradient(d_up, d_b_ups, spot, d_hidden * slope)
        else:
            value, slope = ACTIVATION(_load(saved_gate, spot, ROWS))
            _store(hidden, spot, value * up * factor)
            _store_gradient(d_up, d_b_ups, spot, d_hidden * value)
            _store_gradient(d_gate, d_b_gates, spot, d_hidden * up * slope)


def _tiles_for(kernel: str, rows: torch.Tensor, gated: bool) -> configs.Tiles:
    variant = configs.variant_of(rows.dtype) + ("_gated" if gated else "")
    # Rounded up so that the cache of keys stays small however many row counts come by.
    return configs.tiles_for(rows.device, kernel, variant, configs.next_power_of_2(len(rows)))


def _is_wide(rows: torch.Tensor) -> bool:
    """With few rows, reading the weights is all the work, and a launch saved counts for more."""
    return rows.shape[1] >= MIN_WIDTH_FOR_CUBLAS and rows.shape[0] > MIN_ROWS_FOR_TMA


def _project(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)


def forward(
    hidden: torch.Tensor, saved_up: torch.Tensor | None, saved_gate: torch.Tensor | None, x: torch.Tensor,
    w_up: torch.Tensor, w_gate: torch.Tensor | None, b_up: torch.Tensor | None, b_gate: torch.Tensor | None,
    seed: torch.Tensor | None, dropout_p: float, activation: str,
) -> None:
    if hidden.numel() == 0:
        return
    n_rows, n_hidden = hidden.shape
    rows, cols, depth, warps, stages, _ = _tiles_for("feed_forward_up", x, w_gate is not None)
    use_tma = n_rows > MIN_ROWS_FOR_TMA
    operands: tuple[Any, ...] = (None,) * 8
    if _is_wide(x):
        saved_up = _project(hidden if saved_up is None else saved_up, x, w_up, b_up)
        if w_gate is not None:
            saved_gate = _project(torch.empty_like(hidden) if saved_gate is None else saved_gate, x, w_gate, b_gate)
    else:
        gate_source = (None, None) if w_gate is None else tile_source(w_gate, cols, depth, use_tma)
        x_source, up_source = tile_source(x, rows, depth, use_tma), tile_source(w_up, cols, depth, use_tma)
        operands = (*x_source, *up_source, *gate_source, b_up, b_gate)
    feed_forward_up[(configs.ceil_div(n_rows, rows) * configs.ceil_div(n_hidden, cols),)](
        hidden, saved_up, saved_gate, *operands, dropout_of(seed, dropout_p), n_rows, n_hidden, x.shape[1],
        ACTIVATIONS[activation], rows, cols, depth, configs.precision_of(x), **configs.options(warps, stages),
    )


def backward(
    hidden: torch.Tensor | None, d_up: torch.Tensor | None, d_gate: torch.Tensor | None, d_b_up: torch.Tensor | None,
    d_b_gate: torch.Tensor | None, d_out: torch.Tensor, w_down: torch.Tensor, saved_up: torch.Tensor,
    saved_gate: torch.Tensor | None, seed: torch.Tensor | None, dropout_p: float, activation: str,
) -> None:
    n_rows, n_hidden = saved_up.shape
    rows, cols, depth, warps, stages, _ = _tiles_for("feed_forward_backward", d_out, saved_gate is not None)
    row_tiles = configs.ceil_div(n_rows, rows)
    partials = [
        None if total is None else d_out.new_empty((row_tiles, n_hidden), dtype=torch.float32)
        for total in (d_b_up, d_b_gate)
    ]
    use_tma = n_rows > MIN_ROWS_FOR_TMA and d_up is not None
    operands: tuple[Any, ...] = (None,) * 4
    if d_up is not None and _is_wide(d_out):
        torch.mm(d_out, w_down, out=d_up)
    else:
        operands = (*tile_source(d_out, rows, depth, use_tma), *tile_source(w_down, depth, cols, use_tma))
    if saved_up.numel() > 0:
        feed_forward_backward[(row_tiles * configs.ceil_div(n_hidden, cols),)](
            hidden, d_up, d_gate, *partials, *operands, saved_up, saved_gate, dropout_of(seed, dropout_p), n_rows,
            n_hidden, d_out.shape[1], ACTIVATIONS[activation], rows, cols, depth, configs.precision_of(d_out),
            **configs.options(warps, stages),
        )
    sum_partials(partials, (d_b_up, d_b_gate))

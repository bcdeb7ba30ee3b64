"""A residual add, a norm and a projection in one launch, for the few rows of a decoding step.

Reading the weights is all the work there. So each program normalises the rows for itself, from L2, which saves the
norm's own launch.
"""

import torch
import triton
import triton.language as tl

from . import configs
from .activations import ACTIVATIONS
from .matmul import biased
from .norm import affine, centre, load_sum, rows_of, statistics, store_rows
from .tiles import Matrix, dot, load_tile, narrow, store_tile

LEAST_ROWS = tl.constexpr(16)  # of a product


@configs.entry_point
@triton.jit(do_not_specialize=["n_rows"])
def normed_projection(
    out: tl.tensor, summed: tl.tensor, x: tl.tensor, x_strides: tl.tuple, residual: tl.tensor,
    residual_strides: tl.tuple, gain: tl.tensor, shift: tl.tensor, w_up: tl.tensor, w_up_strides: tl.tuple,
    w_gate: tl.tensor, w_gate_strides: tl.tuple, b_up: tl.tensor, b_gate: tl.tensor, n_rows: tl.tensor,
    n_cols: tl.tensor, eps: tl.tensor,
    ACTIVATION: tl.constexpr, CENTRED: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    COLS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> None:
    whole = load_sum(x, x_strides, residual, residual_strides, summed, 0, n_rows, ROWS, WIDTH, BLOCK)
    if residual is not None:
        if tl.program_id(0) == 0:
            store_rows(summed, 0, n_rows, whole, WIDTH)
    _, mean, inverse = statistics(whole, eps, CENTRED, WIDTH)

    col = tl.program_id(0) * COLS
    ups, gates = tl.zeros([LEAST_ROWS, COLS], tl.float32), tl.zeros([LEAST_ROWS, COLS], tl.float32)
    for inner in range(0, WIDTH, DEPTH):
        part = load_sum(x, x_strides, residual, residual_strides, summed, 0, n_rows, ROWS, WIDTH, DEPTH, inner)
        if CENTRED:
            part = centre(part, mean, WIDTH, inner)
        normed = narrow(affine(part * inverse, gain, shift, WIDTH, inner), out.dtype.element_ty)
        # Copies fill the product's rows, so that the norm's arithmetic is done for the real ones alone.
        left = tl.broadcast_to(normed[None], LEAST_ROWS // ROWS, ROWS, DEPTH).reshape(LEAST_ROWS, DEPTH)
        weights = load_tile(Matrix(w_up, w_up_strides, None, None, n_cols, WIDTH), col, inner, COLS, DEPTH)
        ups = dot(left, tl.trans(weights), ups, PRECISION)
        if w_gate is not None:
            weights = load_tile(Matrix(w_gate, w_gate_strides, None, None, n_cols, WIDTH), col, inner, COLS, DEPTH)
            gates = dot(left, tl.trans(weights), gates, PRECISION)

    values = biased(ups, b_up, col, n_cols)
    if w_gate is not None:
        values *= ACTIVATION(biased(gates, b_gate, col, n_cols))[0]
    elif ACTIVATION is not None:
        values = ACTIVATION(values)[0]
    store_tile(Matrix(out, (n_cols, 1), None, None, n_rows, n_cols), 0, col, values)


def project(
    out: torch.Tensor, summed: torch.Tensor | None, x: torch.Tensor, residual: torch.Tensor | None,
    gain: torch.Tensor | None, shift: torch.Tensor | None, w_up: torch.Tensor, b_up: torch.Tensor | None,
    w_gate: torch.Tensor | None, b_gate: torch.Tensor | None, eps: float, centred: bool, activation: str | None,
) -> None:
    n_cols, width = w_up.shape
    n_rows, variant = x.numel() // width, configs.variant_of(x.dtype) + ("" if w_gate is None else "_gated")
    tiles = configs.tiles_for(x.device, "feed_forward_up", variant, LEAST_ROWS.value)
    normed_projection[(configs.ceil_div(n_cols, tiles.cols),)](
        out, summed, *rows_of(x), *rows_of(residual), gain, shift, *rows_of(w_up), *rows_of(w_gate), b_up, b_gate,
        n_rows, n_cols, eps, None if activation is None else ACTIVATIONS[activation], centred,
        configs.next_power_of_2(n_rows), width, configs.next_power_of_2(width), tiles.cols, tiles.depth,
        configs.precision_of(x), **configs.options(tiles.warps, tiles.stages),
    )

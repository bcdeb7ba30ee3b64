"""LayerNorm and RMSNorm with a fused residual add. A program holds whole rows, so each is read once."""

from typing import Any

import torch
import triton
import triton.language as tl

from . import configs
from .partial_sums import sum_partials
from .tiles import Matrix, load_tile, narrow, store_tile


@triton.jit
def load_rows(
    source: tl.tensor, strides: tl.tuple, row: tl.tensor, n_rows: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, col: tl.tensor = 0,
) -> tl.tensor:
    return load_tile(Matrix(source, strides, None, None, n_rows, WIDTH), row, col, ROWS, BLOCK).to(tl.float32)


@triton.jit
def store_rows(
    target: tl.tensor, row: tl.tensor, n_rows: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr, col: tl.tensor = 0
) -> None:
    store_tile(Matrix(target, (WIDTH, 1), None, None, n_rows, WIDTH), row, col, values)


@triton.jit
def centre(x: tl.tensor, mean: tl.tensor, WIDTH: tl.constexpr, col: tl.tensor = 0) -> tl.tensor:
    return tl.where(col + tl.arange(0, x.shape[1])[None, :] < WIDTH, x - mean, 0.0)


@triton.jit
def load_sum(
    x: tl.tensor, x_strides: tl.tuple, residual: tl.tensor, residual_strides: tl.tuple, summed: tl.tensor,
    row: tl.tensor, n_rows: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, col: tl.tensor = 0,
) -> tl.tensor:
    """Rounded to the dtype of `summed`, as the backward pass will read it."""
    values = load_rows(x, x_strides, row, n_rows, ROWS, WIDTH, BLOCK, col)
    if residual is not None:
        values += load_rows(residual, residual_strides, row, n_rows, ROWS, WIDTH, BLOCK, col)
        values = narrow(values, summed.dtype.element_ty).to(tl.float32)
    return values


@triton.jit
def statistics(values: tl.tensor, eps: tl.tensor, CENTRED: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Whole rows, less their means if CENTRED; those means; and their inverse deviations."""
    mean = tl.zeros([values.shape[0], 1], tl.float32)
    if CENTRED:
        # Centring before squaring keeps the variance of rows far from zero.
        mean = tl.sum(values, 1, keep_dims=True) / WIDTH
        values = centre(values, mean, WIDTH)
    return values, mean, tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)


@triton.jit
def affine(values: tl.tensor, weight: tl.tensor, bias: tl.tensor, WIDTH: tl.constexpr, col: tl.tensor = 0) -> tl.tensor:
    if weight is not None:
        values *= load_rows(weight, (0, 1), 0, 1, 1, WIDTH, values.shape[1], col)
    if bias is not None:
        values += load_rows(bias, (0, 1), 0, 1, 1, WIDTH, values.shape[1], col)
    return values


@configs.entry_point
@triton.jit(do_not_specialize=["n_rows"])
def norm_forward(
    out: tl.tensor, summed: tl.tensor, stats: tl.tensor, x: tl.tensor, x_strides: tl.tuple,
    residual: tl.tensor, residual_strides: tl.tuple, weight: tl.tensor, bias: tl.tensor, n_rows: tl.tensor,
    eps: tl.tensor,
    CENTRED: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """`stats` is float32 [rows, 1 + CENTRED]: the inverse deviation and, if CENTRED, the mean."""
    row = tl.program_id(0).to(tl.int64) * ROWS
    rows = row + tl.arange(0, ROWS)[:, None]
    values = load_sum(x, x_strides, residual, residual_strides, summed, row, n_rows, ROWS, WIDTH, BLOCK)
    if residual is not None:
        store_rows(summed, row, n_rows, values, WIDTH)
    values, mean, inverse = statistics(values, eps, CENTRED, WIDTH)
    if stats is not None:
        tl.store(stats + rows * (1 + CENTRED), inverse, rows < n_rows)
        if CENTRED:
            tl.store(stats + rows * 2 + 1, mean, rows < n_rows)
    store_rows(out, row, n_rows, affine(values * inverse, weight, bias, WIDTH), WIDTH)


@triton.jit
def _gain(weight: tl.tensor, col: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    if weight is None:
        return 1.0
    else:
        return load_rows(weight, (0, 1), 0, 1, 1, WIDTH, BLOCK, col)


@triton.jit
def _normed(
    x: tl.tensor, x_strides: tl.tuple, stats: tl.tensor, row: tl.tensor, n_rows: tl.tensor, col: tl.tensor,
    CENTRED: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tuple:
    """A tile as the forward pass normalised it, and its rows' inverse deviations."""
    rows = row + tl.arange(0, ROWS)[:, None]
    values = load_rows(x, x_strides, row, n_rows, ROWS, WIDTH, BLOCK, col)
    inverse = tl.load(stats + rows * (1 + CENTRED), rows < n_rows, other=0.0)
    if CENTRED:
        values = centre(values, tl.load(stats + rows * 2 + 1, rows < n_rows, other=0.0), WIDTH, col)
    return values * inverse, inverse


@configs.entry_point
@triton.jit(do_not_specialize=["n_rows"])
def norm_backward(
    dx: tl.tensor, d_residual: tl.tensor, d_weights: tl.tensor, d_biases: tl.tensor,
    d_out: tl.tensor, d_out_strides: tl.tuple, d_summed: tl.tensor, d_summed_strides: tl.tuple,
    x: tl.tensor, x_strides: tl.tuple, weight: tl.tensor, stats: tl.tensor, n_rows: tl.tensor,
    CENTRED: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:
    """Programs stride over the rows. Each leaves a row of float32 partial sums in `d_weights` and `d_biases`.

    Those of a row wider than BLOCK would not fit in registers. Neighbouring programs then share its columns, and each
    reads the others', from L2, for the row's two sums.
    """
    N_PARTS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    program, n_programs, part = tl.program_id(0) // N_PARTS, tl.num_programs(0) // N_PARTS, tl.program_id(0) % N_PARTS
    col, gain = part * BLOCK, _gain(weight, part * BLOCK, WIDTH, BLOCK)
    d_weight = tl.zeros([ROWS, BLOCK], tl.float32)
    d_bias = tl.zeros([ROWS, BLOCK], tl.float32)

    for block in tl.range(program, tl.cdiv(n_rows, ROWS), n_programs, num_stages=STAGES):
        row = tl.cast(block, tl.int64) * ROWS
        along, total = tl.zeros([ROWS, 1], tl.float32), tl.zeros([ROWS, 1], tl.float32)
        if dx is not None and N_PARTS > 1:
            for step in range(1, N_PARTS):
                other = (part + step) % N_PARTS * BLOCK
                others, _ = _normed(x, x_strides, stats, row, n_rows, other, CENTRED, ROWS, WIDTH, BLOCK)
                d_others = load_rows(d_out, d_out_strides, row, n_rows, ROWS, WIDTH, BLOCK, other)
                d_others *= _gain(weight, other, WIDTH, BLOCK)
                along += tl.sum(d_others * others, 1, keep_dims=True)
                total += tl.sum(d_others, 1, keep_dims=True)
        normed, inverse = _normed(x, x_strides, stats, row, n_rows, col, CENTRED, ROWS, WIDTH, BLOCK)
        d_rows = load_rows(d_out, d_out_strides, row, n_rows, ROWS, WIDTH, BLOCK, col)
        d_weight += d_rows * normed
        d_bias += d_rows

        if dx is not None:
            d_normed = d_rows * gain
            d_values = d_normed - normed * ((along + tl.sum(d_normed * normed, 1, keep_dims=True)) / WIDTH)
            if CENTRED:
                d_values -= (total + tl.sum(d_normed, 1, keep_dims=True)) / WIDTH
            d_values *= inverse
            if d_summed is not None:
                d_values += load_rows(d_summed, d_summed_strides, row, n_rows, ROWS, WIDTH, BLOCK, col)
            store_rows(dx, row, n_rows, d_values, WIDTH, col)
            if d_residual is not None:
                store_rows(d_residual, row, n_rows, d_values, WIDTH, col)

    if d_weights is not None:
        store_rows(d_weights, program, n_programs, tl.sum(d_weight, 0, keep_dims=True), WIDTH, col)
    if d_biases is not None:
        store_rows(d_biases, program, n_programs, tl.sum(d_bias, 0, keep_dims=True), WIDTH, col)


def rows_of(tensor: torch.Tensor | None) -> tuple[Any, Any]:
    """A tensor as rows, and their strides."""
    if tensor is None:
        return None, None
    rows = tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1])
    return rows, rows.stride()


def _tiling(kernel: str, x: torch.Tensor) -> tuple[configs.Tiles, int, int, dict[str, int]]:
    """The table's tiles, the rows that a program takes at once, the columns, and launch options."""
    padded = configs.next_power_of_2(x.shape[-1])
    tiles = configs.tiles_for(x.device, kernel, "any", padded)
    block = min(padded, tiles.cols)
    options = configs.options(tiles.warps) | (configs.register_cap(x.device, tiles.warps) if padded > 8192 else {})
    return tiles, min(tiles.rows * tiles.cols // block, 64), block, options


def forward(
    out: torch.Tensor, summed: torch.Tensor | None, stats: torch.Tensor | None, x: torch.Tensor,
    residual: torch.Tensor | None, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float, centred: bool,
) -> None:
    if x.numel() == 0:
        return
    width = x.shape[-1]
    n_rows = x.numel() // width
    _, rows, block, options = _tiling("norm_forward", x)
    norm_forward[(configs.ceil_div(n_rows, rows),)](
        out, summed, stats, *rows_of(x), *rows_of(residual), weight, bias, n_rows, eps, centred, rows, width, block,
        **options,
    )


def backward(
    dx: torch.Tensor | None, d_residual: torch.Tensor | None, d_weight: torch.Tensor | None,
    d_bias: torch.Tensor | None, d_out: torch.Tensor, d_summed: torch.Tensor | None, x: torch.Tensor,
    weight: torch.Tensor | None, stats: torch.Tensor, centred: bool,
) -> None:
    """`x` is what was normalised. `d_residual` is a second copy of `dx`, for a residual of another dtype."""
    n_rows, width = len(stats), x.shape[-1]
    tiles, rows, block, options = _tiling("norm_backward", x)
    n_parts = max(configs.ceil_div(width, block), 1)
    room = tiles.programs_per_sm * configs.gpu_of(x.device).num_sms // n_parts
    n_programs = min(configs.ceil_div(n_rows, rows), max(room, 1))
    partials = [None if total is None else stats.new_empty((n_programs, width)) for total in (d_weight, d_bias)]
    if x.numel() > 0:
        norm_backward[(n_programs * n_parts,)](
            dx, d_residual, *partials, *rows_of(d_out), *rows_of(d_summed), *rows_of(x), weight, stats, n_rows,
            centred, rows, width, block, tiles.stages, **options,
        )
    sum_partials(partials, (d_weight, d_bias))

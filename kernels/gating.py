"""activation(gate) × up and its gradients, for projections that others have computed, as under LoRA."""

import torch
import triton
import triton.language as tl

from .activations import ACTIVATIONS
from .configs import ceil_div, entry_point, next_power_of_2, options
from .tiles import Matrix, load_tile, store_tile

ELEMENTS_PER_PROGRAM = 2048
MAX_COLS = 256  # which divides most hidden widths


@entry_point
@triton.jit(do_not_specialize=["n_rows"])
def gated_activation(
    results: tl.tuple, result_stride: tl.tensor, gate: tl.tensor, gate_strides: tl.tuple, up: tl.tensor,
    up_strides: tl.tuple, d_out: tl.tensor, d_out_strides: tl.tuple, n_rows: tl.tensor, n_cols: tl.tensor,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:
    """`results` holds the product or, given `d_out`, the gradients of `gate` and `up`."""
    per_row = tl.cdiv(n_cols, COLS)
    row, col = tl.program_id(0) // per_row * ROWS, tl.program_id(0) % per_row * COLS
    gates = load_tile(Matrix(gate, gate_strides, None, None, n_rows, n_cols), row, col, ROWS, COLS).to(tl.float32)
    ups = load_tile(Matrix(up, up_strides, None, None, n_rows, n_cols), row, col, ROWS, COLS).to(tl.float32)
    value, slope = ACTIVATION(gates)
    if d_out is None:
        store_tile(Matrix(results[0], (result_stride, 1), None, None, n_rows, n_cols), row, col, value * ups)
    else:
        d_outs = load_tile(Matrix(d_out, d_out_strides, None, None, n_rows, n_cols), row, col, ROWS, COLS)
        d_gates, d_ups = d_outs.to(tl.float32) * ups * slope, d_outs.to(tl.float32) * value
        store_tile(Matrix(results[0], (result_stride, 1), None, None, n_rows, n_cols), row, col, d_gates)
        store_tile(Matrix(results[1], (result_stride, 1), None, None, n_rows, n_cols), row, col, d_ups)


def launch_gating(
    results: tuple[torch.Tensor, ...], gate: torch.Tensor, up: torch.Tensor, d_out: torch.Tensor | None, activation: str
) -> None:
    if gate.numel() == 0:
        return
    n_rows, n_cols = gate.shape
    cols = min(next_power_of_2(n_cols), MAX_COLS)
    rows = ELEMENTS_PER_PROGRAM // cols
    gated_activation[(ceil_div(n_rows, rows) * ceil_div(n_cols, cols),)](
        results, results[0].stride(0), gate, gate.stride(), up, up.stride(), d_out,
        None if d_out is None else d_out.stride(), n_rows, n_cols, ACTIVATIONS[activation], rows, cols, **options(),
    )

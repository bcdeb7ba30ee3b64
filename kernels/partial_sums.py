"""Finish two column sums in one launch, from the float32 rows that a kernel's programs left."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from .configs import ceil_div, entry_point, options
from .tiles import Matrix, load_tile, store_tile

ROWS, COLS = tl.constexpr(128), tl.constexpr(32)


@triton.jit
def _sum_columns(total: tl.tensor, partials: tl.tensor, n_rows: tl.tensor, n_cols: tl.tensor) -> None:
    col = tl.program_id(0) * COLS
    sums = tl.zeros([ROWS, COLS], tl.float32)
    for row in range(0, n_rows, ROWS):
        sums += load_tile(Matrix(partials, (n_cols, 1), None, None, n_rows, n_cols), row, col, ROWS, COLS)
    store_tile(Matrix(total, (0, 1), None, None, 1, n_cols), 0, col, tl.sum(sums, 0, keep_dims=True))


@entry_point
@triton.jit(do_not_specialize=["n_rows"])
def partial_sums(totals: tl.tuple, partials: tl.tuple, n_rows: tl.tensor, n_cols: tl.tensor) -> None:
    for INDEX in tl.static_range(len(totals)):
        _sum_columns(totals[INDEX], partials[INDEX], n_rows, n_cols)


def sum_partials(partials: Sequence[torch.Tensor | None], totals: Sequence[torch.Tensor | None]) -> None:
    """Set each total that is not None to the sum of its rows. All the partials have one shape."""
    sources = tuple(partial for partial in partials if partial is not None)
    if sources and sources[0].shape[1] > 0:
        n_rows, n_cols = sources[0].shape
        targets = tuple(total for total in totals if total is not None)
        partial_sums[(ceil_div(n_cols, COLS.value),)](targets, sources, n_rows, n_cols, **options())

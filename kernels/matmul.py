"""The main loop of a matrix product, for kernels that add their own epilogue."""

import triton
import triton.language as tl

from .tiles import Matrix, dot, load_tile

ROW_TILES_TOGETHER = tl.constexpr(8)
STRIP = tl.constexpr(32)
MIN_ROWS_FOR_TMA = 256  # below this, encoding descriptors on the host takes longer than the product


@triton.jit
def tile_of_program(n_rows: tl.tensor, n_cols: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tuple:
    """The first row and column of this program's tile. Neighbours form a patch, and share operands in L2."""
    program = tl.program_id(0)
    per_stripe = tl.cdiv(n_cols, COLS) * ROW_TILES_TOGETHER
    first = program // per_stripe * ROW_TILES_TOGETHER
    height = tl.minimum(tl.cdiv(n_rows, ROWS) - first, ROW_TILES_TOGETHER)
    within = program % per_stripe
    return (first + within % height) * ROWS, within // height * COLS


@triton.jit
def _operand(
    matrix: Matrix, row: tl.tensor, col: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    if TRANSPOSED:
        return tl.trans(load_tile(matrix, col, row, COLS, ROWS))
    else:
        return load_tile(matrix, row, col, ROWS, COLS)


@triton.jit
def products(
    a: Matrix, b: Matrix, second_b: Matrix, row: tl.tensor, col: tl.tensor, depth: tl.tensor,
    BOTH: tl.constexpr, A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tuple:
    """The tiles at (row, col) of a @ b and, if BOTH, of a @ second_b, reading `a` once."""
    first = tl.zeros([ROWS, COLS], tl.float32)
    second = tl.zeros([ROWS, COLS], tl.float32)
    for inner in range(0, depth, DEPTH):
        left = _operand(a, row, inner, ROWS, DEPTH, A_TRANSPOSED)
        first = dot(left, _operand(b, inner, col, DEPTH, COLS, B_TRANSPOSED), first, PRECISION)
        if BOTH:
            second = dot(left, _operand(second_b, inner, col, DEPTH, COLS, B_TRANSPOSED), second, PRECISION)
    return first, second


@triton.jit
def biased(values: tl.tensor, bias: tl.tensor, col: tl.tensor, n_cols: tl.tensor) -> tl.tensor:
    if bias is not None:
        values += load_tile(Matrix(bias, (0, 1), None, None, 1, n_cols), 0, col, 1, values.shape[1]).to(tl.float32)
    return values


@triton.jit
def strips(tile: tl.tensor) -> tl.tuple:
    """A tile as a tuple of strips of STRIP columns.

    An epilogue that takes them in turn needs few registers. Two programs then fit on a processor, and one's
    epilogue overlaps the other's products.
    """
    if tile.shape[1] == STRIP:
        return (tile,)
    else:
        left, right = tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()
        return strips(left) + strips(right)

"""Rotary positions, half-split: of a head's first 2·HALF elements, element i rotates with element i + HALF."""

import torch
import triton
import triton.language as tl

from .configs import ceil_div, entry_point, next_power_of_2, options
from .tiles import Matrix, load_tile, store_tile

ELEMENTS_PER_PROGRAM = 2048


@triton.jit
def _load_halves(
    source: tl.tensor, strides: tl.tuple, batch: tl.tensor, token: tl.tensor, head: tl.tensor, n_heads: tl.tensor,
    HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tuple:
    low = load_tile(Matrix(source, strides, batch, token, n_heads, HALF), head, 0, HEADS, BLOCK)
    high = load_tile(Matrix(source, strides, batch, token, n_heads, 2 * HALF), head, HALF, HEADS, BLOCK)
    return low.to(tl.float32), high.to(tl.float32)


@entry_point
@triton.jit(do_not_specialize=["n_tokens"])
def rotary(
    out: tl.tensor, out_strides: tl.tuple, x: tl.tensor, x_strides: tl.tuple, cos: tl.tensor, cos_strides: tl.tuple,
    sin: tl.tensor, sin_strides: tl.tuple, n_tokens: tl.tensor, n_heads: tl.tensor, n_rotated: tl.tensor,
    TRANSPOSED: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """A program takes HEADS heads of one token. Heads from `n_rotated` on, the values, pass through."""
    batch, token = tl.program_id(0) // n_tokens, tl.program_id(0) % n_tokens
    head = tl.program_id(1) * HEADS
    rotates = head + tl.arange(0, HEADS)[:, None] < n_rotated
    cos_low, cos_high = _load_halves(cos, cos_strides, batch, token, 0, 1, 1, HALF, BLOCK)
    sin_low, sin_high = _load_halves(sin, sin_strides, batch, token, 0, 1, 1, HALF, BLOCK)
    if TRANSPOSED:
        sin_low, sin_high = -sin_high, -sin_low

    low, high = _load_halves(x, x_strides, batch, token, head, n_heads, HEADS, HALF, BLOCK)
    new_low, new_high = low * cos_low - high * sin_low, high * cos_high + low * sin_high
    store_tile(Matrix(out, out_strides, batch, token, n_heads, HALF), head, 0, tl.where(rotates, new_low, low))
    store_tile(Matrix(out, out_strides, batch, token, n_heads, 2 * HALF), head, HALF, tl.where(rotates, new_high, high))
    for col in range(2 * HALF, DIM, BLOCK):
        rest = load_tile(Matrix(x, x_strides, batch, token, n_heads, DIM), head, col, HEADS, BLOCK)
        store_tile(Matrix(out, out_strides, batch, token, n_heads, DIM), head, col, rest.to(tl.float32))


def _table_source(table: torch.Tensor) -> tuple[torch.Tensor, tuple[int, ...]]:
    batch, token, col = table.stride()
    return table, (batch if len(table) > 1 else 0, token, 0, col)


def rotate(
    out: torch.Tensor, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, n_rotated: int, transposed: bool
) -> None:
    if x.numel() == 0:
        return
    (n_batch, n_tokens, n_heads, size), half = x.shape, cos.shape[2] // 2
    block = next_power_of_2(half)
    heads = max(1, min(next_power_of_2(n_heads), ELEMENTS_PER_PROGRAM // (2 * block)))
    rotary[(n_batch * n_tokens, ceil_div(n_heads, heads))](
        out, out.stride(), x, x.stride(), *_table_source(cos), *_table_source(sin), n_tokens, n_heads, n_rotated,
        transposed, heads, size, half, block, **options(),
    )

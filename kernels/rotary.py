"""Rotary positions, half-split: element i of a head rotates with element i + D/2."""

import torch
import triton
import triton.language as tl

from .configs import ceil_div, entry_point, next_power_of_2, options
from .tiles import Matrix, load_tile, store_tile

ELEMENTS_PER_PROGRAM = 2048


@entry_point
@triton.jit(do_not_specialize=["n_tokens"])
def rotary(
    out: tl.tensor, out_strides: tl.tuple, x: tl.tensor, x_strides: tl.tuple, cos_sin: tl.tensor,
    cos_sin_strides: tl.tuple, n_tokens: tl.tensor, n_heads: tl.tensor, n_rotated: tl.tensor,
    INVERSE: tl.constexpr, HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """A program takes HEADS heads of one token. Heads from `n_rotated` on, the values, pass through."""
    batch, token = tl.program_id(0) // n_tokens, tl.program_id(0) % n_tokens
    head = tl.program_id(1) * HEADS
    rotates = head + tl.arange(0, HEADS)[:, None] < n_rotated
    cos = load_tile(Matrix(cos_sin, cos_sin_strides, batch, token, 2, HALF), 0, 0, 1, BLOCK)
    sin = load_tile(Matrix(cos_sin, cos_sin_strides, batch, token, 2, HALF), 1, 0, 1, BLOCK)
    if INVERSE:
        sin = -sin

    low = load_tile(Matrix(x, x_strides, batch, token, n_heads, HALF), head, 0, HEADS, BLOCK).to(tl.float32)
    high = load_tile(Matrix(x, x_strides, batch, token, n_heads, 2 * HALF), head, HALF, HEADS, BLOCK).to(tl.float32)
    store_tile(
        Matrix(out, out_strides, batch, token, n_heads, HALF), head, 0, tl.where(rotates, low * cos - high * sin, low)
    )
    store_tile(
        Matrix(out, out_strides, batch, token, n_heads, 2 * HALF),
        head, HALF, tl.where(rotates, high * cos + low * sin, high),
    )


def rotate(out: torch.Tensor, x: torch.Tensor, cos_sin: torch.Tensor, n_rotated: int, inverse: bool) -> None:
    if x.numel() == 0:
        return
    n_batch, n_tokens, n_heads, size = x.shape
    block = next_power_of_2(size // 2)
    heads = max(1, min(next_power_of_2(n_heads), ELEMENTS_PER_PROGRAM // (2 * block)))
    cos_sin = cos_sin.expand(n_batch, -1, -1, -1)
    rotary[(n_batch * n_tokens, ceil_div(n_heads, heads))](
        out, out.stride(), x, x.stride(), cos_sin, cos_sin.stride(), n_tokens, n_heads, n_rotated, inverse, heads,
        size // 2, block, **options(),
    )

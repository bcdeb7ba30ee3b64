"""Dropout masks that depend on an element's coordinates alone, so that any tiling draws the same mask."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

# The fewest rounds at which Philox-4x32 passes BigCrush (Salmon et al., 2011).
PHILOX_ROUNDS = tl.constexpr(7)


class Dropout(NamedTuple):
    seed: tl.tensor  # stays on the device, so that a replayed CUDA graph draws afresh
    threshold: tl.tensor  # a 16-bit draw below this drops its element
    keep_scale: tl.tensor


def dropout_of(seed: torch.Tensor | None, probability: float) -> Any:
    if seed is None:
        return None
    return Dropout(seed, round(probability * 2**16), 1 / (1 - probability) if probability < 1 else 0.0)


@triton.jit
def _draws(
    dropout: Dropout, stream: tl.tensor, row: tl.tensor, col: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tl.tensor:
    """16 bits for each element.

    One Philox call serves eight elements: columns 2t and 2t + 1, modulo 8, of a run of 32. Those are the ones
    that a thread holds of a tensor-core accumulator, so no draw has to change threads.
    """
    tl.static_assert(COLS % 32 == 0)
    zeros = tl.zeros([ROWS, COLS // 8], tl.int32)
    rows = zeros + row + tl.arange(0, ROWS)[:, None]
    calls = zeros + col // 8 + tl.arange(0, COLS // 8)[None, :]
    streams = zeros + tl.cast(stream, tl.int32)
    w0, w1, w2, w3 = tl.philox(tl.load(dropout.seed), calls, rows, streams, zeros, PHILOX_ROUNDS)
    words = tl.join(tl.join(w0, w1), tl.join(w2, w3))
    draws = tl.join(words & 0xFFFF, words >> 16).reshape(ROWS, COLS // 32, 4, 4, 2)  # [row, run, t, word, half]
    return draws.permute(0, 1, 3, 2, 4).reshape(ROWS, COLS).to(tl.int32)


@triton.jit
def kept(
    dropout: Dropout, stream: tl.tensor, row: tl.tensor, col: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tl.tensor:
    """Which elements of the tile at (row, col) of matrix number `stream` survive."""
    if COLS == 16:
        run = _draws(dropout, stream, row, col // 32 * 32, ROWS, 32)
        first, second = run.reshape(ROWS, 2, 16).permute(0, 2, 1).split()
        return tl.where(col % 32 == 0, first, second) >= dropout.threshold
    else:
        return _draws(dropout, stream, row, col, ROWS, COLS) >= dropout.threshold

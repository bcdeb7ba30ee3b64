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
def kept_by_calls(dropout: Dropout, stream: tl.tensor, rows: tl.tensor, calls: tl.tensor) -> tl.tensor:
    """Which elements of matrix number `stream` survive, for a column of `rows` and a row of columns / 8.

    One Philox call serves eight elements, at 16 bits each: columns 2t and 2t + 1, modulo 8, of a run of 32. Those are
    the ones that a thread holds of a tensor-core accumulator, so no draw has to change threads.
    """
    ROWS: tl.constexpr = rows.shape[0]
    RUNS: tl.constexpr = calls.shape[1] // 4
    zeros = rows * 0 + calls * 0
    streams = zeros + tl.cast(stream, tl.int32)
    w0, w1, w2, w3 = tl.philox(tl.load(dropout.seed), zeros + calls, zeros + rows, streams, zeros, PHILOX_ROUNDS)
    words = tl.join(tl.join(w0, w1), tl.join(w2, w3))
    draws = tl.join(words & 0xFFFF, words >> 16).reshape(ROWS, RUNS, 4, 4, 2)  # [row, run, t, word, half]
    return draws.permute(0, 1, 3, 2, 4).reshape(ROWS, RUNS * 32).to(tl.int32) >= dropout.threshold


@triton.jit
def kept(
    dropout: Dropout, stream: tl.tensor, row: tl.tensor, col: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tl.tensor:
    """The same of the tile at (row, col)."""
    rows = row + tl.arange(0, ROWS)[:, None]
    if COLS == 16:
        run = kept_by_calls(dropout, stream, rows, col // 32 * 4 + tl.arange(0, 4)[None, :])
        first, second = run.reshape(ROWS, 2, 16).permute(0, 2, 1).split()
        return tl.where(col % 32 == 0, first, second)
    else:
        return kept_by_calls(dropout, stream, rows, col // 8 + tl.arange(0, COLS // 8)[None, :])

"""Cross-entropy of a linear layer, a chunk of tokens at a time, in one reused buffer of logits.

A kernel turns each row of logits into its loss and, in place, its gradient, which two products then carry
back to the inputs. So the logits are computed once and never held whole.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from . import configs
from .activations import tanh
from .matmul import MIN_ROWS_FOR_TMA, STRIP, products, strips, tile_of_program
from .tiles import INF, LN2, LOG2E, Matrix, load_tile, narrow, store_tile, tile_source

CHUNKS = 6  # each costs a trip through the weight's float32 gradient; fewer would need a larger buffer
MAX_CHUNK_ROWS = 4096
ALIGNMENT = 64


class LossOptions(NamedTuple):
    """Each is None where it would change nothing."""

    label_smoothing: Any = None
    softcap: Any = None
    logit_scale: Any = None
    z_loss: Any = None


@triton.jit
def _logits_of(products: tl.tensor, loss: LossOptions) -> tl.tuple:
    """With the soft-cap's slope."""
    values = products.to(tl.float32)
    if loss.logit_scale is not None:
        values *= loss.logit_scale
    if loss.softcap is None:
        return values, 1.0
    else:
        squashed = tanh(values * (1 / loss.softcap))
        return loss.softcap * squashed, 1 - squashed * squashed


@triton.jit
def _load_logits(
    row: tl.tensor, cols: tl.tensor, n_classes: tl.tensor, n_padded: tl.tensor, loss: LossOptions
) -> tl.tuple:
    # Bounding the load by the padded width keeps it wide when the vocabulary is odd.
    values, slopes = _logits_of(tl.load(row + cols, cols < n_padded, other=0.0), loss)
    return tl.where(cols < n_classes, values, -INF), slopes


@configs.entry_point
@triton.jit
def cross_entropy_rows(
    losses: tl.tensor, logits: tl.tensor, targets: tl.tensor, row_scales: tl.tensor, loss: LossOptions,
    n_classes: tl.tensor, n_padded: tl.tensor, ignore_index: tl.tensor, BLOCK: tl.constexpr,
) -> None:
    """With `row_scales`, overwrites the logits by that scale × their gradient, short of the factor `logit_scale`."""
    token = tl.program_id(0).to(tl.int64)
    row = logits + token * n_padded
    target = tl.load(targets + token).to(tl.int64)
    counted = target != ignore_index
    picked, _ = _logits_of(tl.load(row + target, counted & (target >= 0) & (target < n_classes), other=0.0), loss)

    row_max = -INF
    row_sum = 0.0
    total_lead = 0.0  # of the target over every class
    for col in range(0, n_classes, BLOCK):
        cols = col + tl.arange(0, BLOCK)
        values = _load_logits(row, cols, n_classes, n_padded, loss)[0]
        new_max = tl.maximum(row_max, tl.max(values))
        shift = tl.where(new_max == -INF, 0.0, new_max)
        row_sum = row_sum * tl.exp2((row_max - shift) * LOG2E) + tl.sum(tl.exp2((values - shift) * LOG2E))
        row_max = new_max
        if loss.label_smoothing is not None:
            total_lead += tl.sum(tl.where(cols < n_classes, picked - values, 0.0))

    log_sum = tl.log2(row_sum) * LN2
    result, mass, on_target, on_each = row_max - picked + log_sum, 1 / row_sum, 1.0, 0.0
    if loss.label_smoothing is not None:
        on_target, on_each = 1 - loss.label_smoothing, loss.label_smoothing / n_classes
        result += on_each * total_lead
    if loss.z_loss is not None:
        lse = row_max + log_sum
        result += loss.z_loss * lse * lse
        mass *= 1 + 2 * loss.z_loss * lse
    tl.store(losses + token, tl.where(counted, result, 0.0))

    if row_scales is not None:
        tl.debug_barrier()  # every thread has read `picked` before any overwrites it
        scale = tl.load(row_scales + token)
        for col in range(0, n_classes, BLOCK):
            cols = col + tl.arange(0, BLOCK)
            values, slopes = _load_logits(row, cols, n_classes, n_padded, loss)
            gradient = tl.exp2((values - row_max) * LOG2E) * mass - tl.where(cols == target, on_target, 0.0) - on_each
            gradient = tl.where(counted, gradient * slopes * scale, 0.0)
            tl.store(row + cols, narrow(gradient, logits.dtype.element_ty), cols < n_padded)


@configs.entry_point
@triton.jit(do_not_specialize=["n_tokens", "accumulate"])
def cross_entropy_weight_gradient(
    d_weight: tl.tensor, d_logits: tl.tensor, d_logits_strides: tl.tuple, hidden: tl.tensor, hidden_strides: tl.tuple,
    n_tokens: tl.tensor, n_classes: tl.tensor, n_padded: tl.tensor, width: tl.tensor, accumulate: tl.tensor,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> None:
    """d_weight (+)= d_logitsᵀ @ hidden: half-precision operands summed in float32 across the chunks."""
    row, col = tile_of_program(n_classes, width, ROWS, COLS)
    total, _ = products(
        Matrix(d_logits, d_logits_strides, None, None, n_tokens, n_padded),
        Matrix(hidden, hidden_strides, None, None, n_tokens, width),
        None, row, col, n_tokens, False, True, False, ROWS, COLS, DEPTH, PRECISION,
    )
    target = Matrix(d_weight, (width, 1), None, None, n_classes, width)
    parts = strips(total)
    for INDEX in tl.static_range(COLS // STRIP):
        part = parts[INDEX]
        if accumulate != 0:
            part += load_tile(target, row, col + INDEX * STRIP, ROWS, STRIP)
        store_tile(target, row, col + INDEX * STRIP, part)


def _add_weight_gradient(
    d_weight: torch.Tensor, d_logits: torch.Tensor, hidden: torch.Tensor, accumulate: bool
) -> None:
    n_classes, width = d_weight.shape
    variant = configs.variant_of(hidden.dtype)
    rows, cols, depth, warps, stages, _ = configs.tiles_for(hidden.device, "cross_entropy_weight_gradient", variant, 0)
    use_tma = len(hidden) > MIN_ROWS_FOR_TMA
    cross_entropy_weight_gradient[(configs.ceil_div(n_classes, rows) * configs.ceil_div(width, cols),)](
        d_weight, *tile_source(d_logits, depth, rows, use_tma), *tile_source(hidden, depth, cols, use_tma), len(hidden),
        n_classes, d_logits.shape[1], width, int(accumulate), rows, cols, depth, configs.precision_of(hidden),
        **configs.options(warps, stages),
    )


def _aligned_spans(n_classes: int) -> list[slice]:
    """cuBLAS's fastest kernels want aligned sizes, so the odd end of a vocabulary gets a product of its own."""
    body = n_classes - n_classes % ALIGNMENT
    return [slice(0, body), slice(body, n_classes)] if body and n_classes % 8 else [slice(0, n_classes)]


def linear_cross_entropy(
    losses: torch.Tensor, d_hidden: torch.Tensor | None, d_weight: torch.Tensor | None, d_bias: torch.Tensor | None,
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, targets: torch.Tensor,
    row_scales: torch.Tensor | None, ignore_index: int, loss: LossOptions,
) -> None:
    """Fill `losses` and the gradients that are not None: those of `row_scales` · `losses` / logit_scale."""
    n_tokens, n_classes = len(hidden), len(weight)
    if d_bias is not None:
        d_bias.zero_()
    if n_tokens == 0:
        if d_weight is not None:
            d_weight.zero_()
        return
    chunk_rows = min(configs.ceil_div(n_tokens, CHUNKS * 128) * 128, MAX_CHUNK_ROWS, n_tokens)
    n_padded = configs.ceil_div(n_classes, ALIGNMENT) * ALIGNMENT
    buffer = hidden.new_empty((chunk_rows, n_padded))
    spans = _aligned_spans(n_classes)
    tiles = configs.tiles_for(hidden.device, "cross_entropy_rows", "any", n_classes)

    for first in range(0, n_tokens, chunk_rows):
        chunk = slice(first, first + chunk_rows)
        rows = hidden[chunk]
        logits = buffer[: len(rows)]
        for span in spans:
            if bias is None:
                torch.mm(rows, weight[span].T, out=logits[:, span])
            else:
                torch.addmm(bias[span], rows, weight[span].T, out=logits[:, span])
        cross_entropy_rows[(len(rows),)](
            losses[chunk], logits, targets[chunk], None if row_scales is None else row_scales[chunk], loss,
            n_classes, n_padded, ignore_index, tiles.cols, **configs.options(tiles.warps),
        )
        if d_hidden is not None:
            for span in spans:
                d_hidden[chunk].addmm_(logits[:, span], weight[span], beta=1 if span.start else 0)
        if d_weight is not None and d_weight.numel() > 0:
            _add_weight_gradient(d_weight, logits, rows, accumulate=first > 0)
        if d_bias is not None:
            d_bias += logits[:, :n_classes].sum(0, dtype=torch.float32)

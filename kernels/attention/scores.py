"""From a tile of q·k to scores, weights and their gradient. Every pass takes these rules from here."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..activations import tanh
from ..dropout import kept
from ..tiles import INF, LOG2E
from .masking import visible
from .rules import Rules, Scope, head_index, load_overlay, look_up


class Tile(NamedTuple):
    """Where a tile of scores lies. A transposed tile has its `keys` as the column and `queries` as the row."""

    query: tl.tensor  # the first query; None if they are not consecutive
    key: tl.tensor
    queries: tl.tensor
    keys: tl.tensor


@triton.jit
def relative_index(scope: Scope, query: tl.tensor, key: tl.tensor) -> tl.tuple:
    """The entry of the relative bias for (query, key), and whether there is one."""
    length = scope.n_queries + scope.n_slots - 1
    index = key - query + (length - scope.n_keys)
    return index, (index >= 0) & (index < length)


@triton.jit
def _relative_bias(rules: Rules, scope: Scope, tile: Tile) -> tl.tensor:
    if tile.query is None:
        index, inside = relative_index(scope, tile.queries, tile.keys)
        return look_up(rules.relative_bias, scope.head, index, inside).to(tl.float32)
    else:
        # A tile holds few distinct offsets: load those as one strip, then spread it along the diagonals.
        offsets = (tile.keys - tile.key) - (tile.queries - tile.query)
        REACH: tl.constexpr = offsets.shape[0] if offsets.shape[0] > offsets.shape[1] else offsets.shape[1]
        index, inside = relative_index(scope, tile.query, tile.key + tl.arange(0, 2 * REACH) - REACH)
        strip = look_up(rules.relative_bias, scope.head, index, inside).to(tl.float32)
        spread = tl.gather(strip, (offsets + REACH).reshape(offsets.shape[0] * offsets.shape[1]), 0)
        return spread.reshape(offsets.shape)


@triton.jit
def scores_of(rules: Rules, scope: Scope, tile: Tile, products: tl.tensor, MASKED: tl.constexpr) -> tl.tuple:
    """Scale, soft-cap, add biases, hide. Returns the scores and the slope of the soft-cap.

    An unMASKED tile is wholly visible and its dense bias is zero. A folded scale is left to `log2_weights`.
    """
    scores, cap_slope = products, 1.0
    if rules.softcap is not None:
        squashed = tanh(products * (rules.scale / rules.softcap))
        scores, cap_slope = squashed * rules.softcap, 1 - squashed * squashed
    elif not rules.folds_scale:
        scores = products * rules.scale
    if rules.relative_bias is not None:
        scores += _relative_bias(rules, scope, tile)
    if MASKED:
        if rules.bias is not None:
            scores += load_overlay(rules.bias, scope, tile.queries, tile.keys).to(tl.float32)
        scores = tl.where(visible(rules, scope, tile.queries, tile.keys), scores, -INF)
    return scores, cap_slope


@triton.jit
def level_of(rules: Rules, scores: tl.tensor) -> tl.tensor:
    """Scores in the unit of a row's maximum: base 2 if the scale is folded, else natural."""
    if not rules.folds_scale:
        return scores
    else:
        return scores * (rules.scale * LOG2E)


@triton.jit
def exponent(rules: Rules, level: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """log2 of the weight at `level`. Subtracting first keeps a bias of finfo.min from overflowing."""
    if not rules.folds_scale:
        return (level - row_max) * LOG2E
    else:
        return level - row_max


@triton.jit
def log2_weights(rules: Rules, scores: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    if not rules.folds_scale:
        return exponent(rules, scores, row_max)
    else:
        return tl.fma(scores, rules.scale * LOG2E, -row_max)  # spelt out, so that every pass rounds alike


@triton.jit
def is_faint(rules: Rules, row_max: tl.tensor) -> tl.tensor:
    """Whether a row lacks an ordinary key, so that keys biased down to the faint level still carry weight."""
    return row_max < rules.faint_level / 4


@triton.jit
def survivors(rules: Rules, scope: Scope, tile: Tile, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    """The dropout mask, oriented like the tile."""
    if rules.dropout is None:
        return True
    else:
        keep = kept(rules.dropout, head_index(scope), tile.query, tile.key, BLOCK_Q, BLOCK_K)
        if tile.keys.shape[1] == 1:
            keep = tl.trans(keep)
        return keep


@triton.jit
def drop(rules: Rules, values: tl.tensor, keep: tl.tensor) -> tl.tensor:
    """Zero the dropped values. The survivors' boost is a constant, applied once, by `boosted`."""
    if rules.dropout is None:
        return values
    else:
        return tl.where(keep, values, 0.0)


@triton.jit
def boosted(rules: Rules, values: tl.tensor) -> tl.tensor:
    if rules.dropout is None:
        return values
    else:
        return values * rules.dropout.boost


@triton.jit
def score_gradient(rules: Rules, weights: tl.tensor, d_kept: tl.tensor, keep: tl.tensor, delta: tl.tensor) -> tl.tensor:
    """Back through dropout and the softmax. `d_kept` is dO·Vᵀ, and `delta` its weighted mean over the row."""
    return weights * (boosted(rules, drop(rules, d_kept, keep)) - delta)

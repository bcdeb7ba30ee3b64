"""From a tile of q·k to scores, weights and their gradient. Every pass takes these rules from here."""

import triton
import triton.language as tl

from ..activations import tanh
from ..dropout import kept
from ..tiles import INF, LOG2E, opaque, wide
from .masking import Tile, load_over, visible
from .params import AttentionParams, look_up
from .seqlen import SeqlenInfo


@triton.jit
def relative_index(attn: AttentionParams, seq: SeqlenInfo, query: tl.tensor, key: tl.tensor) -> tl.tuple:
    """The entry of the relative bias for (query, key), and whether there is one."""
    index = key - query + (attn.relative_bias.centre - seq.shift)
    return index, (index >= 0) & (index < attn.relative_bias.length)


@triton.jit
def relative_bias_of(attn: AttentionParams, seq: SeqlenInfo, tile: Tile, lanes: tl.tensor = None) -> tl.tensor:
    """`lanes` counts up to twice the tile's longer side, for a kernel that must choose its layout."""
    if tile.query is None:
        index, inside = relative_index(attn, seq, tile.queries, tile.keys)
        return look_up(attn.relative_bias, tile.head, index, inside).to(tl.float32)
    else:
        # A tile holds few distinct offsets: load those as one strip, then spread it along the diagonals.
        offsets = (tile.keys - tile.key) - (tile.queries - tile.query)
        REACH: tl.constexpr = offsets.shape[0] if offsets.shape[0] > offsets.shape[1] else offsets.shape[1]
        places = tl.arange(0, 2 * REACH) if lanes is None else lanes
        index, inside = relative_index(attn, seq, tile.query, tile.key + places - REACH)
        strip = look_up(attn.relative_bias, tile.head, index, inside).to(tl.float32)
        spread = tl.gather(strip, (offsets + REACH).reshape(offsets.shape[0] * offsets.shape[1]), 0)
        return spread.reshape(offsets.shape)


@triton.jit
def _alibi(attn: AttentionParams, seq: SeqlenInfo, tile: Tile) -> tl.tensor:
    # Converting a row and a column is cheaper than converting the tile.
    distances = (tile.keys - tile.key).to(tl.float32) - (tile.queries + seq.shift - tile.key).to(tl.float32)
    return look_up(attn.alibi_slopes, seq.sequence, tile.head, True).to(tl.float32) * -tl.abs(distances)


@triton.jit
def scores_of(
    attn: AttentionParams, seq: SeqlenInfo, tile: Tile, products: tl.tensor, MASKED: tl.constexpr,
    relative_bias: tl.tensor = None,
) -> tl.tuple:
    """Scale, soft-cap, add biases, hide. Returns the scores and the slope of the soft-cap.

    An unMASKED tile is wholly visible and its dense bias is zero. A folded scale is left to `log2_weights`.
    `relative_bias` is the tile's, if the caller has looked it up.
    """
    scores, cap_slope = products, 1.0
    if attn.softcap is not None:
        squashed = tanh(products * (attn.scale / attn.softcap))
        scores, cap_slope = squashed * attn.softcap, 1 - squashed * squashed
    elif not attn.folds_scale:
        scores = products * attn.scale
    if attn.relative_bias is not None:
        scores += relative_bias_of(attn, seq, tile) if relative_bias is None else relative_bias
    if attn.alibi_slopes is not None:
        scores += _alibi(attn, seq, tile)
    if MASKED:
        if attn.bias is not None:
            scores += load_over(attn.bias, seq, tile).to(tl.float32)
        scores = tl.where(visible(attn, seq, tile), scores, -INF)
    return scores, cap_slope


@triton.jit
def level_of(attn: AttentionParams, scores: tl.tensor) -> tl.tensor:
    """Scores in the unit of a row's maximum: base 2 if the scale is folded, else natural."""
    if not attn.folds_scale:
        return scores
    else:
        return scores * (attn.scale * LOG2E)


@triton.jit
def sink_level(attn: AttentionParams, head: tl.tensor) -> tl.tensor:
    sink = tl.load(attn.sinks + head).to(tl.float32)
    return sink * LOG2E if attn.folds_scale else sink


@triton.jit
def exponent(attn: AttentionParams, level: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """log2 of the weight at `level`. Subtracting first keeps a bias of finfo.min from overflowing."""
    if not attn.folds_scale:
        return (level - row_max) * LOG2E
    else:
        return level - row_max


@triton.jit
def log2_weights(attn: AttentionParams, scores: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    if not attn.folds_scale:
        return exponent(attn, scores, row_max)
    else:
        return tl.fma(scores, attn.scale * LOG2E, -row_max)  # spelt out, so that every pass rounds alike


@triton.jit
def needs_soft_masked(attn: AttentionParams, row_max: tl.tensor) -> tl.tensor:
    """Whether a row lacks an ordinary key, so that keys under a soft mask still carry weight."""
    return row_max < attn.soft_mask_level / 4


@triton.jit
def dropout_stream(seq: SeqlenInfo, head: tl.tensor) -> tl.tensor:
    return wide(seq.sequence) * seq.n_heads + head


@triton.jit
def survivors(
    attn: AttentionParams, seq: SeqlenInfo, tile: Tile, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
    TRANSPOSED: tl.constexpr = False,
) -> tl.tensor:
    """The dropout mask."""
    if attn.dropout is None:
        return True
    else:
        keep = kept(attn.dropout, dropout_stream(seq, tile.head), tile.query, tile.key, BLOCK_Q, BLOCK_K)
        if BLOCK_Q == 16 or BLOCK_K == 16:
            keep = opaque(keep)
        if TRANSPOSED:
            keep = tl.trans(keep)
        return keep


@triton.jit
def drop(attn: AttentionParams, values: tl.tensor, keep: tl.tensor) -> tl.tensor:
    """Zero the dropped values. The survivors' scale is a constant, applied once, by `keep_scaled`."""
    if attn.dropout is None:
        return values
    else:
        return tl.where(keep, values, 0.0)


@triton.jit
def keep_scaled(attn: AttentionParams, values: tl.tensor) -> tl.tensor:
    if attn.dropout is None:
        return values
    else:
        return values * attn.dropout.keep_scale


@triton.jit
def score_gradient(
    attn: AttentionParams, weights: tl.tensor, d_kept: tl.tensor, keep: tl.tensor, delta: tl.tensor
) -> tl.tensor:
    """Back through dropout and the softmax. `d_kept` is dO·Vᵀ, and `delta` its weighted mean over the row."""
    return weights * (keep_scaled(attn, drop(attn, d_kept, keep)) - delta)

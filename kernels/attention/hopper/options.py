"""The options whose tiles must be given a layout. Their maths is the portable kernels'."""

from triton.runtime.jit import constexpr_function

from ...dropout import kept_by_calls
from ..masking import Tile
from ..params import AttentionParams
from ..scores import dropout_stream, relative_bias_of, scores_of
from ..seqlen import SeqlenInfo
from .gluon import gl, jit
from .products import ROWS, mma_layout


@jit
def tile_scores(
    attn: AttentionParams, seq: SeqlenInfo, tile: Tile, products: gl.tensor, MASKED: gl.constexpr
) -> gl.tuple:
    if attn.relative_bias is None:
        return scores_of(attn, seq, tile, products, MASKED)
    else:
        REACH: gl.constexpr = products.shape[1] if products.shape[1] > ROWS else ROWS
        lanes = gl.arange(0, 2 * REACH, gl.BlockedLayout([1], [32], [4], [0]))
        relative_bias = gl.convert_layout(relative_bias_of(attn, seq, tile, lanes), products.type.layout)
        return scores_of(attn, seq, tile, products, MASKED, relative_bias)


@constexpr_function
def _calls_layout(calls: int) -> gl.DistributedLinearLayout:
    """The one whose draws come out in an accumulator's layout."""
    registers = [[8, 0]] + [[0, 1 << bit] for bit in range(2, calls.bit_length() - 1)]
    lanes = [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, calls])


@jit
def survivors(
    attn: AttentionParams, seq: SeqlenInfo, head: gl.tensor, query: gl.tensor, key: gl.tensor, COLS: gl.constexpr,
    TRANSPOSED: gl.constexpr,
) -> gl.tensor:
    """The dropout mask of a warpgroup's scores."""
    if attn.dropout is None:
        return True
    else:
        gl.static_assert(COLS == ROWS or not TRANSPOSED)
        LAYOUT: gl.constexpr = _calls_layout(COLS // 8)
        rows = query + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
        calls = key // 8 + gl.arange(0, COLS // 8, gl.SliceLayout(0, LAYOUT))
        keep = kept_by_calls(attn.dropout, dropout_stream(seq, head), rows[:, None], calls[None, :])
        if TRANSPOSED:
            keep = keep.permute((1, 0))
        return gl.convert_layout(keep, mma_layout(COLS))

"""The forward loop over keys, shared by the forward and decode kernels."""

import triton
import triton.language as tl

from ..tiles import INF, dot, narrow
from .block_iterator import BlockIterator, advance, peek, steps_of
from .block_states import FULL, SOFT_MASKED
from .masking import Tile
from .params import AttentionParams
from .scores import drop, needs_soft_masked, scores_of, survivors
from .seqlen import Heads, SeqlenInfo, load_keys
from .softmax import Softmax, online_softmax


@triton.jit
def attend(
    q: tl.tensor, k: Heads, v: Heads, attn: AttentionParams, seq: SeqlenInfo, blocks: BlockIterator, head: tl.tensor,
    kv_head: tl.tensor, query: tl.tensor, queries: tl.tensor, split: tl.tensor, n_splits: tl.tensor,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tuple:
    """Run the tile `q` past share number `split` of the keys that `blocks` visits. Returns Σ weights·V too."""
    BLOCK_Q: tl.constexpr = q.shape[0]
    BLOCK_D: tl.constexpr = q.shape[1]
    N_STATES: tl.constexpr = 3 if blocks.lists is not None and attn.bias is not None else 2
    softmax = Softmax(tl.full([BLOCK_Q], -INF, tl.float32), tl.zeros([BLOCK_Q], tl.float32))
    acc = tl.zeros([BLOCK_Q, BLOCK_V], tl.float32)
    for STATE in tl.static_range(N_STATES):
        start, count = steps_of(attn, blocks, STATE)
        if STATE == SOFT_MASKED:
            lowest = tl.min(tl.where(queries < seq.n_queries, softmax.row_max, INF))
            count = tl.where(needs_soft_masked(attn, lowest), count, 0)
        first, end = start + count * split // n_splits, start + count * (split + 1) // n_splits

        # Without a guard, ptxas serialises the loop's wgmma instructions. Its first half removes a loop that can
        # never run, on which Triton 3.6 would crash.
        if (count > 0) & (end > first):
            peeked = peek(blocks, first)
            for step in range(first, end):
                index, peeked = advance(attn, blocks, step, peeked, STATE)
                key = index * BLOCK_K
                tile = Tile(head, query, key, queries[:, None], key + tl.arange(0, BLOCK_K)[None, :])
                keys = load_keys(k, seq, kv_head, key, BLOCK_K, BLOCK_D, STATE != FULL)
                products = dot(q, tl.trans(keys), None, PRECISION)  # [BLOCK_Q, BLOCK_K]
                scores, _ = scores_of(attn, seq, tile, products, STATE != FULL)
                weights, decay, softmax = online_softmax(attn, softmax, scores)
                acc *= decay[:, None]
                weights = drop(attn, weights, survivors(attn, seq, tile, BLOCK_Q, BLOCK_K))
                values = load_keys(v, seq, kv_head, key, BLOCK_K, BLOCK_V, STATE != FULL)
                acc = dot(narrow(weights, values.dtype), values, acc, PRECISION)
    return softmax, acc

"""What a query may see: the elements to hide within a tile, and the band of tiles worth a visit."""

from typing import NamedTuple

import triton
import triton.language as tl

from .params import AttentionParams, BroadcastTensor, load_broadcast, look_up
from .seqlen import SeqlenInfo


class Tile(NamedTuple):
    """Where a tile of scores lies. `queries` and `keys` are a row and a column of indices, in either order."""

    head: tl.tensor  # decoding has a column of them
    query: tl.tensor  # the first query; None if they are not consecutive
    key: tl.tensor
    queries: tl.tensor
    keys: tl.tensor


class Band(NamedTuple):
    """Something is seen in the tiles from start to end, and everything in those from full_start to full_end."""

    start: tl.tensor
    full_start: tl.tensor
    full_end: tl.tensor
    end: tl.tensor


@triton.jit
def load_over(tensor: BroadcastTensor, seq: SeqlenInfo, tile: Tile) -> tl.tensor:
    queries, keys = seq.q_start + tile.queries, seq.k_start + tile.keys
    return load_broadcast(tensor, seq.q_batch, tile.head, queries, keys, seq.q_start + seq.n_queries)


@triton.jit
def visible(attn: AttentionParams, seq: SeqlenInfo, tile: Tile) -> tl.tensor:
    queries, keys = tile.queries, tile.keys
    seen = keys < seq.n_keys
    if attn.left is not None:
        seen = seen & (keys >= queries + seq.shift - attn.left)
    if attn.right is not None:
        seen = seen & (keys <= queries + seq.shift + attn.right)
    if attn.mask is not None:
        seen = seen & (load_over(attn.mask, seq, tile) != 0)
    if attn.key_ids is not None:
        query_ids = look_up(attn.query_ids, seq.q_batch, seq.q_start + queries, queries < seq.n_queries)
        seen = seen & (query_ids == look_up(attn.key_ids, seq.kv_batch, seq.k_start + keys, keys < seq.n_keys))
    return seen


@triton.jit
def _band(
    first: tl.tensor, last: tl.tensor, behind: tl.tensor, ahead: tl.tensor, length: tl.tensor, SIZE: tl.constexpr
) -> Band:
    """Tiles of an axis of `length`, seen from positions first..last that each reach `behind` and `ahead`."""
    start, full_start = 0, 0
    end, full_end = length, length
    if behind is not None:
        start, full_start = tl.maximum(first - behind, 0), tl.maximum(last - behind, 0)
    if ahead is not None:
        end, full_end = tl.minimum(last + ahead + 1, length), tl.minimum(first + ahead + 1, length)
    any_seen = (end > start) & (last >= first)
    start = start // SIZE
    end = tl.where(any_seen, (end + SIZE - 1) // SIZE, start)
    full_start = tl.minimum((full_start + SIZE - 1) // SIZE, end)
    full_end = tl.minimum(tl.maximum(full_end // SIZE, full_start), end)
    return Band(start, full_start, full_end, end)


@triton.jit
def key_band(attn: AttentionParams, seq: SeqlenInfo, query: tl.tensor, count: tl.tensor, SIZE: tl.constexpr) -> Band:
    """The band of key tiles for `count` queries from `query`."""
    last = tl.minimum(query + count, seq.n_queries) - 1
    return _band(query + seq.shift, last + seq.shift, attn.left, attn.right, seq.n_keys, SIZE)


@triton.jit
def query_band(attn: AttentionParams, seq: SeqlenInfo, key: tl.tensor, count: tl.tensor, SIZE: tl.constexpr) -> Band:
    """The band of query tiles for `count` keys from `key`."""
    last = tl.minimum(key + count, seq.n_keys) - 1
    return _band(key - seq.shift, last - seq.shift, attn.right, attn.left, seq.n_queries, SIZE)


@triton.jit
def diagonal_band(
    attn: AttentionParams, seq: SeqlenInfo, query: tl.tensor, key: tl.tensor, STEP: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
) -> Band:
    """The band of steps for a tile that starts at (query, key), which may be negative, and moves by STEP on both."""
    start = tl.cdiv(tl.maximum(-key, 0), STEP)
    end = tl.cdiv(tl.maximum(tl.minimum(seq.n_queries - query, seq.n_keys - key), 0), STEP)
    full_end = tl.cdiv(tl.maximum(seq.n_keys - key - (BLOCK_K - 1), 0), STEP)
    least, greatest = key - query - seq.shift - (BLOCK_Q - 1), key - query - seq.shift + (BLOCK_K - 1)
    if attn.left is not None:
        end, full_end = tl.where(greatest < -attn.left, 0, end), tl.where(least < -attn.left, 0, full_end)
    if attn.right is not None:
        end, full_end = tl.where(least > attn.right, 0, end), tl.where(greatest > attn.right, 0, full_end)
    end = tl.maximum(end, start)
    return Band(start, start, tl.minimum(tl.maximum(full_end, start), end), end)

"""What a query may see: the elements to hide within a tile, and the band of tiles worth a visit."""

import triton
import triton.language as tl

from .rules import Rules, Scope, load_overlay, look_up


@triton.jit
def visible(rules: Rules, scope: Scope, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """`queries` and `keys` are a row and a column of indices, in either order."""
    positions = queries + (scope.n_keys - scope.n_queries)
    seen = keys < scope.n_keys
    if rules.left is not None:
        seen = seen & (keys >= positions - rules.left)
    if rules.right is not None:
        seen = seen & (keys <= positions + rules.right)
    if rules.mask is not None:
        seen = seen & (load_overlay(rules.mask, scope, queries, keys) != 0)
    if rules.key_ids is not None:
        query_ids = look_up(rules.query_ids, scope.batch, queries, queries < scope.n_queries)
        seen = seen & (query_ids == look_up(rules.key_ids, scope.batch, keys, keys < scope.n_keys))
    return seen


@triton.jit
def _band(
    first: tl.tensor, last: tl.tensor, behind: tl.tensor, ahead: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr
) -> tl.tuple:
    """Tiles of an axis of `length`, seen from positions first..last that each reach `behind` and `ahead`.

    Returns (start, full_start, full_end, end): some position sees the tiles from start to end, and every
    position sees all of each tile from full_start to full_end.
    """
    start, full_start = 0, 0
    end, full_end = length, length
    if behind is not None:
        start, full_start = tl.maximum(first - behind, 0), tl.maximum(last - behind, 0)
    if ahead is not None:
        end, full_end = tl.minimum(last + ahead + 1, length), tl.minimum(first + ahead + 1, length)
    any_seen = (end > start) & (last >= first)
    start = start // BLOCK
    end = tl.where(any_seen, (end + BLOCK - 1) // BLOCK, start)
    full_start = tl.minimum((full_start + BLOCK - 1) // BLOCK, end)
    full_end = tl.minimum(tl.maximum(full_end // BLOCK, full_start), end)
    return start, full_start, full_end, end


@triton.jit
def key_band(rules: Rules, scope: Scope, query: tl.tensor, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tuple:
    """The band of key tiles for the tile of queries that starts at `query`."""
    shift = scope.n_keys - scope.n_queries
    last = tl.minimum(query + BLOCK_Q, scope.n_queries) - 1
    return _band(query + shift, last + shift, rules.left, rules.right, scope.n_keys, BLOCK_K)


@triton.jit
def query_band(rules: Rules, scope: Scope, key: tl.tensor, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tuple:
    """The band of query tiles for the tile of keys that starts at `key`."""
    shift = scope.n_keys - scope.n_queries
    last = tl.minimum(key + BLOCK_K, scope.n_keys) - 1
    return _band(key - shift, last - shift, rules.right, rules.left, scope.n_queries, BLOCK_Q)

"""Where a sequence's rows lie: ragged batches taken apart, and caches gathered and written."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor

from .layers import rms_norm, widened

CuSeqlens = Tensor | tuple[Tensor, Tensor | None]


def _rows_of(cache: Tensor, rows: Tensor) -> Tensor:
    """Zeros for a row or page that does not exist."""
    missing = (rows < 0) | (rows >= len(cache))
    return cache[rows.long().clamp(0, len(cache) - 1)].masked_fill(missing[..., None, None, None], 0)


def gathered(
    k: Tensor, v: Tensor, lengths: Tensor | None, starts: Tensor | None, rows: Tensor | None, table: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """K and V with a row for each sequence, which starts at its first key, and the keys in use in each."""
    if table is not None:
        k, v = (_rows_of(pages, table).transpose(1, 2).flatten(2, 3) for pages in (k, v))
    if rows is not None:
        k, v = _rows_of(k, rows), _rows_of(v, rows)
    if starts is not None:
        n_slots = k.shape[2]
        slots = (starts[:, None] + torch.arange(n_slots, device=k.device)).clamp(0, n_slots - 1)
        k, v = (cache.take_along_dim(slots[:, None, :, None], dim=2) for cache in (k, v))
        lengths = (n_slots if lengths is None else lengths.clamp(max=n_slots)) - starts
    return k, v, lengths


def _relative_bias_for(table: Tensor, n_queries: int, n_slots: int) -> Tensor:
    entries = torch.arange(max(n_queries + n_slots - 1, 0), device=table.device) - (n_slots - 1) + table.shape[1] // 2
    nearest = entries.clamp(0, table.shape[1] - 1)
    return table[:, nearest].masked_fill(entries != nearest, 0)


def _part_of(tensor: Tensor, queries: slice, keys: slice) -> Tensor:
    tensor = tensor[(None,) * (4 - tensor.dim())]
    return tensor[:, :, queries if tensor.shape[2] != 1 else slice(None), keys if tensor.shape[3] != 1 else slice(None)]


def split_sequences(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: CuSeqlens, is_paged: bool, options: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    """The arguments of each sequence alone. The first and the last are the tokens outside them all, with no keys."""
    cu_q, cu_k = (cu_seqlens, None if is_paged else cu_seqlens) if isinstance(cu_seqlens, Tensor) else cu_seqlens
    n_sequences, given = len(cu_q) - 1, {name: value for name, value in options.items() if value is not None}

    def split(tensor: Tensor, offsets: Tensor) -> tuple[list[int], tuple[Tensor, ...]]:
        bounds = [0, *offsets.tolist(), tensor.shape[2]]
        return bounds, tensor.split([end - start for start, end in pairwise(bounds)], dim=2)

    q_starts, qs = split(q, cu_q)
    if cu_k is None:
        k_starts, (ks, vs) = [0] * len(qs), ((x[:1], *x.split(1)[:n_sequences], x[:1]) for x in (k, v))
    else:
        (k_starts, ks), (_, vs) = split(k, cu_k), split(v, cu_k)

    for n, (queries, keys, values) in enumerate(zip(qs, ks, vs, strict=True)):
        own: dict[str, Any] = {"q": queries, "k": keys, "v": values}
        if not 0 < n <= n_sequences:
            own |= {"k": keys[:, :, :0], "v": values[:, :, :0], "cache_lengths": None, "dropout_p": 0.0}
            yield own | {name: options[name] for name in ("sinks", "return_lse") if name in options}
            continue
        row = slice(n - 1, n)
        rows = slice(q_starts[n], q_starts[n] + queries.shape[2])
        cols = slice(k_starts[n], k_starts[n] + keys.shape[2])
        for name, value in given.items():
            if name in ("mask", "bias"):
                own[name] = _part_of(value, rows, cols)
            elif name == "relative_bias":
                own[name] = _relative_bias_for(value, queries.shape[2], keys.shape[2])
            elif name == "cache_lengths" or (name == "alibi_slopes" and value.dim() == 2):
                own[name] = value[row]
            elif name == "segment_ids":
                query_ids, key_ids = (value, value) if isinstance(value, Tensor) else value
                own[name] = query_ids[:, rows], key_ids[row] if cu_k is None else key_ids[:, cols]
        yield options | own


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    half, positions = cos.shape[1], positions.clamp(max=len(cos) - 1)
    cos, sin, pairs = widened(cos[positions][:, None]), widened(sin[positions][:, None]), widened(x[..., : 2 * half])
    first, second = (pairs[..., ::2], pairs[..., 1::2]) if interleaved else pairs.chunk(2, dim=3)
    parts = first * cos - second * sin, second * cos + first * sin
    pairs = torch.stack(parts, dim=4).flatten(3) if interleaved else torch.cat(parts, dim=3)
    return torch.cat((pairs.to(x.dtype), x[..., 2 * half :]), dim=3)


def update_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    cache_lengths: Tensor,
    cache_rows: Tensor | None,
    block_table: Tensor | None,
    interleaved: bool,
    queries_advance: bool,
    q_gain: Tensor | None = None,
    k_gain: Tensor | None = None,
    eps: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Writes k, rotated, and v after each row's `cache_lengths` slots. Returns q, rotated, and the new lengths."""
    lengths = cache_lengths.long()[:, None]
    slots = lengths + torch.arange(k.shape[2], device=k.device)
    if q_gain is not None:
        q, k = (cast(Tensor, rms_norm(x, gain, eps=eps)) for x, gain in ((q, q_gain), (k, k_gain)))
    if cos is not None and sin is not None:
        k = _rotated(k, cos, sin, slots, interleaved)
        q = _rotated(q, cos, sin, lengths + torch.arange(q.shape[2], device=q.device) * queries_advance, interleaved)
    rows = (torch.arange(len(k), device=k.device) if cache_rows is None else cache_rows.long())[:, None]
    if block_table is not None:
        rows, slots = block_table[rows, slots // k_cache.shape[2]].long(), slots % k_cache.shape[2]
    k_cache[rows, :, slots], v_cache[rows, :, slots] = k.transpose(1, 2), v.transpose(1, 2)
    return q, (cache_lengths + k.shape[2]).int()

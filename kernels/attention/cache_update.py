"""One launch that rotates new queries and keys, appends the keys and values to a cache, and advances its lengths."""

import torch
import triton
import triton.language as tl

from ..configs import ceil_div, entry_point, next_power_of_2, options
from ..tiles import Matrix, addresses, narrow
from .call import CacheUpdate, count_slots
from .params import Table, look_up
from .seqlen import Heads, SeqlenInfo, Sequences, key_addresses, seqlen_info, sequences_of

ELEMENTS_PER_PROGRAM = 1024


@triton.jit
def _load_rotated(
    x: Matrix, heads: tl.tensor, cols: tl.tensor, gain: tl.tensor, eps: tl.tensor, cos: Table, sin: Table,
    position: tl.tensor, n_positions: tl.tensor, HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """One token's heads, normalised if there is a `gain`, with the first 2·HALF elements of each rotated in pairs."""
    inside = (heads < x.n_rows) & (cols < x.n_cols)
    values = tl.load(addresses(x, heads, cols), inside, other=0.0).to(tl.float32)
    if cos is not None:
        if INTERLEAVED:
            pair, is_first, partners = cols // 2, cols % 2 == 0, cols ^ 1
        else:
            pair, is_first, partners = cols % HALF, cols < HALF, (cols + HALF) % (2 * HALF)
        rotates = (cols < 2 * HALF) & (position + cols * 0 < n_positions)
        others = tl.load(addresses(x, heads, partners), inside & rotates, other=0.0).to(tl.float32)
        if gain is not None:
            inverse = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / x.n_cols + eps)
            values *= inverse * tl.load(gain + cols, cols < x.n_cols, other=0.0).to(tl.float32)
            others *= inverse * tl.load(gain + partners, rotates, other=0.0).to(tl.float32)
        cosines, sines = look_up(cos, position, pair, rotates), look_up(sin, position, pair, rotates)
        rotated = values * cosines.to(tl.float32) + tl.where(is_first, -others, others) * sines.to(tl.float32)
        values = tl.where(rotates, rotated, values)
    return narrow(values, x.source.dtype.element_ty)


@triton.jit
def _append(
    cache: Heads, seq: SeqlenInfo, heads: tl.tensor, n_heads: tl.tensor, slot: tl.tensor, cols: tl.tensor,
    rows: tl.tensor,
) -> None:
    slots = slot + heads * 0
    pointers, inside = key_addresses(cache, seq, heads, slots, cols, (slots < seq.n_slots) & (heads < n_heads))
    tl.store(pointers, rows, inside)


@entry_point
@triton.jit(do_not_specialize=["n_queries", "n_slots", "n_new", "n_tokens", "n_positions"])
def attention_cache_update(
    rotated_q: tl.tensor, rotated_strides: tl.tuple, new_lengths: tl.tensor,
    k_cache: tl.tensor, k_cache_strides: tl.tuple, v_cache: tl.tensor, v_cache_strides: tl.tuple,
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    q_gain: tl.tensor, k_gain: tl.tensor, eps: tl.tensor, cos: Table, sin: Table, sequences: Sequences,
    n_heads: tl.tensor, n_kv_heads: tl.tensor, n_queries: tl.tensor, n_slots: tl.tensor, n_new: tl.tensor,
    n_tokens: tl.tensor, n_positions: tl.tensor,
    QUERIES_ADVANCE: tl.constexpr, INTERLEAVED: tl.constexpr, HALF: tl.constexpr, DIM: tl.constexpr,
    V_DIM: tl.constexpr, HEADS: tl.constexpr, COLS: tl.constexpr,
) -> None:
    """A program takes HEADS heads of one token, of each of q, k and v. What the cache has no room for is dropped."""
    batch, token = tl.program_id(0) // n_tokens, tl.program_id(0) % n_tokens
    heads, cols = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, COLS)[None, :]
    seq = seqlen_info(sequences, batch, None, n_heads, n_queries, n_slots)
    length = seq.n_keys
    if (token == 0) & (tl.program_id(1) == 0):
        tl.store(new_lengths + batch, length + n_new)

    if token < n_new:
        new_keys = Matrix(k, k_strides, batch, token, n_kv_heads, DIM)
        keys = _load_rotated(
            new_keys, heads, cols, k_gain, eps, cos, sin, length + token, n_positions, HALF, INTERLEAVED
        )
        _append(Heads(k_cache, k_cache_strides, sequences, DIM), seq, heads, n_kv_heads, length + token, cols, keys)
        new_values = Matrix(v, v_strides, batch, token, n_kv_heads, V_DIM)
        values = _load_rotated(new_values, heads, cols, None, None, None, None, None, None, HALF, INTERLEAVED)
        _append(Heads(v_cache, v_cache_strides, sequences, V_DIM), seq, heads, n_kv_heads, length + token, cols, values)
    if cos is not None:
        if token < n_queries:
            position = length + token if QUERIES_ADVANCE else length
            queries = Matrix(q, q_strides, batch, token, n_heads, DIM)
            rotated = _load_rotated(
                queries, heads, cols, q_gain, eps, cos, sin, position, n_positions, HALF, INTERLEAVED
            )
            target = Matrix(rotated_q, rotated_strides, batch, token, n_heads, DIM)
            tl.store(addresses(target, heads, cols), rotated, (heads < n_heads) & (cols < DIM))


def _tokens_first(tensor: torch.Tensor) -> tuple[torch.Tensor, tuple[int, ...]]:
    batch, head, token, col = tensor.stride()
    return tensor, (batch, token, head, col)


def update_cache(results: tuple[torch.Tensor, torch.Tensor], update: CacheUpdate) -> None:
    (rotated_q, new_lengths), (q, k, v, k_cache, v_cache, cos, sin, *_) = results, update
    n_batch, n_heads, n_queries, size = q.shape
    _, n_kv_heads, n_new, v_size = v.shape
    if n_batch == 0:
        return
    sequences = sequences_of(
        k_cache, cache_lengths=update.cache_lengths, cache_rows=update.cache_rows, block_table=update.block_table
    )
    n_slots = count_slots(k_cache, update.block_table)
    n_tokens, most_heads = (max(n_new, 1), n_kv_heads) if cos is None else (max(n_new, n_queries, 1), n_heads)
    n_positions, half = (0, 1) if cos is None else cos.shape
    cols = next_power_of_2(max(size, v_size))
    heads = max(1, min(next_power_of_2(most_heads), ELEMENTS_PER_PROGRAM // cols))
    attention_cache_update[(n_batch * n_tokens, max(ceil_div(most_heads, heads), 1))](
        *_tokens_first(rotated_q), new_lengths, k_cache, k_cache.stride(), v_cache, v_cache.stride(), *_tokens_first(q),
        *_tokens_first(k), *_tokens_first(v), update.q_gain, update.k_gain, update.eps,
        *(None if x is None else Table(x, *x.stride()) for x in (cos, sin)), sequences, n_heads, n_kv_heads, n_queries,
        n_slots, n_new, n_tokens, n_positions, update.queries_advance, update.interleaved, half, size, v_size, heads,
        cols, **options(),
    )

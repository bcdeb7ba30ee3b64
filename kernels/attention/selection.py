"""From a call and a GPU to the kernels that serve it, their tiles, and their way of loading. Nothing here launches."""

from functools import cache
from typing import Any, NamedTuple

import torch

from .. import configs
from ..tiles import tile_source
from . import block_mask
from .block_mask import MAX_DECODE_QUERIES
from .call import AttentionCall

MAX_SPLITS = 64
MIN_KEYS_PER_SPLIT = 256
_LEAST_ROWS = 16  # of a product


class Config(NamedTuple):
    block_q: int
    block_k: int
    block_d: int  # the width of a tile of Q or K
    block_v: int  # and of V or dO
    constants: dict[str, Any]  # the compile-time arguments and launch options that every pass takes


class DecodeGrid(NamedTuple):
    """The rows of one key head are its group's queries. `n_tiles` programs take `rows` of them at a time."""

    rows: int
    n_tiles: int
    n_splits: int


def forward_kernels(call: AttentionCall) -> tuple[bool, bool]:
    """Whether the decode kernel runs, and the tiled one. If both do, the first takes the short sequences."""
    n_queries = call.q.shape[2]
    if call.seed is not None:  # dropout draws for consecutive queries
        return False, True
    if n_queries <= MAX_DECODE_QUERIES or call.cu_seqlens_q is None:
        return n_queries <= MAX_DECODE_QUERIES, n_queries > MAX_DECODE_QUERIES
    longest = max(call.max_seqlen_q or n_queries, n_queries // call.n_sequences)
    return True, longest > MAX_DECODE_QUERIES


def head_blocks(size: int, v_size: int) -> tuple[int, int]:
    block = max(16, configs.next_power_of_2(size))
    # With a narrower V, ptxas 12.8 builds a wgmma's descriptor from a stale register (triton#11366).
    return block, max(min(block, 64), configs.next_power_of_2(v_size))


@cache
def _config(
    size: int, v_size: int, dtype: torch.dtype, device: torch.device, precision: str, tiles: configs.Tiles, paged: bool
) -> Config:
    block_d, block_v = head_blocks(size, v_size)
    sizes = {"DIM": size, "V_DIM": v_size, "BLOCK_K": tiles.cols, "BLOCK_D": block_d, "BLOCK_V": block_v}
    # Triton shares a loop's stages between a load and the load of its address.
    stages = 2 * tiles.stages - 1 if paged else tiles.stages
    # Were the scale fused into a subtraction in one pass alone, large float32 scores would disagree.
    options = configs.options(tiles.warps, stages, fuse=dtype is not torch.float32)
    if tiles.programs_per_sm > 1:
        options |= configs.register_cap(device, tiles.warps * tiles.programs_per_sm)
    return Config(tiles.rows, tiles.cols, block_d, block_v, {**sizes, "PRECISION": precision, **options})


def config_for(kernel: str, call: AttentionCall) -> Config:
    """Options that work on every score need room, so they have their own variant in the tables."""
    q, size, v_size = call.q, call.q.shape[3], call.v.shape[3]
    variant, paged = configs.variant_of(q.dtype), call.block_table is not None
    if variant == "half" and (call.is_masked or call.changes_scores or call.seed is not None):
        variant = "half_with_options"
    tiles = configs.tiles_for(q.device, kernel, variant, max(size, v_size))
    return _config(size, v_size, q.dtype, q.device, configs.precision_of(q), tiles, paged)


def decode_grid(call: AttentionCall, config: Config, takes_all: bool) -> DecodeGrid:
    n_kv_heads, n_sequences, n_slots = call.k.shape[1], call.n_sequences, call.n_slots
    group, n_queries = call.q.shape[1] // n_kv_heads, call.q.shape[2]
    if call.cu_seqlens_q is not None:  # unless all are alike, tiles are sized for one query, and programs loop
        are_alike = takes_all and n_queries == n_sequences * (call.max_seqlen_q or n_queries)
        n_queries = n_queries // n_sequences if are_alike else 1
    if call.cu_seqlens_k is not None:
        n_slots //= n_sequences
    rows = min(config.block_q, max(_LEAST_ROWS, configs.next_power_of_2(group * n_queries)))
    n_tiles = configs.ceil_div(group * n_queries, rows)
    # Two programs fit on an SM; one more than that would wait for a wave of its own.
    room = 2 * configs.gpu_of(call.q.device).num_sms // (n_sequences * n_kv_heads * n_tiles)
    n_splits = call.num_splits or max(1, min(room, n_slots // MIN_KEYS_PER_SPLIT))
    return DecodeGrid(rows, n_tiles, min(n_splits, MAX_SPLITS) if takes_all else 1)


def is_long(call: AttentionCall) -> bool:
    return call.q.shape[2] * call.k.shape[2] > block_mask.SHORT_CALL


def query_sources(call: AttentionCall, config: Config, d_out: torch.Tensor) -> tuple[Any, ...]:
    """The sources and strides of Q and dO, for a kernel that loops over them."""
    use_tma, ragged = is_long(call), call.cu_seqlens_q is not None
    return (
        *tile_source(call.q, config.block_q, config.block_d, use_tma, ragged),
        *tile_source(d_out, config.block_q, config.block_v, use_tma, ragged),
    )


def key_sources(call: AttentionCall, config: Config) -> tuple[Any, ...]:
    """The same of K and V. A descriptor of a batch cannot stop at a length on the device; a ragged one can."""
    ragged = call.cu_seqlens_k is not None
    use_tma = is_long(call) and (ragged or call.cache_lengths is call.cache_starts is call.block_table is None)
    return (
        *tile_source(call.k, config.block_k, config.block_d, use_tma, ragged),
        *tile_source(call.v, config.block_k, config.block_v, use_tma, ragged),
    )

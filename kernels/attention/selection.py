"""From a call and a GPU to the kernels that serve it, their tiles, and their way of loading. Nothing here launches."""

import math
import os
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import are_deterministic_algorithms_enabled

from .. import configs
from ..tile_tables import NO_TILES
from ..tiles import suits_tma, tile_source
from . import block_mask
from .block_mask import MAX_DECODE_QUERIES
from .call import AttentionCall

MAX_SPLITS = 64
MIN_KEYS_PER_SPLIT = 256
_LEAST_ROWS = 16  # of a product

# The releases on which the Hopper kernels pass on the simulator and the hazard scan.
HOPPER_RELEASES = ("3.6.", "3.7.", "3.8.", "3.9.")
HOPPER_SWITCH = "TRITONFORMER_HOPPER"
_SHORT_SEQUENCE = 64  # a ragged batch that averages no more would leave the Hopper kernels' tiles mostly empty
_LONGEST_SHORT_ROW = 2048  # up to this many keys, a work tile's start and end are a large part of it


class Config(NamedTuple):
    block_q: int
    block_k: int
    block_d: int  # the width of a tile of Q or K
    block_v: int  # and of V or dO
    constants: dict[str, Any]  # the compile-time arguments and launch options that every pass takes


class HopperConfig(NamedTuple):
    """A head lies in tiles of `block_d` columns, of which main + rest are multiplied."""

    block_k: int
    stages: int
    block_d: int
    main: int
    rest: int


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


def _variant(call: AttentionCall) -> str:
    """Options that work on every score need room, so they have their own variant in the tables."""
    variant = configs.variant_of(call.q.dtype)
    has_options = call.is_masked or call.changes_scores or call.seed is not None
    return "half_with_options" if variant == "half" and has_options else variant


def config_for(kernel: str, call: AttentionCall) -> Config:
    q, size, v_size = call.q, call.q.shape[3], call.v.shape[3]
    tiles = configs.tiles_for(q.device, kernel, _variant(call), max(size, v_size))
    return _config(size, v_size, q.dtype, q.device, configs.precision_of(q), tiles, call.block_table is not None)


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


def _keys_take_tma(call: AttentionCall) -> bool:
    """A descriptor of a batch cannot stop at a length on the device; a ragged one can."""
    return call.cu_seqlens_k is not None or call.cache_lengths is call.cache_starts is call.block_table is None


def key_sources(call: AttentionCall, config: Config) -> tuple[Any, ...]:
    """The same of K and V."""
    if not (is_long(call) and _keys_take_tma(call)):
        return call.k, call.k.stride(), call.v, call.v.stride()
    ragged = call.cu_seqlens_k is not None
    return (
        *tile_source(call.k, config.block_k, config.block_d, True, ragged),
        *tile_source(call.v, config.block_k, config.block_v, True, ragged),
    )


def has_hopper_kernels(device: torch.device) -> bool:
    is_known = triton.__version__.startswith(HOPPER_RELEASES)
    is_hopper = not configs.INTERPRETING and configs.gpu_of(device).architecture == "sm_90"
    return is_hopper and is_known and os.environ.get(HOPPER_SWITCH) != "0"


def hopper_config(kernel: str, call: AttentionCall) -> HopperConfig | None:
    """The one rule for the Hopper kernels: None if the portable ones serve the call."""
    # Under an additive mask, the tiles to load depend on maxima that the loader cannot see.
    if call.bias is not None or not (is_long(call) and _keys_take_tma(call) and has_hopper_kernels(call.q.device)):
        return None
    q, k, v, size, ragged_k = call.q, call.k, call.v, call.q.shape[3], call.cu_seqlens_k is not None
    if size != v.shape[3] or not 32 < size <= 256 or (ragged_k and k.shape[2] <= _SHORT_SEQUENCE * call.n_sequences):
        return None
    if not (suits_tma(q, call.cu_seqlens_q is not None) and suits_tma(k, ragged_k) and suits_tma(v, ragged_k)):
        return None
    tiles, block_d = configs.tiles_for(q.device, kernel, "half", size), configs.next_power_of_2(size)
    if tiles == NO_TILES:
        return None
    main, rest = (block_d // 2, block_d // 4) if 64 < size <= block_d * 3 // 4 else (block_d, 0)
    return HopperConfig(tiles.cols, tiles.stages, block_d, main, rest)


def one_pass_config(call: AttentionCall, d_out: torch.Tensor) -> HopperConfig | None:
    """The one-pass backward adds up dQ in no fixed order."""
    if call.deterministic or are_deterministic_algorithms_enabled():
        return None
    config = hopper_config("attention_hopper_backward", call)
    if config is None or (config.block_d > 128 and not (call.seed is call.relative_bias is None)):  # no room for them
        return None
    n_batch, n_heads, n_queries, _ = d_out.shape
    n_row_stats = 3 * n_heads * (n_batch * n_queries + block_mask.BLOCK * (call.n_sequences + 2))
    fits_tma = suits_tma(d_out, call.cu_seqlens_q is not None) and n_row_stats < 2**31  # its coordinates have 32 bits
    return config if fits_tma else None


def persistent_programs(call: AttentionCall, n_work: int) -> int:
    """Where rows are short, a program for each SM takes work tiles in turn. Otherwise the GPU deals them out."""
    n_keys = call.n_slots if call.cu_seqlens_k is None else call.n_slots // call.n_sequences
    if n_keys > _LONGEST_SHORT_ROW:
        return n_work
    count, per_head = configs.gpu_of(call.q.device).num_sms, n_work // (call.q.shape[0] * call.q.shape[1])
    while n_work > count and math.gcd(count, per_head) > 1:  # or a program would always get the same rows of a head
        count -= 1
    return min(count, n_work)

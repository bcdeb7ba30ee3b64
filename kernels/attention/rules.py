"""The options of one attention call, as the kernels read them.

An option that is off is None, which Triton treats as a compile-time constant: it leaves no code behind.
Triton 3.6 cannot compare a tuple that holds a None with None, so the optional tuples hold none.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .. import configs
from ..dropout import Dropout, dropout_of
from ..tiles import wide
from .call import AttentionCall

# Up to this many scores a head, planning a walk and encoding TMA descriptors take longer than they save.
SHORT_CALL = 256 * 256

FLAGS = (tl.constexpr(False), tl.constexpr(True))  # a bare bool in a tuple would be a run-time value


class Overlay(NamedTuple):
    """A mask or bias laid over the scores. Broadcast axes have stride 0."""

    pointer: tl.tensor
    batch_stride: tl.tensor
    head_stride: tl.tensor
    query_stride: tl.tensor
    key_stride: tl.tensor
    n_keys: tl.tensor  # again, because here Triton notes its divisibility and can then widen the loads
    per_query: tl.constexpr


class Table(NamedTuple):
    pointer: tl.tensor
    row_stride: tl.tensor
    stride: tl.tensor


class Rules(NamedTuple):
    """Any field but the first and the last may be None."""

    scale: tl.tensor
    softcap: tl.tensor
    left: tl.tensor
    right: tl.tensor
    cache_lengths: tl.tensor
    mask: Overlay
    bias: Overlay
    faint_level: tl.tensor  # a bias at or below this is a mask in all but name
    relative_bias: Table
    query_ids: Table
    key_ids: Table
    dropout: Dropout
    # Whether the scale waits for the exponential. A constant must come last: Triton 3.6 otherwise loses those
    # in the nested tuples, such as a stride of 1.
    folds_scale: tl.constexpr


class Scope(NamedTuple):
    """The query head that a program works on. Decoding packs several, and `head` is then a column."""

    batch: tl.tensor
    head: tl.tensor
    n_heads: tl.tensor
    n_queries: tl.tensor
    n_keys: tl.tensor  # in use: this row's cache length, or all the slots
    n_slots: tl.tensor


def overlay_of(tensor: torch.Tensor | None, n_keys: int) -> Any:
    if tensor is None:
        return None
    batch, head, query, key = (0 if size == 1 else step for size, step in zip(tensor.shape, tensor.stride()))  # noqa: B905
    return Overlay(tensor, batch, head, query, key, n_keys, FLAGS[query != 0])


def _table_of(tensor: torch.Tensor | None) -> Any:
    return None if tensor is None else Table(tensor, *tensor.stride())


def rules_of(call: AttentionCall) -> Rules:
    n_slots, faint_level = call.k.shape[2], None
    if call.bias is not None:
        faint_level = max(torch.finfo(call.bias.dtype).min, -9e8)  # −1e9 counts, even rounded to bfloat16
    # Folding saves an instruction a score, but rounds the row maximum: too coarse for float32.
    plain = call.bias is None and call.relative_bias is None and call.softcap is None
    folds = plain and call.scale > 0 and call.q.dtype is not torch.float32
    return Rules(
        call.scale, call.softcap, call.left, call.right,
        None if call.cache_lengths is None else call.cache_lengths.contiguous(),
        overlay_of(call.mask, n_slots), overlay_of(call.bias, n_slots), faint_level,
        _table_of(call.relative_bias), _table_of(call.query_ids), _table_of(call.key_ids),
        dropout_of(call.seed, call.dropout_p), FLAGS[folds],
    )


def is_long(q: torch.Tensor, k: torch.Tensor) -> bool:
    return q.shape[2] * k.shape[2] > SHORT_CALL


@cache
def _blocks_of(size: int, v_size: int) -> tuple[int, int]:
    block = max(16, configs.next_power_of_2(size))
    # With a narrower V, ptxas 12.8 builds a wgmma's descriptor from a stale register (triton#11366).
    return block, max(min(block, 64), configs.next_power_of_2(v_size))


def head_blocks(q: torch.Tensor, v: torch.Tensor) -> tuple[int, int]:
    """The widths of a tile of Q or K, and of one of V or dO."""
    return _blocks_of(q.shape[3], v.shape[3])


@cache
def _constants(size: int, v_size: int, dtype: torch.dtype, precision: str, tiles: configs.Tiles) -> dict[str, Any]:
    block_d, block_v = _blocks_of(size, v_size)
    sizes = {"DIM": size, "V_DIM": v_size, "BLOCK_D": block_d, "BLOCK_V": block_v}
    # Were the scale fused into a subtraction in one pass alone, large float32 scores would disagree.
    options = configs.options(tiles.warps, tiles.stages, fuse=dtype is not torch.float32)
    return {**sizes, "PRECISION": precision, **options}


def launch_constants(q: torch.Tensor, v: torch.Tensor, tiles: configs.Tiles) -> dict[str, Any]:
    """The compile-time arguments and launch options that every pass takes."""
    return _constants(q.shape[3], v.shape[3], q.dtype, configs.precision_of(q), tiles)


def attention_tiles(kernel: str, q: torch.Tensor, v: torch.Tensor, rules: Rules) -> configs.Tiles:
    """Tiles of queries × keys. Options that work on every score need room, so they have their own flavour."""
    flavour = configs.flavour_of(q.dtype)
    per_score = (rules.mask, rules.bias, rules.relative_bias, rules.key_ids, rules.softcap, rules.dropout)
    if flavour == "half" and per_score.count(None) < len(per_score):
        flavour = "half_with_options"
    return configs.tiles_for(q.device, kernel, flavour, max(q.shape[3], v.shape[3]))


@triton.jit
def keys_in_use(rules: Rules, batch: tl.tensor, n_slots: tl.tensor) -> tl.tensor:
    if rules.cache_lengths is None:
        return n_slots
    else:
        length = tl.load(rules.cache_lengths + batch).to(tl.int64)
        return tl.minimum(tl.maximum(length, 0), n_slots).to(tl.int32)


@triton.jit
def head_index(scope: Scope) -> tl.tensor:
    return wide(scope.batch) * scope.n_heads + scope.head


@triton.jit
def look_up(table: Table, row: tl.tensor, index: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(table.pointer + wide(row) * table.row_stride + wide(index) * table.stride, inside, other=0)


@triton.jit
def load_overlay(overlay: Overlay, scope: Scope, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """One row of keys if all queries share it, else the whole tile; zero outside."""
    pointers = overlay.pointer + wide(scope.batch) * overlay.batch_stride + wide(scope.head) * overlay.head_stride
    pointers = pointers + wide(keys) * overlay.key_stride
    inside = keys < overlay.n_keys
    if overlay.per_query:
        pointers = pointers + wide(queries) * overlay.query_stride
        inside = inside & (queries < scope.n_queries)
    return tl.load(pointers, mask=inside, other=0)

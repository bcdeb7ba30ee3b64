"""The options of one attention call, as the kernels read them.

An option that is off is None, which Triton treats as a compile-time constant: it leaves no code behind.
Triton 3.6 cannot compare a tuple that holds a None with None, so the optional tuples hold none.
"""

from functools import cache, lru_cache
from operator import mul, ne
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..dropout import Dropout, dropout_of
from ..tiles import FLAGS, wide
from .call import AttentionCall

OFF: Any = None


class BroadcastTensor(NamedTuple):
    """A mask or bias over the scores, or its block states. Broadcast axes have stride 0."""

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


class RelativeBias(NamedTuple):
    pointer: tl.tensor
    row_stride: tl.tensor
    stride: tl.tensor
    length: tl.tensor
    centre: tl.tensor  # the entry for a query's own position


class AttentionParams(NamedTuple):
    scale: tl.tensor
    sinks: tl.tensor = OFF
    dropout: Dropout = OFF
    softcap: tl.tensor = OFF
    left: tl.tensor = OFF
    right: tl.tensor = OFF
    mask: BroadcastTensor = OFF
    bias: BroadcastTensor = OFF
    soft_mask_level: tl.tensor = OFF
    relative_bias: RelativeBias = OFF
    alibi_slopes: Table = OFF
    query_ids: Table = OFF
    key_ids: Table = OFF
    # A constant must come last: Triton 3.6 otherwise loses those in the nested tuples, such as a stride of 1.
    is_masked: tl.constexpr = FLAGS[False]
    folds_scale: tl.constexpr = FLAGS[False]  # whether the scale waits for the exponential


def broadcast_tensor(tensor: torch.Tensor | None, n_keys: int) -> BroadcastTensor | None:
    if tensor is None:
        return None
    batch, head, query, key = map(mul, map(ne, tensor.shape, (1, 1, 1, 1)), tensor.stride())
    return BroadcastTensor(tensor, batch, head, query, key, n_keys, FLAGS[query != 0])


@cache
def soft_mask_level(dtype: torch.dtype) -> float:
    """A bias at or below this is a mask in all but name. −1e9 counts, even rounded to bfloat16."""
    return max(torch.finfo(dtype).min, -9e8)


@lru_cache(maxsize=256)
def _numbers_alone(scale: float, softcap: float | None, left: int | None, right: int | None, folds: bool) -> Any:
    return AttentionParams(scale, softcap=softcap, left=left, right=right, folds_scale=FLAGS[folds])


def params_of(call: AttentionCall) -> AttentionParams:
    given: dict[str, Any] = {}
    if call.mask is not None:
        given["mask"] = broadcast_tensor(call.mask, call.n_slots)
    if call.bias is not None:
        given["bias"] = broadcast_tensor(call.bias, call.n_slots)
        given["soft_mask_level"] = soft_mask_level(call.bias.dtype)
    if (table := call.relative_bias) is not None:
        centre = call.n_slots - 1 if call.cu_seqlens_q is None else table.shape[1] // 2
        given["relative_bias"] = RelativeBias(table, *table.stride(), table.shape[1], centre)  # type: ignore[call-arg]
    if (slopes := call.alibi_slopes) is not None:
        given["alibi_slopes"] = Table(slopes, slopes.stride(0) if slopes.dim() == 2 else 0, slopes.stride(-1))
    if call.query_ids is not None and call.key_ids is not None:
        given["query_ids"], given["key_ids"] = (Table(ids, *ids.stride()) for ids in (call.query_ids, call.key_ids))
    if call.sinks is not None:
        given["sinks"] = call.sinks.contiguous()
    if call.seed is not None:
        given["dropout"] = dropout_of(call.seed, call.dropout_p)
    # Folding saves an instruction a score, but rounds the row maximum: too coarse for float32.
    folds = not call.changes_scores and call.scale > 0 and call.q.dtype is not torch.float32
    if not given:
        return _numbers_alone(call.scale, call.softcap, call.left, call.right, folds)
    return AttentionParams(
        call.scale, softcap=call.softcap, left=call.left, right=call.right, is_masked=FLAGS[call.is_masked],
        folds_scale=FLAGS[folds], **given,
    )


def row_params(attn: AttentionParams) -> AttentionParams:
    """For a kernel that sees whole rows and no scores, and need not be compiled again for their options."""
    return AttentionParams(attn.scale, attn.sinks, folds_scale=attn.folds_scale)


@triton.jit
def look_up(table: Table, row: tl.tensor, index: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(table.pointer + wide(row) * table.row_stride + wide(index) * table.stride, inside, other=0)


@triton.jit
def load_broadcast(
    tensor: BroadcastTensor, batch: tl.tensor, head: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    n_queries: tl.tensor,
) -> tl.tensor:
    """One row of keys if all queries share it, else the whole tile; zero outside."""
    pointers = tensor.pointer + wide(batch) * tensor.batch_stride + wide(head) * tensor.head_stride
    pointers = pointers + wide(keys) * tensor.key_stride
    inside = keys < tensor.n_keys
    if tensor.per_query:
        pointers = pointers + wide(queries) * tensor.query_stride
        inside = inside & (queries < n_queries)
    return tl.load(pointers, mask=inside, other=0)

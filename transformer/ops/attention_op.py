"""Attention's two passes, from a checked call."""

from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..kernels.attention.block_mask import BlockMask
from ..kernels.attention.call import AttentionCall
from .block_mask import block_mask_of
from .launching import Launcher, filled_by
from .op import Gradients, Op, Tensors, Wanted
from .tensors import empty_if


def _empty_heads(like: Tensor, n_heads: int, size: int) -> Tensor:
    """Laid out as `like` is if that has heads inside tokens, which makes merging the heads a view."""
    batch, head, token, _ = like.stride()
    n_batch, _, length, _ = like.shape
    width = n_heads * size
    if head >= token:
        strides = (length * width, length * size, size, 1)
    elif head < batch < token:
        strides = (width, size, n_batch * width, 1)
    else:
        strides = (length * width, size, width, 1)
    return like.new_empty_strided((n_batch, n_heads, length, size), strides)


def _forward_launcher() -> Launcher:
    from ..kernels.attention.forward import forward

    return forward


@filled_by(_forward_launcher)
def attention_forward(
    call: AttentionCall, block_mask: BlockMask, keep_stats: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    q = call.q
    n_batch, n_heads, n_queries, _ = q.shape
    stats = q.new_empty((n_batch, n_heads, 2, n_queries), dtype=torch.float32) if keep_stats else None
    lse = q.new_empty((n_batch, n_heads, n_queries), dtype=torch.float32) if call.return_lse else None
    return _empty_heads(q, n_heads, call.v.shape[3]), stats, lse


_DIFFERENTIABLE = ("q", "k", "v", "qkv", "bias", "relative_bias", "sinks")


def _split(qkv: Tensor, call: AttentionCall) -> tuple[Tensor, ...]:
    return qkv.split((call.q.shape[1], call.k.shape[1], call.v.shape[1]), dim=1)


def _backward_launcher() -> Launcher:
    from ..kernels.attention.backward import Gradients, backward

    def launch(results: Tensors, call: AttentionCall, *rest: Any) -> None:
        dq, dk, dv, d_qkv, d_bias, d_relative_bias, d_sinks = results
        if d_qkv is not None:
            dq, dk, dv = _split(d_qkv, call)
        backward(Gradients(dq, dk, dv, d_bias, d_relative_bias, d_sinks), call, *rest[:-1])

    return launch


@filled_by(_backward_launcher)
def attention_backward(
    call: AttentionCall,
    block_mask: BlockMask,
    out: Tensor,
    stats: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    wanted: list[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of the differentiable fields that are `wanted`."""
    dq, dk, dv, d_qkv = [
        _empty_heads(x, x.shape[1], x.shape[3]) if want and x is not None else None
        for x, want in zip((call.q, call.k, call.v, call.qkv), wanted, strict=False)
    ]
    d_bias, d_relative_bias, d_sinks = map(empty_if, wanted[4:], (call.bias, call.relative_bias, call.sinks))
    return dq, dk, dv, d_qkv, d_bias, d_relative_bias, d_sinks


class _Attention(Op[AttentionCall]):
    name, record, returns = "attention", AttentionCall, tuple[Tensor, Tensor | None]

    def forward(self, call: AttentionCall, wanted: Wanted) -> tuple[Tensors, Tensors]:
        block_mask = block_mask_of(call, bool(wanted))
        out, stats, lse = attention_forward(call, block_mask, bool(wanted))
        return (out, lse), (out, stats, *block_mask)

    def backward(self, call: AttentionCall, kept: Tensors, d_outputs: Tensors, wanted: Wanted) -> Gradients:
        if not (call.block_table is call.cache_rows is call.cache_starts is None):
            raise NotImplementedError("attention through a block_table has no backward pass: gather the pages first")
        (out, stats, *block_mask), (d_out, d_lse), zeros = kept, d_outputs, {}
        if d_out is None:  # the log-sum-exp does not depend on V
            d_out, zeros = torch.zeros_like(out), {"v": torch.zeros_like(call.v)} if "v" in wanted else {}
        computed = [name in wanted and name not in zeros for name in _DIFFERENTIABLE]
        gradients = attention_backward(call, BlockMask(*block_mask), out, stats, d_out, d_lse, computed)
        return dict(zip(_DIFFERENTIABLE, gradients, strict=True)) | zeros

    def twin(self, call: AttentionCall) -> Tensors:
        options = call._asdict()
        del options["seed"], options["max_seqlen_q"], options["num_splits"], options["deterministic"]
        if (qkv := options.pop("qkv")) is not None:
            options["q"], options["k"], options["v"] = _split(qkv, call)
        options["window"] = options.pop("left"), options.pop("right")
        for name, parts in (
            ("segment_ids", ("query_ids", "key_ids")),
            ("cu_seqlens", ("cu_seqlens_q", "cu_seqlens_k")),
        ):
            pair = options.pop(parts[0]), options.pop(parts[1])
            options[name] = None if pair[0] is None else pair
        result = reference.general_attention(**options)
        return result if call.return_lse else (result, None)


attention_op = _Attention()

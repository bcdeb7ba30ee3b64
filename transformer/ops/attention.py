"""The attention op."""

import math
from typing import Any, Literal, overload

import torch
from torch import Tensor

from .. import reference
from ..kernels.attention.call import AttentionCall
from ..reference import SegmentIds, Window
from .attention_checks import band_of, check_heads, over_scores, segment_ids_of
from .backends import runs_kernels
from .checks import check_probability, check_tensor
from .launching import Launcher, filled_by
from .op import Gradients, Op, Tensors, Wanted
from .tensors import autocast, dropout_seed, empty_if

MAX_HEAD_SIZE = 256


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

    def launch(results: Tensors, call: AttentionCall, *_: Any) -> None:
        out, stats, lse = results
        forward(out, stats, lse, call)

    return launch


@filled_by(_forward_launcher)
def attention_forward(call: AttentionCall, keep_stats: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
    q = call.q
    n_batch, n_heads, n_queries, _ = q.shape
    stats = q.new_empty((n_batch, n_heads, 2, n_queries), dtype=torch.float32) if keep_stats else None
    lse = q.new_empty((n_batch, n_heads, n_queries), dtype=torch.float32) if call.return_lse else None
    return _empty_heads(q, n_heads, call.v.shape[3]), stats, lse


_DIFFERENTIABLE = ("q", "k", "v", "qkv", "bias", "relative_bias")


def _split(qkv: Tensor, call: AttentionCall) -> tuple[Tensor, ...]:
    return qkv.split((call.q.shape[1], call.k.shape[1], call.v.shape[1]), dim=1)


def _backward_launcher() -> Launcher:
    from ..kernels.attention.backward import backward

    def launch(
        results: Tensors, call: AttentionCall, out: Tensor, stats: Tensor, d_out: Tensor, d_lse: Tensor | None, *_: Any
    ) -> None:
        dq, dk, dv, d_qkv, d_bias, d_relative_bias = results
        if d_qkv is not None:
            dq, dk, dv = _split(d_qkv, call)
        backward(dq, dk, dv, d_bias, d_relative_bias, d_out, d_lse, out, stats, call)

    return launch


@filled_by(_backward_launcher)
def attention_backward(
    call: AttentionCall, out: Tensor, stats: Tensor, d_out: Tensor, d_lse: Tensor | None, wanted: list[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of the differentiable fields that are `wanted`."""
    dq, dk, dv, d_qkv = [
        _empty_heads(x, x.shape[1], x.shape[3]) if want and x is not None else None
        for x, want in zip((call.q, call.k, call.v, call.qkv), wanted, strict=False)
    ]
    want_bias, want_relative_bias = wanted[-2:]
    return dq, dk, dv, d_qkv, empty_if(want_bias, call.bias), empty_if(want_relative_bias, call.relative_bias)


class _Attention(Op[AttentionCall]):
    name, record, returns = "attention", AttentionCall, tuple[Tensor, Tensor | None]

    def forward(self, call: AttentionCall, wanted: Wanted) -> tuple[Tensors, Tensors]:
        out, stats, lse = attention_forward(call, bool(wanted))
        return (out, lse), (out, stats)

    def backward(self, call: AttentionCall, kept: Tensors, d_outputs: Tensors, wanted: Wanted) -> Gradients:
        (out, stats), (d_out, d_lse), zeros = kept, d_outputs, {}
        if d_out is None:  # the log-sum-exp does not depend on V
            d_out, zeros = torch.zeros_like(out), {"v": torch.zeros_like(call.v)} if "v" in wanted else {}
        computed = [name in wanted and name not in zeros for name in _DIFFERENTIABLE]
        gradients = attention_backward(call, out, stats, d_out, d_lse, computed)
        return dict(zip(_DIFFERENTIABLE, gradients, strict=True)) | zeros

    def twin(self, call: AttentionCall) -> Tensors:
        options = call._asdict()
        del options["seed"]
        if (qkv := options.pop("qkv")) is not None:
            options["q"], options["k"], options["v"] = _split(qkv, call)
        window, ids = (options.pop("left"), options.pop("right")), (options.pop("query_ids"), options.pop("key_ids"))
        result = reference.attention(**options, window=window, segment_ids=None if ids[0] is None else ids)
        return result if isinstance(result, tuple) else (result, None)


_attention = _Attention()


def attends_on_kernels(like: Tensor, head_size: int) -> bool:
    too_wide = head_size > MAX_HEAD_SIZE
    return runs_kernels(like, f"a head size above {MAX_HEAD_SIZE} is not supported" if too_wide else None)


def banded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    top_left: bool = False,
    qkv: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    relative_bias: Tensor | None = None,
    window: Window | None = None,
    segment_ids: SegmentIds | None = None,
    cache_lengths: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> Any:
    """`attention`, with two more options for our own modules.

    Args:
        top_left: put query i at position i, as torch does.
        qkv: the tensor [B, H + 2·Hkv, L, D] that q, k and v were split from. Their gradients are then written
            side by side as its own, where autograd would have copied them together.
    """
    q, k, v = autocast(q, k, v)
    check_heads(q, k, v)
    n_batch, n_heads, n_queries, size = q.shape
    n_slots = k.shape[2]
    mask = None if mask is None else over_scores("mask", mask, torch.bool, q, k)
    bias = None if bias is None else over_scores("bias", bias, "float", q, k)
    if relative_bias is not None:
        check_tensor("relative_bias", relative_bias, q, "float", (n_heads, max(n_queries + n_slots - 1, 0)))
    if cache_lengths is not None:
        check_tensor("cache_lengths", cache_lengths, q, "integer", (n_batch,))
    if dropout_p != 0:
        check_probability("dropout_p", dropout_p)
    if isinstance(scale, Tensor) or isinstance(softcap, Tensor):
        raise TypeError("scale and softcap must be numbers; to learn a scale, multiply q by it")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, not {softcap}")
    query_ids, key_ids = (None, None) if segment_ids is None else segment_ids_of(segment_ids, q, k, cache_lengths)
    left, right = band_of(causal, window, n_queries + n_slots)
    if top_left:
        shift = n_slots - n_queries
        left, right = None if left is None else left + shift, None if right is None else right - shift

    on_kernels = attends_on_kernels(q, size if size > v.shape[3] else v.shape[3])
    if on_kernels and bias is not None and bias.dtype is torch.float64:
        bias = bias.float()  # its tiles would not fit in shared memory
    if qkv is not None and on_kernels and qkv.dtype is q.dtype and qkv.requires_grad:
        q, k, v = q.detach(), k.detach(), v.detach()
    else:
        qkv = None
    seed = dropout_seed(dropout_p, q) if on_kernels and dropout_p else None
    scale = (size or 1) ** -0.5 if scale is None else float(scale)
    softcap, dropout_p = None if softcap is None else float(softcap), float(dropout_p)
    call = AttentionCall(
        q, k, v, qkv, mask, bias, relative_bias, query_ids, key_ids, cache_lengths, seed,
        left, right, scale, softcap, dropout_p, return_lse,
    )  # fmt: skip
    out, lse = _attention(call) if on_kernels else _attention.twin(call)
    return (out, lse) if return_lse else out


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor: ...
def attention(  # type: ignore[misc]
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    relative_bias: Tensor | None = None,
    window: Window | None = None,
    segment_ids: SegmentIds | None = None,
    cache_lengths: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Fused attention of q [B, H, L, D] over k [B, Hkv, S, D] and v [B, Hkv, S, Dv]. Hidden tiles cost nothing.

    Key j is at position j, and query i at p = i + n − L, where n is its row's cache length, or S. A query that
    sees no key gives zeros. Scores are scaled, soft-capped, biased and hidden, in that order.

    Args:
        causal: attend to j ≤ p, so that the last query sees the last key.
        mask: bool, broadcasts to [B, H, L, S]; True attends.
        bias: float, broadcasts to [B, H, L, S].
        relative_bias: float [H, L + S − 1]; adds entry j − p + S − 1.
        window: (left, right); attend to p − left ≤ j ≤ p + right. None leaves a side open.
        segment_ids: integer [B, S], or a pair for queries and keys; attend within equal ids.
        cache_lengths: integer [B]; later slots of k and v are never read.
        scale: 1/√D by default.
        softcap: scores become softcap × tanh(score / softcap).
        dropout_p: the share of weights to drop, whether training or not.
        return_lse: also return the differentiable log-sum-exp, float32 [B, H, L].
    """
    return banded_attention(
        q,
        k,
        v,
        causal=causal,
        mask=mask,
        bias=bias,
        relative_bias=relative_bias,
        window=window,
        segment_ids=segment_ids,
        cache_lengths=cache_lengths,
        scale=scale,
        softcap=softcap,
        dropout_p=dropout_p,
        return_lse=return_lse,
    )

"""The attention op."""

import math
from typing import Any, Literal, overload

import torch
from torch import Tensor

from .. import reference
from ..reference import SegmentIds, Window
from .attention_checks import band_of, check_heads, over_scores, segment_ids_of
from .autograd import apply, autocast, dropout_seed, empty_if, needs_grad, refuse_second_derivative
from .backends import runs_kernels
from .checks import check_probability, check_tensor
from .launching import filled_by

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


@filled_by("attention.forward:forward")
def attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    relative_bias: Tensor | None,
    query_ids: Tensor | None,
    key_ids: Tensor | None,
    cache_lengths: Tensor | None,
    seed: Tensor | None,
    left: int | None,
    right: int | None,
    scale: float,
    softcap: float | None,
    dropout_p: float,
    *,
    keep_stats: bool,
    return_lse: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    n_batch, n_heads, n_queries, _ = q.shape
    stats = q.new_empty((n_batch, n_heads, 2, n_queries), dtype=torch.float32) if keep_stats else None
    lse = q.new_empty((n_batch, n_heads, n_queries), dtype=torch.float32) if return_lse else None
    return _empty_heads(q, n_heads, v.shape[3]), stats, lse


@filled_by("attention.backward:backward")
def attention_backward(
    d_out: Tensor,
    d_lse: Tensor | None,
    out: Tensor,
    stats: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    relative_bias: Tensor | None,
    query_ids: Tensor | None,
    key_ids: Tensor | None,
    cache_lengths: Tensor | None,
    seed: Tensor | None,
    left: int | None,
    right: int | None,
    scale: float,
    softcap: float | None,
    dropout_p: float,
    *,
    wanted: list[bool],
    packed: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """If `packed`, the first result holds the heads of dQ, dK and dV in turn."""
    dq, dk, dv = (
        _empty_heads(x, x.shape[1], x.shape[3]) if want else None for x, want in zip((q, k, v), wanted, strict=False)
    )
    if packed:
        dq = _empty_heads(q, q.shape[1] + 2 * k.shape[1], q.shape[3])
    return dq, dk, dv, empty_if(wanted[3], bias), empty_if(wanted[4], relative_bias)


class _Attention(torch.autograd.Function):
    """Takes `return_lse` and `packed`, then the arguments of `attention_forward`: ten tensors and five numbers."""

    @staticmethod
    def forward(ctx: Any, return_lse: bool, packed: Tensor | None, *args: Any) -> tuple[Tensor, Tensor | None]:
        out, stats, lse = attention_forward(*args, keep_stats=True, return_lse=return_lse)  # type: ignore[call-arg]
        ctx.save_for_backward(out, stats, *args[:10])
        ctx.numbers = args[10:]
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("attention")
        saved = ctx.saved_tensors
        _, packed, want_q, want_k, want_v, _, want_bias, want_relative_bias = ctx.needs_input_grad[:8]
        only_lse = d_out is None
        dq, dk, dv, d_bias, d_relative_bias = attention_backward(
            torch.zeros_like(saved[0]) if d_out is None else d_out,
            d_lse,
            *saved,
            *ctx.numbers,
            wanted=[want_q, want_k, want_v and not only_lse, want_bias, want_relative_bias],
            packed=packed,
        )
        if want_v and only_lse:
            dv = torch.zeros_like(saved[4])
        d_packed, dq = (dq, None) if packed else (None, dq)
        return None, d_packed, dq, dk, dv, None, d_bias, d_relative_bias, *[None] * 9


def banded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    top_left: bool = False,
    packed: Tensor | None = None,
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
        packed: the tensor [B, H + 2·Hkv, L, D] that q, k and v were split from. Their gradients are then written
            side by side as its own, where autograd would have copied them together.
    """
    q, k, v = autocast(q, k, v)
    check_heads(q, k, v)
    n_batch, n_heads, n_queries, _ = q.shape
    n_slots = k.shape[2]
    mask = over_scores("mask", mask, torch.bool, q, k)
    bias = over_scores("bias", bias, "float", q, k)
    if relative_bias is not None:
        check_tensor("relative_bias", relative_bias, q, "float", (n_heads, max(n_queries + n_slots - 1, 0)))
    check_tensor("cache_lengths", cache_lengths, q, "integer", (n_batch,))
    check_probability("dropout_p", dropout_p)
    if isinstance(scale, Tensor) or isinstance(softcap, Tensor):
        raise TypeError("scale and softcap must be numbers; to learn a scale, multiply q by it")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, not {softcap}")
    ids = (None, None) if segment_ids is None else segment_ids_of(segment_ids, q, k, cache_lengths)
    left, right = band_of(causal, window, n_queries + n_slots)
    if top_left:
        shift = n_slots - n_queries
        left, right = None if left is None else left + shift, None if right is None else right - shift

    too_wide = q.shape[3] > MAX_HEAD_SIZE or v.shape[3] > MAX_HEAD_SIZE
    if not runs_kernels(q, f"a head size above {MAX_HEAD_SIZE} is not supported" if too_wide else None):
        return reference.attention(
            q,
            k,
            v,
            mask=mask,
            bias=bias,
            relative_bias=relative_bias,
            window=(left, right),
            segment_ids=segment_ids,
            cache_lengths=cache_lengths,
            scale=scale,
            softcap=softcap,
            dropout_p=dropout_p,
            return_lse=return_lse,
        )

    if bias is not None and bias.dtype is torch.float64:
        bias = bias.float()  # its tiles would not fit in shared memory
    differentiable = needs_grad(q, k, v, bias, relative_bias)
    if differentiable and packed is not None:
        q, k, v = q.detach(), k.detach(), v.detach()
    args: Any = (
        q,
        k,
        v,
        mask,
        bias,
        relative_bias,
        *ids,
        cache_lengths,
        dropout_seed(dropout_p, q),
        left,
        right,
        1 / math.sqrt(q.shape[3] or 1) if scale is None else float(scale),
        None if softcap is None else float(softcap),
        float(dropout_p),
    )
    if differentiable:
        out, lse = apply(_Attention, return_lse, packed, *args)
    else:
        out, _, lse = attention_forward(*args, keep_stats=False, return_lse=return_lse)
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

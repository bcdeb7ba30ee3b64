"""The naive twin of each op: same signature and meaning, plain PyTorch, every intermediate in memory.

Products run in the inputs' dtype; softmax, norms and the loss in at least float32. Arguments are not checked.
The kernels' path borrows no logic from here, since a fault in it would then pass every comparison.
"""

from collections.abc import Callable
from functools import partial, reduce

import torch
import torch.nn.functional as F
from torch import Tensor

Window = tuple[int | None, int | None]
SegmentIds = Tensor | tuple[Tensor, Tensor]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _query_positions(n_queries: int, n_slots: int, cache_lengths: Tensor | None, device: torch.device) -> Tensor:
    """[B or 1, L]: the queries are the last L of the keys in use."""
    n_keys = n_slots if cache_lengths is None else cache_lengths.long().clamp(0, n_slots)[:, None]
    return torch.arange(-n_queries, 0, device=device)[None] + n_keys


def _for_each_query_head(cached: Tensor, n_heads: int, cache_lengths: Tensor | None) -> Tensor:
    """K or V with its heads repeated, and zeros in the unused slots, which may hold NaN."""
    if cache_lengths is not None:
        slots = torch.arange(cached.shape[2], device=cached.device)
        cached = cached.masked_fill(slots[:, None] >= cache_lengths[:, None, None, None], 0)
    return cached if cached.shape[1] == n_heads else cached.repeat_interleave(n_heads // cached.shape[1], dim=1)


def attention_scores(
    q: Tensor,
    k: Tensor,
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
) -> Tensor:
    """[B, H, L, S], with −inf wherever a key is hidden."""
    n_queries, n_slots = q.shape[2], k.shape[2]
    k = _for_each_query_head(k, q.shape[1], cache_lengths)
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    # An unscaled product would overflow float16 early.
    scores = _widened((q * scale) @ k.mT) if q.dtype is torch.float16 else _widened(q @ k.mT) * scale
    keys = torch.arange(n_slots, device=q.device)
    positions = _query_positions(n_queries, n_slots, cache_lengths, q.device)
    offsets = keys - positions[:, None, :, None]

    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if relative_bias is not None:
        entries = (offsets[:, 0] + n_slots - 1).clamp(max=relative_bias.shape[1] - 1)
        scores = scores + relative_bias.to(scores.dtype)[:, entries].transpose(0, 1)
    if bias is not None:
        scores = scores + bias.to(scores.dtype)

    left, right = window or (None, None)
    conditions = [] if mask is None else [mask]
    if causal:
        conditions.append(offsets <= 0)
    if left is not None:
        conditions.append(offsets >= -left)
    if right is not None:
        conditions.append(offsets <= right)
    if cache_lengths is not None:
        conditions.append(keys < cache_lengths[:, None, None, None])
    if segment_ids is not None:
        if isinstance(segment_ids, Tensor):  # a query takes the id at its position
            segment_ids = segment_ids.gather(1, positions.clamp(min=0).expand(len(segment_ids), -1)), segment_ids
        query_ids, key_ids = segment_ids
        conditions.append(query_ids[:, None, :, None] == key_ids[:, None, None, :])
    return torch.where(reduce(torch.logical_and, conditions), scores, -torch.inf) if conditions else scores


def attention_weights(scores: Tensor) -> Tensor:
    """The softmax, except that a row with nothing visible gives zeros and takes no gradient."""
    empty = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


def _log_sum_exp(scores: Tensor) -> Tensor:
    empty = scores.isneginf().all(-1)
    scores = scores.masked_fill(empty[..., None], 0)
    # Without the shift, torch's gradient loses the count of keys in a row of finfo.min.
    shift = scores.detach().amax(-1) if scores.shape[-1] else scores.new_zeros(())
    return (shift + (scores - shift[..., None]).logsumexp(-1)).masked_fill(empty, -torch.inf)


def attention(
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
    scores = attention_scores(
        q,
        k,
        causal=causal,
        mask=mask,
        bias=bias,
        relative_bias=relative_bias,
        window=window,
        segment_ids=segment_ids,
        cache_lengths=cache_lengths,
        scale=scale,
        softcap=softcap,
    )
    weights = F.dropout(attention_weights(scores), dropout_p)
    out = weights.to(v.dtype) @ _for_each_query_head(v, q.shape[1], cache_lengths)
    return (out, _log_sum_exp(scores)) if return_lse else out


def _norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None,
    out_dtype: torch.dtype | None,
    centred: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    summed = x if residual is None else x + residual
    out = _widened(summed)
    if centred:
        out = out - out.mean(-1, keepdim=True)
    out = out * torch.rsqrt(out.square().mean(-1, keepdim=True) + eps)
    if weight is not None:
        out = out * weight
    if bias is not None:
        out = out + bias
    out = out.to(out_dtype or x.dtype)
    return out if residual is None else (out, summed)


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    return _norm(x, weight, bias, eps, residual, out_dtype, centred=True)


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    return _norm(x, weight, None, eps, residual, out_dtype, centred=False)


def feed_forward(
    x: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    *,
    activation: str = "gelu",
    w_gate: Tensor | None = None,
    b_gate: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    activate, up = ACTIVATIONS[activation], F.linear(x, w_up, b_up)
    hidden = activate(up) if w_gate is None else activate(F.linear(x, w_gate, b_gate)) * up
    return F.linear(F.dropout(hidden, dropout_p), w_down, b_down)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    logits = _widened(F.linear(hidden, weight, bias)).reshape(target.numel(), len(weight))
    loss = F.cross_entropy(logits, target.reshape(-1).long(), ignore_index=ignore_index, reduction=reduction)
    return loss.view(target.shape) if reduction == "none" else loss


def rotary(x: Tensor, turns: Tensor, n_rotated: int) -> Tensor:
    low, high = _widened(x[:, :, :n_rotated]).chunk(2, dim=-1)
    cos, sin = turns[:, :, None].unbind(-2)
    rotated = torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1)
    return torch.cat((rotated.to(x.dtype), x[:, :, n_rotated:]), dim=2)

"""Checks of attention's arguments, some of which also bring them to the form that the kernels take."""

from typing import Any

import torch
from torch import Tensor

from ..reference import SegmentIds, Window
from .checks import check_finite, check_probability, check_tensor


def check_heads(q: Tensor, k: Tensor, v: Tensor, same_batch: bool = True) -> None:
    check_tensor("q", q, q, "float")
    check_tensor("k", k, q, q.dtype)
    check_tensor("v", v, q, q.dtype)
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    if not len(q_shape) == len(k_shape) == len(v_shape) == 4:
        problem = "q, k and v must be 4-D, [batch, heads, length, head size]"
    elif k_shape[0] != v_shape[0] or (same_batch and q_shape[0] != k_shape[0]):
        problem = "q, k and v must have one batch size"
    elif q_shape[3] != k_shape[3]:
        problem = "q and k must have one head size"
    elif k_shape[1] != v_shape[1] or k_shape[2] != v_shape[2]:
        problem = "k and v must have the same number of heads and the same length"
    elif q_shape[1] != k_shape[1] and (k_shape[1] == 0 or q_shape[1] % k_shape[1]):
        problem = "the number of key heads must divide the number of query heads"
    else:
        return
    raise ValueError(f"{problem}; got shapes q {tuple(q_shape)}, k {tuple(k_shape)}, v {tuple(v_shape)}")


def over_scores(name: str, tensor: Tensor, dtype: torch.dtype | str, q: Tensor, n_slots: int) -> Tensor:
    """A mask or bias, checked and made 4-D."""
    check_tensor(name, tensor, q, dtype)
    scores = (*q.shape[:3], n_slots)
    padded = tensor if tensor.dim() >= 4 else tensor[(None,) * (4 - tensor.dim())]
    if padded.dim() > 4 or any(size != 1 and size != full for size, full in zip(padded.shape, scores, strict=True)):
        raise ValueError(f"{name} of shape {tuple(tensor.shape)} does not broadcast to [B, H, L, S] = {scores}")
    return padded


def check_per_head(
    q: Tensor,
    relative_bias: Tensor | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    n_sequences: int,
    n_slots: int | None,
) -> None:
    """`n_slots` is None for a ragged batch."""
    _, n_heads, n_queries, _ = q.shape
    check_tensor("sinks", sinks, q, "float", (n_heads,))
    shape: Any = None if n_slots is None else (n_heads, max(n_queries + n_slots - 1, 0))
    check_tensor("relative_bias", relative_bias, q, "float", shape)
    if relative_bias is not None and n_slots is None:
        shape = tuple(relative_bias.shape)
        if len(shape) != 2 or shape[0] != n_heads or shape[1] % 2 == 0:
            raise ValueError(f"with cu_seqlens, relative_bias must have shape ({n_heads}, 2 × reach + 1), not {shape}")
    if alibi_slopes is not None:
        check_tensor("alibi_slopes", alibi_slopes, q, "float")
        if alibi_slopes.shape != (n_heads,) and alibi_slopes.shape != (n_sequences, n_heads):
            shapes = f"({n_heads},) or ({n_sequences}, {n_heads}), not {tuple(alibi_slopes.shape)}"
            raise ValueError(f"alibi_slopes must have shape {shapes}")
        if alibi_slopes.requires_grad and torch.is_grad_enabled():
            raise ValueError("alibi_slopes get no gradient: detach them, or learn them through relative_bias")


def check_numbers(scale: float | None, softcap: float | None, dropout_p: float) -> None:
    check_probability("dropout_p", dropout_p)
    if isinstance(scale, Tensor) or isinstance(softcap, Tensor):
        raise TypeError("scale and softcap must be numbers; to learn a scale, multiply q by it")
    check_finite("softcap", softcap, positive=True)


def segment_ids_of(
    segment_ids: SegmentIds,
    q: Tensor,
    key_shape: tuple[int, int],
    cache_lengths: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The queries' ids and the keys', checked."""
    n_queries, n_slots = q.shape[2], key_shape[1]
    if not isinstance(segment_ids, Tensor):
        if len(segment_ids) != 2:
            raise ValueError("segment_ids must be one tensor or a pair: (query ids, key ids)")
        check_tensor("the queries' segment_ids", segment_ids[0], q, "integer", (q.shape[0], n_queries))
        check_tensor("the keys' segment_ids", segment_ids[1], q, "integer", key_shape)
        return segment_ids[0], segment_ids[1]
    check_tensor("segment_ids", segment_ids, q, "integer", key_shape)
    if cu_seqlens_q is not None and (
        cu_seqlens_q is not cu_seqlens_k or cache_lengths is not None or n_queries != n_slots
    ):
        raise ValueError("where ragged queries and keys differ, segment_ids must be a pair: (query ids, key ids)")
    if n_queries > n_slots:
        raise ValueError("with more queries than keys, segment_ids must be a pair: (query ids, key ids)")
    if cache_lengths is None:
        return segment_ids[:, n_slots - n_queries :], segment_ids
    first = cache_lengths.long().clamp(0, n_slots)[:, None] - n_queries
    return segment_ids.gather(1, (first + torch.arange(n_queries, device=q.device)).clamp(min=0)), segment_ids


def band_of(causal: bool, window: Window | None, reach: int) -> Window:
    """Causality and the window as one band. A side wider than `reach` hides nothing, and could overflow."""
    if window is None:
        return None, 0 if causal else None
    is_pair = isinstance(window, (tuple, list)) and len(window) == 2
    if not is_pair or not all(side is None or (isinstance(side, (int, torch.SymInt)) and side >= 0) for side in window):
        raise ValueError(f"window must be (left, right), each None or an integer of at least 0, not {window}")
    left, right = (None if side is None else min(side, reach) for side in window)
    return left, 0 if causal else right

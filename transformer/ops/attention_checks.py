"""Checks of attention's arguments, some of which also bring them to the form that the kernels take."""

import torch
from torch import Tensor

from ..reference import SegmentIds, Window
from .checks import check_tensor


def check_heads(q: Tensor, k: Tensor, v: Tensor) -> None:
    check_tensor("q", q, q, "float")
    check_tensor("k", k, q, q.dtype)
    check_tensor("v", v, q, q.dtype)
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    if not len(q_shape) == len(k_shape) == len(v_shape) == 4:
        problem = "q, k and v must be 4-D, [batch, heads, length, head size]"
    elif not q_shape[0] == k_shape[0] == v_shape[0]:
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


def over_scores(name: str, tensor: Tensor, dtype: torch.dtype | str, q: Tensor, k: Tensor) -> Tensor:
    """A mask or bias, checked and made 4-D."""
    check_tensor(name, tensor, q, dtype)
    scores = (*q.shape[:3], k.shape[2])
    padded = tensor if tensor.dim() >= 4 else tensor[(None,) * (4 - tensor.dim())]
    if padded.dim() > 4 or any(size != 1 and size != full for size, full in zip(padded.shape, scores, strict=True)):
        raise ValueError(f"{name} of shape {tuple(tensor.shape)} does not broadcast to [B, H, L, S] = {scores}")
    return padded


def segment_ids_of(
    segment_ids: SegmentIds, q: Tensor, k: Tensor, cache_lengths: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The queries' ids and the keys', checked."""
    n_batch, n_queries, n_slots = q.shape[0], q.shape[2], k.shape[2]
    if not isinstance(segment_ids, Tensor):
        if len(segment_ids) != 2:
            raise ValueError("segment_ids must be one tensor or a pair: (query ids, key ids)")
        check_tensor("the queries' segment_ids", segment_ids[0], q, "integer", (n_batch, n_queries))
        check_tensor("the keys' segment_ids", segment_ids[1], q, "integer", (n_batch, n_slots))
        return segment_ids[0], segment_ids[1]
    check_tensor("segment_ids", segment_ids, q, "integer", (n_batch, n_slots))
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

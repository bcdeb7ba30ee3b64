"""Eager attention's result for padded queries that see no key. A loss on the next token, or a convolution, reads it.

Eager adds finfo.min to all of such a row's scores, which rounds them away. So the row is the mean of V, though its
scores still take a gradient.
"""

from typing import Any

import torch
from torch import Tensor

from ...ops.attention import general_attention


def with_blind_rows(out: Tensor, blind: Tensor, q: Tensor, k: Tensor, v: Tensor, scores: dict[str, Any]) -> Tensor:
    """`out` is [B, L, H, Dv], and zero in the rows that are `blind`, [B, 1, L, 1]."""
    trains = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad)
    if trains and (scores["softcap"] or scores["bias"] is not None):
        # The gradient has no closed form, so these rows alone visit every key.
        lowest = q.new_full((), torch.finfo(torch.float32).min, dtype=torch.float32)
        ids = blind[:, 0, :, 0].int(), k.new_ones((len(k), k.shape[2]), dtype=torch.int32)
        scores = {**scores, "bias": lowest if scores["bias"] is None else scores["bias"].float() + lowest}
        return out + general_attention(q, k, v, segment_ids=ids, **scores).transpose(1, 2)

    mean = v.mean(2, keepdim=True)
    rows = mean[:, :, None]  # [B, Hkv, group, L, Dv], broadcast
    if trains and out.dtype is not torch.float16:  # in which the scores are not rounded away, and these could overflow
        # Under equal weights the scores' gradient is linear attention's, which is linear in the length.
        scale = (scores["scale"] or q.shape[3] ** -0.5) / k.shape[2]
        linear = q.unflatten(1, (k.shape[1], -1)) @ (k.mT @ (v - mean).detach() * scale)[:, :, None]
        rows = rows + (linear - linear.detach())
    grouped = out.unflatten(2, (k.shape[1], -1))
    return torch.where(blind[:, 0, :, :, None, None], rows.permute(0, 3, 1, 2, 4).to(out.dtype), grouped).flatten(2, 3)

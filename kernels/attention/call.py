"""Every argument of one attention call, by name. Unlike its neighbours, this module does not import Triton."""

from typing import NamedTuple

from torch import Tensor


class AttentionCall(NamedTuple):
    """`mask` and `bias` are 4-D. Key j is in the band if p − left ≤ j ≤ p + right; either may be negative."""

    q: Tensor
    k: Tensor
    v: Tensor
    qkv: Tensor | None  # [B, H + 2·Hkv, L, D], if the three were split from it. It then takes their gradients.
    mask: Tensor | None
    bias: Tensor | None
    relative_bias: Tensor | None
    query_ids: Tensor | None
    key_ids: Tensor | None
    cache_lengths: Tensor | None
    seed: Tensor | None
    left: int | None
    right: int | None
    scale: float
    softcap: float | None
    dropout_p: float
    return_lse: bool

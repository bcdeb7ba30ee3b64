"""Routing torch.nn.functional.scaled_dot_product_attention to ours, for code that calls it itself."""

import threading
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..nn.fusing import is_ordinary
from ..ops.attention import attends_on_kernels
from . import sdpa

_lock = threading.Lock()
_in_force: set["SdpaPatch"] = set()
_replaced = F.scaled_dot_product_attention


def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    """What the kernels cannot take stays with torch: its CPU kernel beats our reference, and it knows DTensors."""
    is_ours = all(is_ordinary(x) or x.is_nested for x in (query, key, value))
    is_ours = is_ours and attends_on_kernels(query, max(query.size(-1), value.size(-1)))
    # A CausalBias no longer knows torch's own function, which it looks up by this name.
    is_ours = is_ours or hasattr(attn_mask, "variant")
    attend: Any = sdpa.scaled_dot_product_attention if is_ours else torch._C._nn.scaled_dot_product_attention
    return attend(query, key, value, attn_mask, *args, **kwargs)


class SdpaPatch:
    def undo(self) -> None:
        """torch's function comes back when every patch has been undone, in any order."""
        with _lock:
            _in_force.discard(self)
            if not _in_force and F.scaled_dot_product_attention is scaled_dot_product_attention:
                F.scaled_dot_product_attention = _replaced

    def __enter__(self) -> "SdpaPatch":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch_sdpa() -> SdpaPatch:
    """Route F.scaled_dot_product_attention to ours, in every thread, until `undo()` or the end of a `with` block."""
    global _replaced
    with _lock:
        if not _in_force and F.scaled_dot_product_attention is not scaled_dot_product_attention:
            _replaced, F.scaled_dot_product_attention = F.scaled_dot_product_attention, scaled_dot_product_attention
        _in_force.add(patch := SdpaPatch())
    return patch

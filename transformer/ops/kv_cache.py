"""Appending to a KV cache in place, with rotary positions, in one launch."""

import torch
from torch import Tensor

from .. import reference
from ..kernels.attention.call import CacheUpdate
from .backends import runs_kernels
from .launching import Launcher, filled_by


def _launcher() -> Launcher:
    from ..kernels.attention.cache_update import update_cache

    return update_cache


@filled_by(_launcher)
def attention_cache_update(update: CacheUpdate) -> tuple[Tensor, Tensor]:
    n_batch, n_heads, n_queries, size = update.q.shape
    rotated_q = update.q.new_empty((n_batch, 0 if update.cos is None else n_queries, n_heads, size)).transpose(1, 2)
    return rotated_q, update.q.new_empty(n_batch, dtype=torch.int32)


def update_cache(update: CacheUpdate) -> tuple[Tensor, Tensor]:
    """Returns q, rotated, and the cache's new lengths. The caller has checked the arguments, and wants no gradient."""
    if not runs_kernels(update.q):
        return reference.update_cache(*update)
    rotated_q, lengths = attention_cache_update(update)
    return update.q if update.cos is None else rotated_q, lengths

"""Gluon under the names that we use. Its interface moves between releases, and the differences stay in this file."""

from triton.experimental.gluon import jit
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # its name in Triton 3.6

__all__ = [
    "TensorDescriptor", "fence_async_shared", "gl", "jit", "mbarrier", "tma_load", "warpgroup_mma",
    "warpgroup_mma_wait",
]

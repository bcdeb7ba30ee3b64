"""The naive twin of each op: same signature and meaning, plain PyTorch, every intermediate in memory.

Products run in the inputs' dtype; softmax, norms and the loss in at least float32. Arguments are not checked.
The kernels' path borrows no logic from here, since a fault in it would then pass every comparison.
"""

from .attend import SegmentIds, Window, attention, attention_scores, attention_weights, general_attention
from .layers import (
    ACTIVATIONS,
    cross_entropy,
    feed_forward,
    gated_activation,
    layer_norm,
    linear_cross_entropy,
    rms_norm,
    rotary,
)
from .sequences import CuSeqlens, update_cache

__all__ = [
    "ACTIVATIONS",
    "CuSeqlens",
    "SegmentIds",
    "Window",
    "attention",
    "attention_scores",
    "attention_weights",
    "cross_entropy",
    "feed_forward",
    "gated_activation",
    "general_attention",
    "layer_norm",
    "linear_cross_entropy",
    "rms_norm",
    "rotary",
    "update_cache",
]

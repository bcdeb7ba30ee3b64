"""Fused Triton kernels for attention, norms, feed-forward networks and the loss, and transformers built on them.

Importing this package does not import Triton, so a program can still set TRITON_INTERPRET afterwards.
"""

from . import flash_attn, huggingface, reference
from .checkpoints.loading import load
from .checkpoints.tokenizer import load_tokenizer
from .dropin.multihead import MultiheadAttention
from .dropin.patching import patch_sdpa
from .dropin.sdpa import scaled_dot_product_attention
from .dropin.swap import swap
from .nn.config import Config, RotaryScaling
from .nn.norm import LayerNorm, RMSNorm
from .nn.stacks import Decoder, Encoder, EncoderDecoder
from .ops.attention import attention
from .ops.backends import backend
from .ops.block_mask import prepare_mask
from .ops.cross_entropy import linear_cross_entropy
from .ops.feed_forward import feed_forward
from .ops.norm import layer_norm, rms_norm
from .storage import CheckpointError

__all__ = [
    "CheckpointError",
    "Config",
    "Decoder",
    "Encoder",
    "EncoderDecoder",
    "LayerNorm",
    "MultiheadAttention",
    "RMSNorm",
    "RotaryScaling",
    "attention",
    "backend",
    "feed_forward",
    "flash_attn",
    "huggingface",
    "layer_norm",
    "linear_cross_entropy",
    "load",
    "load_tokenizer",
    "patch_sdpa",
    "prepare_mask",
    "reference",
    "rms_norm",
    "scaled_dot_product_attention",
    "swap",
]

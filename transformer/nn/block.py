"""The one block that every stack is made of."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.normed_projection import NormedProjection, normed_projection
from ..ops.tensors import autocast_dtype
from .attention import CrossAttention, SelfAttention
from .config import Config
from .context import Context
from .feed_forward import plain_linear, run_feed_forward
from .fusing import is_hooked, is_plain
from .norm import LayerNorm, RMSNorm


class FeedForward(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.activation, self.dropout = config.activation, config.ffn_dropout
        hidden = config.ffn_width or 4 * config.width
        self.up = nn.Linear(config.width, hidden, config.ffn_bias)
        self.gate = nn.Linear(config.width, hidden, config.ffn_bias) if config.gated else None
        self.down = nn.Linear(hidden, config.width, config.ffn_bias)

    def first_stage(self) -> tuple[nn.Module, nn.Module | None, str]:
        return self.up, self.gate, self.activation

    def second_stage(self, hidden: Tensor, context: Context) -> Tensor:
        return self.down(hidden)

    def forward(self, x: Tensor, context: Context | None = None) -> Tensor:
        dropout = self.dropout if self.training and (context is None or context.may_drop) else 0.0
        return run_feed_forward(x, self.up, self.down, self.gate, self.activation, dropout)


def make_norm(config: Config) -> nn.Module:
    if config.norm == "rms":
        return RMSNorm(config.width, config.norm_eps, config.norm_gain)
    return LayerNorm(config.width, config.norm_eps, config.norm_gain, config.norm_bias)


def add_and_norm(norm: nn.Module, x: Tensor, residual: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return (norm(x, None, dtype), x) if residual is None else norm(x, residual, dtype)


def _fused_start(norm: Any, layer: Any, x: Tensor, residual: Tensor | None) -> NormedProjection | None:
    """A step's norm and first projection as one call, if no hook or adapter needs them apart."""
    is_centred = is_plain(norm, LayerNorm)
    if type(layer) not in (SelfAttention, CrossAttention, FeedForward) or is_hooked(layer):
        return None
    up, gate, activation = layer.first_stage()
    ups, gates = plain_linear(up), (None, None) if gate is None else plain_linear(gate)
    if ups is None or gates is None or not (is_centred or is_plain(norm, RMSNorm)) or norm.eps is None:
        return None
    tensors = x, residual, norm.weight, norm.bias if is_centred else None, ups[0], ups[1], gates[0], gates[1]
    call = NormedProjection(*tensors, float(norm.eps), is_centred, activation)
    return call if call.suits_kernel() else None


class Block(nn.Module):
    """Self-attention, cross-attention if it has a memory to read, and a feed-forward network.

    The stream travels as (x, residual), whose sum it is: with pre-norm, a block's last addition is left to the
    next norm, which fuses it. Under autocast the residual stays float32.
    """

    def __init__(self, config: Config, causal: bool, reads_memory: bool = False, window: int | None = None) -> None:
        super().__init__()
        self.pre_norm, self.dropout = config.pre_norm, config.dropout
        self.attention_norm, self.attention = make_norm(config), SelfAttention(config, causal, window)
        self.cross_norm = make_norm(config) if reads_memory else None
        self.cross_attention = CrossAttention(config) if reads_memory else None
        self.ffn_norm, self.ffn = make_norm(config), FeedForward(config)

    def forward(self, x: Tensor, residual: Tensor | None, context: Context) -> tuple[Tensor, Tensor | None]:
        x, residual = self._sublayer(self.attention_norm, self.attention, x, residual, context)
        if self.cross_norm is not None and self.cross_attention is not None:
            x, residual = self._sublayer(self.cross_norm, self.cross_attention, x, residual, context)
        return self._sublayer(self.ffn_norm, self.ffn, x, residual, context)

    def _sublayer(
        self, norm: nn.Module, layer: Any, x: Tensor, residual: Tensor | None, context: Context
    ) -> tuple[Tensor, Tensor | None]:
        if self.pre_norm and context.is_step and (call := _fused_start(norm, layer, x, residual)) is not None:
            projected, summed = normed_projection(call)
            return layer.second_stage(projected, context), x if summed is None else summed
        if self.pre_norm:
            x, residual = add_and_norm(norm, x, residual, autocast_dtype(x) or x.dtype)
        branch = layer(x, context)
        if self.training and self.dropout:
            branch = F.dropout(branch, self.dropout)
        return (branch, residual) if self.pre_norm else (norm(branch, x, x.dtype)[0], None)

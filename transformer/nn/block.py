"""The one block that every stack is made of."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import reference
from ..ops.attention import general_attention
from ..ops.rotary import rotary
from ..ops.tensors import autocast_dtype
from ..reference import CuSeqlens
from .cache import KVCache
from .config import Config
from .feed_forward import run_feed_forward
from .norm import LayerNorm, RMSNorm


class Context:
    """What all the blocks share in one pass.

    Not a dataclass or tuple, because FSDP would then cast the float32 position tables in it to half precision.
    """

    cu_seqlens: Tensor | None = None
    segment_ids: Tensor | None = None
    cos_sin: Tensor | None = None
    relative_bias: Tensor | None = None

    memory: Tensor | None = None  # the encoder's output
    # Under padding, one of these tells which keys of the memory belong to which queries.
    memory_cu_seqlens: tuple[Tensor, Tensor] | None = None
    memory_ids: tuple[Tensor, Tensor] | None = None

    # New keys go to these rows and slots of the cache. In a decoding step the keys are then read from it.
    cache: KVCache | None = None
    memory_cache: KVCache | None = None
    rows: Tensor
    slots: Tensor
    is_step = False
    n_slots: int  # how many of the cache's slots a step reads

    may_drop = True  # generation turns dropout off here, and leaves the modules' modes alone

    attentions: list[Tensor] | None = None  # collects each attention's weights, in order


def _heads_first(heads: Tensor, is_ragged: bool) -> Tensor:
    return (heads.flatten(0, 1)[None] if is_ragged else heads).transpose(1, 2)


class _Attention(nn.Module):
    out: nn.Linear

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config

    def _projection(self, n_heads: int) -> nn.Linear:
        return nn.Linear(self.config.width, n_heads * self.config.size_of_head, self.config.attention_bias)

    def _add_output_projection(self) -> None:
        config = self.config
        self.out = nn.Linear(config.n_heads * config.size_of_head, config.width, config.attention_bias)

    def _heads(self, projected: Tensor) -> Tensor:
        return projected.unflatten(-1, (projected.shape[-1] // self.config.size_of_head, self.config.size_of_head))

    def _attend(
        self,
        x: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        context: Context,
        qkv: Tensor | None = None,
        cu_seqlens: CuSeqlens | None = None,
        **options: Any,
    ) -> Tensor:
        """The result has the shape of `x`."""
        options["scale"] = self.config.attention_scale
        if context.attentions is not None:
            context.attentions.append(
                reference.attention_weights(reference.attention_scores(q, k, **options)).to(q.dtype)
            )
        dropout_p = self.config.attention_dropout if self.training and context.may_drop else 0.0
        heads = general_attention(q, k, v, qkv=qkv, cu_seqlens=cu_seqlens, dropout_p=dropout_p, **options)
        return self.out(heads.transpose(1, 2).reshape(*x.shape[:2], self.config.n_heads * q.shape[3]))


class SelfAttention(_Attention):
    def __init__(self, config: Config, causal: bool) -> None:
        super().__init__(config)
        self.causal = causal
        self.window = None if config.window is None else (config.window - 1, config.window - 1)
        self.qkv = self._projection(config.n_heads + 2 * config.key_heads)
        self._add_output_projection()

    def forward(self, x: Tensor, context: Context) -> Tensor:
        n_heads, key_heads = self.config.n_heads, self.config.key_heads
        qkv = self._heads(self.qkv(x))  # [B, T, H + 2·Hkv, D]
        if context.cos_sin is not None:
            cos, sin = context.cos_sin.unbind(2)
            qkv = rotary(qkv, cos, sin, n_heads + key_heads)
        fused = _heads_first(qkv, context.cu_seqlens is not None)
        q, k, v = fused.split((n_heads, key_heads, key_heads), dim=1)
        lengths = None
        if context.cache is not None:
            context.cache.write(self, context.rows, context.slots, qkv[:, :, n_heads:])
            if context.is_step:
                (k, v), lengths = context.cache.read(self, context.n_slots), context.cache.lengths
        return self._attend(
            x,
            q,
            k,
            v,
            context,
            None if context.is_step else fused,
            context.cu_seqlens,
            causal=self.causal,
            window=self.window,
            relative_bias=context.relative_bias,
            segment_ids=context.segment_ids,
            cache_lengths=lengths,
        )


class CrossAttention(_Attention):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.q, self.kv = self._projection(config.n_heads), self._projection(2 * config.key_heads)
        self._add_output_projection()

    def keys_values(self, memory: Tensor) -> Tensor:
        return self._heads(self.kv(memory))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        cu_seqlens = context.memory_cu_seqlens
        if context.memory_cache is not None:
            (k, v), lengths = context.memory_cache.read(self), context.memory_cache.lengths
        else:
            assert context.memory is not None
            k, v = _heads_first(self.keys_values(context.memory), cu_seqlens is not None).chunk(2, dim=1)
            lengths = None
        q = _heads_first(self._heads(self.q(x)), cu_seqlens is not None)
        return self._attend(
            x, q, k, v, context, None, cu_seqlens, segment_ids=context.memory_ids, cache_lengths=lengths
        )


class FeedForward(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.activation, self.dropout = config.activation, config.ffn_dropout
        hidden = config.ffn_width or 4 * config.width
        self.up = nn.Linear(config.width, hidden, config.ffn_bias)
        self.gate = nn.Linear(config.width, hidden, config.ffn_bias) if config.gated else None
        self.down = nn.Linear(hidden, config.width, config.ffn_bias)

    def forward(self, x: Tensor, context: Context | None = None) -> Tensor:
        dropout = self.dropout if self.training and (context is None or context.may_drop) else 0.0
        return run_feed_forward(x, self.up, self.down, self.gate, self.activation, dropout)


def make_norm(config: Config) -> nn.Module:
    if config.norm == "rms":
        return RMSNorm(config.width, config.norm_eps, config.norm_gain)
    return LayerNorm(config.width, config.norm_eps, config.norm_gain, config.norm_bias)


def add_and_norm(norm: nn.Module, x: Tensor, residual: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return (norm(x, None, dtype), x) if residual is None else norm(x, residual, dtype)


class Block(nn.Module):
    """Self-attention, cross-attention if it has a memory to read, and a feed-forward network.

    The stream travels as (x, residual), whose sum it is: with pre-norm, a block's last addition is left to the
    next norm, which fuses it. Under autocast the residual stays float32.
    """

    def __init__(self, config: Config, causal: bool, reads_memory: bool = False) -> None:
        super().__init__()
        self.pre_norm, self.dropout = config.pre_norm, config.dropout
        self.attention_norm, self.attention = make_norm(config), SelfAttention(config, causal)
        self.cross_norm = make_norm(config) if reads_memory else None
        self.cross_attention = CrossAttention(config) if reads_memory else None
        self.ffn_norm, self.ffn = make_norm(config), FeedForward(config)

    def forward(self, x: Tensor, residual: Tensor | None, context: Context) -> tuple[Tensor, Tensor | None]:
        x, residual = self._sublayer(self.attention_norm, self.attention, x, residual, context)
        if self.cross_norm is not None and self.cross_attention is not None:
            x, residual = self._sublayer(self.cross_norm, self.cross_attention, x, residual, context)
        return self._sublayer(self.ffn_norm, self.ffn, x, residual, context)

    def _sublayer(
        self, norm: nn.Module, layer: nn.Module, x: Tensor, residual: Tensor | None, context: Context
    ) -> tuple[Tensor, Tensor | None]:
        if self.pre_norm:
            x, residual = add_and_norm(norm, x, residual, autocast_dtype(x) or x.dtype)
        branch = layer(x, context)
        if self.training and self.dropout:
            branch = F.dropout(branch, self.dropout)
        return (branch, residual) if self.pre_norm else (norm(branch, x, x.dtype)[0], None)

"""A block's self-attention and cross-attention."""

from typing import Any

from torch import Tensor, nn

from .. import reference
from ..kernels.attention.call import CacheUpdate
from ..ops.attention import general_attention
from ..ops.kv_cache import update_cache
from ..ops.rotary import rotary
from ..reference import CuSeqlens
from .config import Config
from .context import Context
from .fusing import is_plain
from .norm import RMSNorm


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
        self.out = nn.Linear(config.n_heads * config.size_of_head, config.width, config.output_has_bias)

    def _heads(self, projected: Tensor) -> Tensor:
        return projected.unflatten(-1, (projected.shape[-1] // self.config.size_of_head, self.config.size_of_head))

    def _attend(
        self,
        shape: tuple[int, ...],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        context: Context,
        qkv: Tensor | None = None,
        cu_seqlens: CuSeqlens | None = None,
        **options: Any,
    ) -> Tensor:
        """The result starts with the two axes that `shape` does."""
        options["scale"] = self.config.attention_scale
        if context.attentions is not None:
            context.attentions.append(
                reference.attention_weights(reference.attention_scores(q, k, **options)).to(q.dtype)
            )
        dropout_p = self.config.attention_dropout if self.training and context.may_drop else 0.0
        heads = general_attention(q, k, v, qkv=qkv, cu_seqlens=cu_seqlens, dropout_p=dropout_p, **options)
        return self.out(heads.transpose(1, 2).reshape(*shape[:2], self.config.n_heads * q.shape[3]))


class SelfAttention(_Attention):
    def __init__(self, config: Config, causal: bool, window: int | None) -> None:
        super().__init__(config)
        self.causal, self.window = causal, None if window is None else (window - 1, window - 1)
        self.qkv = self._projection(config.n_heads + 2 * config.key_heads)
        self.q_norm, self.k_norm = (
            RMSNorm(config.size_of_head, config.norm_eps) if config.qk_norm else None for _ in range(2)
        )
        self._add_output_projection()

    def first_stage(self) -> tuple[nn.Module, None, None]:
        return self.qkv, None, None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.second_stage(self.qkv(x), context)

    def second_stage(self, projected: Tensor, context: Context) -> Tensor:
        qkv, fused, lengths = self._heads(projected), None, None  # [B, T, H + 2·Hkv, D]
        if context.is_step:
            q, k, v, lengths = self._through_cache(qkv, context)
        else:
            q, k, v, fused = self._prepared(qkv, context)
        options: dict[str, Any] = {"causal": self.causal, "window": self.window, "relative_bias": context.relative_bias}
        options |= {"segment_ids": context.segment_ids, "cache_lengths": lengths}
        return self._attend(qkv.shape, q, k, v, context, fused, context.cu_seqlens, **options)

    def _split(self, qkv: Tensor, axis: int) -> Any:
        return qkv.split((self.config.n_heads, self.config.key_heads, self.config.key_heads), axis)

    def _prepared(self, qkv: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """q, k and v, heads first, and the one tensor that they are parts of, if they still are."""

        def rotated(x: Tensor, n_heads: int) -> Tensor:
            cos_sin = context.cos_sin
            return x if cos_sin is None else rotary(x, cos_sin[:, :, 0], cos_sin[:, :, 1], n_heads)

        is_ragged, fused = context.cu_seqlens is not None, None
        if self.q_norm is None or self.k_norm is None:
            fused = _heads_first(rotated(qkv, self.config.n_heads + self.config.key_heads), is_ragged)
            q, k, v = self._split(fused, 1)
        else:
            q, k, v = self._split(qkv, 2)
            q, k = (rotated(norm(x, None, x.dtype), x.shape[2]) for norm, x in ((self.q_norm, q), (self.k_norm, k)))
            q, k, v = (_heads_first(x, is_ragged) for x in (q, k, v))
        if context.cache is not None:
            context.cache.write(self, context.rows, context.slots, k, v)
        return q, k, v, fused

    def _through_cache(self, qkv: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """One launch normalises, rotates and appends. Returns q, all the keys and values, and their numbers."""
        assert context.cache is not None
        gains: tuple[Any, ...] = ()
        (q, k, v), cos, sin = self._split(qkv.transpose(1, 2), 1), None, None
        if context.cos_sin is not None:
            cos, sin = context.cos_sin[..., : q.shape[3] // 2].unbind(1)
        if self.q_norm is not None and self.k_norm is not None:
            norms = self.q_norm, self.k_norm
            if cos is not None and all(is_plain(each, RMSNorm) and each.eps == self.config.norm_eps for each in norms):
                gains = self.q_norm.weight, self.k_norm.weight, self.config.norm_eps
            else:
                q, k = (
                    norm(x.transpose(1, 2), None, x.dtype).transpose(1, 2)
                    for norm, x in ((self.q_norm, q), (self.k_norm, k))
                )
        k_cache, v_cache = context.cache.buffers_for(self, k)
        q, lengths = update_cache(
            CacheUpdate(q, k, v, k_cache, v_cache, cos, sin, context.cache.lengths, None, None, False, True, *gains)
        )
        return q, *context.cache.read(self, context.n_slots), lengths


class CrossAttention(_Attention):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.q, self.kv = self._projection(config.n_heads), self._projection(2 * config.key_heads)
        self._add_output_projection()

    def keys_values(self, memory: Tensor) -> Tensor:
        return self._heads(self.kv(memory))

    def first_stage(self) -> tuple[nn.Module, None, None]:
        return self.q, None, None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.second_stage(self.q(x), context)

    def second_stage(self, projected: Tensor, context: Context) -> Tensor:
        cu_seqlens = context.memory_cu_seqlens
        if context.memory_cache is not None:
            (k, v), lengths = context.memory_cache.read(self), context.memory_cache.lengths
        else:
            assert context.memory is not None
            k, v = _heads_first(self.keys_values(context.memory), cu_seqlens is not None).chunk(2, dim=1)
            lengths = None
        q = _heads_first(self._heads(projected), cu_seqlens is not None)
        return self._attend(
            projected.shape, q, k, v, context, None, cu_seqlens, segment_ids=context.memory_ids, cache_lengths=lengths
        )

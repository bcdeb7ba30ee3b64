"""torch.nn.MultiheadAttention on the kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import reference
from ..nn.tracing import Untraceable
from ..ops.attention import general_attention
from ..ops.block_mask import inverted


def _check_mask(name: str, mask: Tensor, *shapes: tuple[int, ...]) -> None:
    if mask.dtype is not torch.bool and not mask.is_floating_point():
        raise TypeError(f"{name} must be bool or floating-point, not {mask.dtype}")
    if tuple(mask.shape) not in shapes:
        raise ValueError(f"{name} must have shape {' or '.join(map(str, shapes))}, not {tuple(mask.shape)}")


def _as_options(masks: list[Tensor]) -> dict[str, Any]:
    """torch's masks, in which True blocks, as a `mask` and a `bias`, so that neither grows to the other's shape."""
    blocking = [mask for mask in masks if mask.dtype is torch.bool]
    additive = [mask for mask in masks if mask.dtype is not torch.bool]
    if len(blocking) == 2:
        additive.append(torch.where(blocking.pop(), -torch.inf, 0.0))
    return {
        "mask": inverted(blocking[0]) if blocking else None,
        "bias": sum(additive[1:], additive[0]) if additive else None,
    }


class MultiheadAttention(Untraceable, nn.MultiheadAttention):
    """torch's constructor, initialisation, state_dict and call.

    Pass `need_weights=False` to run the kernels. With torch's default of True the weights must exist anyway, so
    that call takes the naive path, as torch's does.
    """

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        width, weight, bias = self.embed_dim, self.in_proj_weight, self.in_proj_bias
        if weight is not None and key is value:
            weights = weight.split((width, 2 * width))
            biases = (None, None) if bias is None else bias.split((width, 2 * width))
            return F.linear(query, weights[0], biases[0]), *F.linear(key, weights[1], biases[1]).chunk(2, dim=-1)
        separate = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight) if weight is None else weight.chunk(3)
        each = zip((query, key, value), separate, (None,) * 3 if bias is None else bias.chunk(3), strict=True)
        return tuple(F.linear(*arguments) for arguments in each)

    def _split_heads(self, x: Tensor) -> Tensor:
        heads = x.unflatten(-1, (x.shape[-1] // self.head_dim, self.head_dim))
        if x.dim() == 2:
            return heads.transpose(0, 1)[None]
        return heads.transpose(1, 2) if self.batch_first else heads.permute(1, 2, 0, 3)

    def _with_extra_slots(self, heads: Tensor, learned: Tensor | None) -> Tensor:
        shape = (len(heads), self.num_heads, 1, self.head_dim)
        extras = [] if learned is None else [learned.view(shape[1:]).expand(shape).to(heads.dtype)]
        if self.add_zero_attn:
            extras.append(heads.new_zeros(shape))
        return torch.cat((heads, *extras), dim=2) if extras else heads

    def _torch_may_fuse(self, query: Tensor) -> bool:
        """Whether torch's fast path for inference, which reads the mask, might take this call."""
        trains = self.training or (torch.is_grad_enabled() and any(each.requires_grad for each in self.parameters()))
        return self.batch_first and query.dim() == 3 and not trains

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        self.refuse_proxy(query)
        if query.is_nested:
            rest = (key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal)
            return super().forward(query, key, value, *rest)
        if query.dim() not in (2, 3) or not query.dim() == key.dim() == value.dim():
            raise ValueError(
                f"query, key and value must be all 2-D or all 3-D, not {[tuple(x.shape) for x in (query, key, value)]}"
            )
        batched = query.dim() == 3
        fused = None
        if self.in_proj_weight is not None and query is key and key is value:
            fused = self._split_heads(F.linear(query, self.in_proj_weight, self.in_proj_bias))
        q, k, v = map(self._split_heads, self._project(query, key, value)) if fused is None else fused.chunk(3, dim=1)
        n_batch, n_heads, n_queries, _ = q.shape
        n_keys = k.shape[2]
        k, v = self._with_extra_slots(k, self.bias_k), self._with_extra_slots(v, self.bias_v)
        n_extra = k.shape[2] - n_keys

        # is_causal is a hint that attn_mask is causal, which torch takes only on its way to SDPA with no other mask.
        reads_mask = need_weights or key_padding_mask is not None or self._torch_may_fuse(query)
        causal = bool(is_causal) and (attn_mask is None or not reads_mask)
        masks = []
        if attn_mask is not None:
            _check_mask("attn_mask", attn_mask, (n_queries, n_keys), (n_batch * n_heads, n_queries, n_keys))
            if not causal:
                masks.append(attn_mask if attn_mask.dim() == 2 else attn_mask.unflatten(0, (n_batch, n_heads)))
        if key_padding_mask is not None:
            _check_mask("key_padding_mask", key_padding_mask, (n_batch, n_keys) if batched else (n_keys,))
            masks.append(key_padding_mask.reshape(n_batch, 1, 1, n_keys))
        options = _as_options([F.pad(mask, (0, n_extra)) if n_extra else mask for mask in masks])

        dropout_p, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = reference.attention_scores(
                q, k, window=(None, n_queries - k.shape[2]) if causal else None, **options
            )
            weights = F.dropout(reference.attention_weights(scores), dropout_p).to(v.dtype)
            heads = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            fused = None if n_extra else fused
            heads = general_attention(q, k, v, qkv=fused, causal=causal, top_left=True, dropout_p=dropout_p, **options)

        if not batched:
            return self.out_proj(heads[0].transpose(0, 1).flatten(1)), None if weights is None else weights[0]
        merged = heads.transpose(1, 2) if self.batch_first else heads.permute(2, 0, 1, 3)
        return self.out_proj(merged.flatten(2)), weights

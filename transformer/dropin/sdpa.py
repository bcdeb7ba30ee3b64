"""torch.nn.functional.scaled_dot_product_attention on the kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from ..ops.attention import attends_on_kernels, general_attention


def mask_or_bias(attn_mask: Tensor | None) -> dict[str, Any]:
    return {"bias": attn_mask} if attn_mask is not None and attn_mask.is_floating_point() else {"mask": attn_mask}


def _match_heads(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Broadcast the heads, short of what `attention` takes as grouped."""
    counts = q.shape[-3], k.shape[-3], v.shape[-3]
    n_heads = counts[0] if counts[0] != 1 else max(counts)
    if not all(count in (1, n_heads) or (enable_gqa and count and n_heads % count == 0) for count in counts):
        rule = "each divide the first" if enable_gqa else "be equal or 1, unless enable_gqa=True"
        raise ValueError(f"query, key and value have {counts} heads, which must {rule}")

    def repeated(x: Tensor, count: int) -> Tensor:
        if x.shape[-3] in (1, count):
            return x.expand(*x.shape[:-3], count, -1, -1)
        return x.repeat_interleave(count // x.shape[-3], dim=-3)

    kv_heads = counts[1] if counts[1] == counts[2] else math.lcm(*counts[1:])
    return repeated(q, n_heads), repeated(k, kv_heads), repeated(v, kv_heads)


def _over_batch(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]) -> Tensor:
    """Attention over any number of batch axes. The mask has as many axes as `q`."""
    batch = q.shape[:-3]
    if mask is not None and len(batch) > 1 and mask.shape[:-3] != batch and math.prod(mask.shape[:-3]) != 1:
        # Merging these axes would copy the mask along those that it broadcasts over.
        if any(size not in (1, full) for size, full in zip(mask.shape, batch, strict=False)):
            raise ValueError(f"attn_mask of shape {tuple(mask.shape)} does not broadcast to the batch {tuple(batch)}")
        masks = mask.unbind() if len(mask) > 1 else [mask[0]] * len(q)
        return torch.stack([_over_batch(*slices, options) for slices in zip(q, k, v, masks, strict=True)])

    def merged(x: Tensor) -> Tensor:
        return x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])

    out = general_attention(
        merged(q), merged(k), merged(v), **mask_or_bias(None if mask is None else merged(mask)), **options
    )
    return out.view(*batch, *out.shape[1:])


def broadcast_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, enable_gqa: bool, **options: Any
) -> Tensor:
    shapes = [tuple(x.shape) for x in (q, k, v)]
    if min(map(len, shapes)) < 2:
        raise ValueError(f"query, key and value need at least 2 dimensions, but have shapes {shapes}")
    n_dims = max(map(len, shapes))
    if mask is not None and mask.dim() > n_dims:
        raise ValueError(f"attn_mask of shape {tuple(mask.shape)} has more dimensions than the inputs, {shapes}")

    def padded(x: Tensor) -> Tensor:
        return x[(None,) * (max(n_dims, 3) - x.dim())]

    q, k, v = _match_heads(padded(q), padded(k), padded(v), enable_gqa)
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    q, k, v = (x.expand(*batch, -1, -1, -1) for x in (q, k, v))
    out = _over_batch(q, k, v, None if mask is None else padded(mask), options)
    return out[0] if n_dims == 2 else out


def _is_ragged(x: Tensor) -> bool:
    """Whether it is a jagged [B, H, ragged, D] with no gaps between its sequences."""
    nested: Any = x
    return x.layout == torch.jagged and x.dim() == 4 and nested._ragged_idx == 2 and nested.lengths() is None


def _jagged_attention(query: Any, key: Any, value: Any, enable_gqa: bool, **options: Any) -> Tensor:
    if key.shape[2] != value.shape[2]:
        raise ValueError("key and value must be nested alike: make them from one tensor of offsets")
    q, k, v = _match_heads(query.values()[None], key.values()[None], value.values()[None], enable_gqa)
    shortest, longest = query._maybe_min_seqlen, query._maybe_max_seqlen
    out = general_attention(q, k, v, cu_seqlens=(query.offsets(), key.offsets()), max_seqlen_q=longest, **options)
    tokens = out.squeeze(0).transpose(0, 1).contiguous()
    nested = torch.nested.nested_tensor_from_jagged(tokens, query.offsets(), min_seqlen=shortest, max_seqlen=longest)
    return nested.transpose(1, 2)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch's signature and meaning. Tiles that `attn_mask` hides, by False, −inf or finfo.min, are skipped."""
    options: dict[str, Any] = {"causal": is_causal, "top_left": True, "scale": scale, "dropout_p": dropout_p}
    if query.is_nested:
        # The reference reads the offsets on the host, which would break a graph of nested tensors.
        serves = not torch.compiler.is_compiling() or attends_on_kernels(query, max(query.size(-1), value.size(-1)))
        if serves and attn_mask is None and _is_ragged(query) and _is_ragged(key) and _is_ragged(value):
            return _jagged_attention(query, key, value, enable_gqa, **options)
        # Not through torch.nn.functional, where a program may have put this very function.
        return torch._C._nn.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    # A CausalBias is a tensor whose data is not the mask. Importing its class would import Triton.
    if attn_mask is not None and hasattr(attn_mask, "variant"):
        if is_causal:
            raise ValueError("a CausalBias cannot be combined with is_causal=True")
        options |= {"causal": True, "top_left": attn_mask.variant.name == "UPPER_LEFT"}
        attn_mask = None

    q_shape, k_shape, v_shape = query.shape, key.shape, value.shape
    alike = len(q_shape) == len(k_shape) == len(v_shape) == 4 and k_shape[:2] == v_shape[:2]
    if alike and q_shape[0] == k_shape[0] and (q_shape[1] == k_shape[1] or enable_gqa):
        return general_attention(query, key, value, **mask_or_bias(attn_mask), **options)
    return broadcast_attention(query, key, value, attn_mask, enable_gqa, **options)

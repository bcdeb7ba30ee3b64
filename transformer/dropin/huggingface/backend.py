"""An attention back end for Hugging Face transformers."""

import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.attention import attends_on_kernels, general_attention
from ...ops.block_mask import prepared_for_step
from ..sdpa import mask_or_bias
from .blind import with_blind_rows
from .declarations import NAME, noting_declarations, trusts_flags
from .masks import StructuredMask, make_mask
from .paging import admit_to_continuous_batching, paged_call

# Arguments that change the result, and that the kernels cannot honour.
_REFUSED = ("indices", "block_indices", "head_mask")


def _given_offsets(query: Tensor, key: Tensor, arguments: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    queries, keys = arguments.get("cu_seq_lens_q"), arguments.get("cu_seq_lens_k")
    if queries is None and keys is None:
        return None
    if queries is None or keys is None or len(query) != 1:
        raise NotImplementedError(
            "tritonformer takes cu_seq_lens_q and cu_seq_lens_k only together, for one packed row"
        )
    return queries.to(query.device), keys.to(key.device)


def _options_of(mask: StructuredMask, query: Tensor, is_biased: bool) -> dict[str, Any]:
    (left, right, documents), n_keys = mask.structure, mask.n_keys
    tensors = {"mask": mask.real}
    if isinstance(n_keys, Tensor):
        tensors["cache_lengths"] = n_keys.reshape(1).expand(len(query))
    elif n_keys != mask.shape[3]:
        tensors["cache_lengths"] = query.new_full((len(query),), n_keys, dtype=torch.int32)
    # The reference reads offsets on the host, which a compiled layer cannot.
    on_host = torch.compiler.is_compiling() and not attends_on_kernels(query, query.shape[3])
    if mask.cu_seqlens is None or is_biased or on_host:
        tensors["segment_ids"] = None if documents is None else documents.expand(len(query), -1)
    else:
        tensors["cu_seqlens"] = mask.cu_seqlens
    return {"window": (left, right)} | {name: x.to(query.device) for name, x in tensors.items() if x is not None}


def _attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, **options: Any) -> Tensor:
    """Returns [B, L, H, Dv]."""
    n_rows, _, length, _ = query.shape
    if n_rows > 1 and options.get("cu_seqlens") is not None:
        query, key, value = (x.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for x in (query, key, value))

    def by_token(heads: Tensor) -> Tensor:
        return heads.transpose(1, 2).reshape(n_rows, length, heads.shape[1], heads.shape[3])

    if sinks is None or sinks.dim() == 1:
        return by_token(general_attention(query, key, value, sinks=sinks, **options))
    # Each row has a sink of its own, [B, H, L, 1]: one more term in the softmax's denominator.
    out, lse = general_attention(query, key, value, return_lse=True, **options)
    return (by_token(out) * torch.sigmoid(by_token(lse[..., None]) - sinks.transpose(1, 2))).to(out.dtype)


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: [B, H, L, D] in, [B, L, H, Dv] out."""
    for name in _REFUSED:
        if kwargs.get(name) is not None:
            raise NotImplementedError(f'tritonformer cannot honour `{name}`: use attn_implementation="eager"')
    if kwargs.get("output_attentions"):
        warnings.warn('tritonformer forms no attention weights: use attn_implementation="eager"', stacklevel=2)
    if len(query) != len(key):  # learned queries, shared by the batch
        n_batch = max(len(query), len(key))
        query, key, value = (x.expand(n_batch, -1, -1, -1) for x in (query, key, value))
    scores: dict[str, Any] = {"scale": scaling, "softcap": softcap or None, "dropout_p": dropout, "bias": position_bias}
    sinks = s_aux if sinks is None else sinks
    window = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)
    if "write_index" in kwargs:
        (q, k, v), options = paged_call(module, query, key, value, kwargs)
        out = _attend(q, k, v, sinks, causal=True, window=window, **scores, **options)
        return out.reshape(1, query.shape[2], query.shape[1], -1), None

    options, blind = {}, None
    if isinstance(attention_mask, StructuredMask) and attention_mask.describes(query, key):
        options, blind = _options_of(attention_mask, query, position_bias is not None), attention_mask.blind
    elif attention_mask is not None:
        # It already holds causality and the window, at the positions that the cache knows and we do not.
        options = mask_or_bias(prepared_for_step(attention_mask[..., : key.shape[2]], module))
        if position_bias is not None and "bias" in options:
            options["bias"] = position_bias + options["bias"]
    elif not hasattr(module, "config") or trusts_flags(module.config):
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        # A static cache's prefill has more slots than queries; a decoding step follows every key.
        options = {"causal": bool(causal), "top_left": query.shape[2] > 1, "window": window}
    if (offsets := _given_offsets(query, key, kwargs)) is not None:
        is_banded = options.get("causal") or options.get("window") not in (None, (None, None))
        if is_banded and query.shape[2] != key.shape[2]:
            raise NotImplementedError("tritonformer takes cu_seq_lens_q and cu_seq_lens_k only with no cache")
        options |= {"cu_seqlens": offsets, "segment_ids": None}
    out = _attend(query, key, value, sinks, **scores | options)
    if blind is not None and sinks is None:  # a sink takes all of such a row's weight, under eager too
        out = with_blind_rows(out, blind.to(out.device), query, key, value, scores)
    return out.contiguous(), None


@cache
def register() -> None:
    """Make attn_implementation="tritonformer" available."""
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

    AttentionInterface.register(NAME, attention_forward)
    # Without a mask function of the same name, transformers would drop the padding.
    AttentionMaskInterface.register(NAME, make_mask)
    PreTrainedModel.get_correct_attn_implementation = noting_declarations(
        PreTrainedModel.get_correct_attn_implementation
    )
    admit_to_continuous_batching()

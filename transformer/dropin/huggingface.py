"""An attention back end for Hugging Face transformers."""

import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.attention import general_attention
from ..ops.tensors import may_read
from .declarations import NAME, noting_declarations, trusts_flags
from .sdpa import mask_or_bias

# Arguments that change the result, and that the kernels cannot honour.
_REFUSED = ("indices", "block_indices", "head_mask")


def _sequence_ids(boundaries: Tensor, length: int) -> Tensor:
    tokens = torch.arange(length, device=boundaries.device, dtype=boundaries.dtype)
    return torch.searchsorted(boundaries[1:].contiguous(), tokens, right=True, out_int32=True)[None]


def _packed_sequences(
    query: Tensor, key: Tensor, arguments: dict[str, Any], positional: bool
) -> tuple[Tensor, Tensor] | None:
    queries, keys = arguments.get("cu_seq_lens_q"), arguments.get("cu_seq_lens_k")
    if queries is None and keys is None:
        return None
    if queries is None or keys is None or len(query) != 1 or (positional and query.shape[2] != key.shape[2]):
        raise NotImplementedError(
            "tritonformer takes cu_seq_lens_q and cu_seq_lens_k only together, for one packed row with no cache"
        )
    return _sequence_ids(queries.to(query.device), query.shape[2]), _sequence_ids(keys.to(key.device), key.shape[2])


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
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

    options: dict[str, Any] = {}
    if attention_mask is not None:
        # It already holds causality and the window, at the positions that the cache knows and we do not.
        options = mask_or_bias(attention_mask[..., : key.shape[2]])
    elif not hasattr(module, "config") or trusts_flags(module.config):
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        window = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)
        # A static cache's prefill has more slots than queries; a decoding step follows every key.
        options = {"causal": bool(causal), "top_left": query.shape[2] > 1, "window": window}
    if position_bias is not None:
        options["bias"] = position_bias if options.get("bias") is None else position_bias + options["bias"]
    segment_ids = _packed_sequences(query, key, kwargs, bool(options.get("causal") or options.get("window")))

    sinks = s_aux if sinks is None else sinks
    row_sinks = None
    if sinks is not None and sinks.dim() != 1:  # [B, H, L, 1]
        row_sinks, sinks = sinks.squeeze(3), None
    out = general_attention(
        query,
        key,
        value,
        segment_ids=segment_ids,
        scale=scaling,
        softcap=softcap or None,
        dropout_p=dropout,
        sinks=sinks,
        return_lse=row_sinks is not None,
        **options,
    )
    if row_sinks is not None:
        # A sink is one more term in the softmax's denominator.
        heads, lse = out
        out = (heads * torch.sigmoid(lse - row_sinks)[..., None]).to(heads.dtype)
    return out.transpose(1, 2).contiguous(), None


def make_mask(
    *, config: Any = None, q_length: int, dtype: torch.dtype = torch.float32, **options: Any
) -> Tensor | None:
    """Eager attention's additive mask, unless a cheaper form is known to mean the same to this model."""
    from transformers.masking_utils import eager_mask, sdpa_mask

    if not trusts_flags(config):
        return eager_mask(config=config, q_length=q_length, dtype=dtype, **options)
    mask = sdpa_mask(config=config, q_length=q_length, dtype=dtype, **options)
    # Under eager, a row that sees nothing is the mean of V. A loss or a convolution may read it.
    if mask is None or (q_length > 1 and may_read(mask) and mask.any(-1).all()):
        return mask
    return torch.where(mask, mask.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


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

"""flash-attn 2's functions for training and prefill: its layouts and options, translated to ours."""

from typing import Any

import torch
from torch import Tensor

from ..ops.attention import general_attention
from ..ops.checks import check_tensor
from ..ops.sequence_checks import check_range, is_on_host

_BATCHED, _RAGGED = ("batch", "tokens"), ("tokens",)


def options_of(
    softmax_scale: float | None, causal: bool, window_size: tuple[int, int], softcap: float, alibi_slopes: Tensor | None
) -> dict[str, Any]:
    is_pair = isinstance(window_size, (tuple, list)) and len(window_size) == 2
    if not is_pair or not all(isinstance(side, (int, torch.SymInt)) for side in window_size):
        raise ValueError(f"window_size must be two integers, with -1 for an open side, not {window_size}")
    left, right = (None if side < 0 else side for side in window_size)
    options = {"scale": softmax_scale, "causal": causal, "window": None if left is right is None else (left, right)}
    return options | {"softcap": None if softcap <= 0 else softcap, "alibi_slopes": alibi_slopes}


def heads_first(name: str, tensor: Tensor, axes: tuple[str, ...] = _BATCHED, parts: int = 1) -> Tensor:
    """[batch, parts × heads, tokens, size], as a view. A ragged batch is one row."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dim() != len(axes) + 2 + (parts > 1) or (parts > 1 and tensor.shape[-3] != parts):
        layout = ", ".join((*axes, *[str(parts)] * (parts > 1), "heads", "head size"))
        raise ValueError(f"{name} must be [{layout}], not {tuple(tensor.shape)}")
    tensor = tensor.flatten(-3, -2) if parts > 1 else tensor
    return (tensor[None] if axes == _RAGGED else tensor).transpose(1, 2)


def tokens_first(result: Tensor | tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
    """The output and any log-sum-exp. flash-attn's is +inf for a query that sees nothing."""
    if isinstance(result, Tensor):
        return (result.transpose(1, 2).contiguous(),)
    return result[0].transpose(1, 2).contiguous(), result[1].masked_fill(result[1].isneginf(), torch.inf)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, deterministic: bool, return_attn_probs: bool, **options: Any
) -> Any:
    if return_attn_probs and dropout_p > 0:
        raise NotImplementedError("return_attn_probs cannot be honoured with dropout: the weights are never stored")
    options |= {"dropout_p": dropout_p, "deterministic": deterministic, "return_lse": return_attn_probs}
    results = tokens_first(general_attention(q, k, v, **options))
    if "cu_seqlens" in options:
        results = tuple(result.squeeze(0) for result in results)
    return (*results, q.new_empty(0)) if return_attn_probs else results[0]


def _ragged(
    cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: Any, block_table: Tensor | None = None
) -> dict[str, Any]:
    if not (isinstance(cu_seqlens_q, Tensor) and isinstance(cu_seqlens_k, Tensor)):
        raise TypeError("cu_seqlens must be tensors, on the device of q")
    # The longest length is only a hint to us, and is not worth a read from the device.
    options = {"max_seqlen_q": max_seqlen_q if isinstance(max_seqlen_q, (int, torch.SymInt)) else None}
    if block_table is None:
        return options | {"cu_seqlens": (cu_seqlens_q, cu_seqlens_k)}
    check_tensor("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q, "integer", cu_seqlens_q.shape)
    return options | {"cu_seqlens": cu_seqlens_q, "cache_lengths": cu_seqlens_k.diff(), "block_table": block_table}


def _check_key_lengths(lengths: Tensor, block_table: Tensor, pages: Tensor) -> None:
    if is_on_host(lengths) and isinstance(block_table, Tensor) and block_table.dim() == 2:
        capacity = block_table.shape[1] * pages.shape[2]
        meaning = f"a row of block_table has room for 0 to {capacity} keys"
        check_range("the difference of cu_seqlens_k", lengths.numpy(), 0, capacity, meaning)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q [B, L, H, D] over k and v [B, S, Hkv, D]."""
    options = options_of(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(
        heads_first("q", q),
        heads_first("k", k),
        heads_first("v", v),
        dropout_p,
        deterministic,
        return_attn_probs,
        **options,
    )


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [B, L, 3, H, D]."""
    options = options_of(softmax_scale, causal, window_size, softcap, alibi_slopes)
    fused = heads_first("qkv", qkv, parts=3)
    q, k, v = fused.chunk(3, dim=1)
    return _attend(q, k, v, dropout_p, deterministic, return_attn_probs, qkv=fused, **options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q [B, L, H, D] over kv [B, S, 2, Hkv, D]."""
    options = options_of(softmax_scale, causal, window_size, softcap, alibi_slopes)
    k, v = heads_first("kv", kv, parts=2).chunk(2, dim=1)
    return _attend(heads_first("q", q), k, v, dropout_p, deterministic, return_attn_probs, **options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """q [tokens, H, D] over k and v [tokens, Hkv, D] or, with `block_table`, [pages, page size, Hkv, D]."""
    options = options_of(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _ragged(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, block_table)
    axes = _RAGGED if block_table is None else ("pages", "page size")
    q, k, v = heads_first("q", q, _RAGGED), heads_first("k", k, axes), heads_first("v", v, axes)
    if block_table is not None:
        _check_key_lengths(options["cache_lengths"], block_table, k)
    return _attend(q, k, v, dropout_p, deterministic, return_attn_probs, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [tokens, 3, H, D]."""
    options = options_of(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _ragged(cu_seqlens, cu_seqlens, max_seqlen)
    fused = heads_first("qkv", qkv, _RAGGED, parts=3)
    q, k, v = fused.chunk(3, dim=1)
    return _attend(q, k, v, dropout_p, deterministic, return_attn_probs, qkv=fused, **options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q [tokens, H, D] over kv [tokens, 2, Hkv, D]."""
    options = options_of(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _ragged(cu_seqlens_q, cu_seqlens_k, max_seqlen_q)
    k, v = heads_first("kv", kv, _RAGGED, parts=2).chunk(2, dim=1)
    return _attend(heads_first("q", q, _RAGGED), k, v, dropout_p, deterministic, return_attn_probs, **options)

"""transformers' continuous batching: prompts as a ragged batch, and decoding steps straight on its pages."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from ...kernels.attention.call import CacheUpdate
from ...ops.backends import kernels_take_cpu_tensors
from ...ops.kv_cache import update_cache
from ...ops.sequence_checks import is_page_size
from .declarations import NAME

Heads = tuple[Tensor, Tensor, Tensor]


def _through_cache(layer: int, key: Tensor, value: Tensor, arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """In transformers 5.17 it falls to us to do what later models do first: update the cache, and `arguments`."""
    cache = arguments["cache"]
    if isinstance(offsets := arguments["cu_seq_lens_k"], dict):
        arguments["cu_seq_lens_k"] = offsets[
            "full_attention" if cache.sliding_windows[layer] == 1 else "sliding_attention"
        ]
    if arguments.get("block_table") is None:
        key, value = cache.update(key, value, layer, arguments["read_index"], arguments["write_index"])
        return key.transpose(0, 1)[None], value.transpose(0, 1)[None]
    group, place = cache.layer_index_to_group_indices[layer]
    arguments["block_table"] = arguments["block_table"][group]
    arguments["k_cache"], arguments["v_cache"] = (
        slots[place].unflatten(0, (-1, cache.block_size)) for slots in (cache.key_cache, cache.value_cache)
    )
    return key, value


def paged_call(
    module: Any, query: Tensor, key: Tensor, value: Tensor, arguments: dict[str, Any]
) -> tuple[Heads, dict[str, Any]]:
    """The tensors and options that attend to a batch of requests, whose tokens lie in one row."""
    if hasattr(arguments.get("cache"), "key_cache"):
        key, value = _through_cache(module.layer_idx, key, value, arguments)
    offsets, table = arguments["cu_seq_lens_k"], arguments.get("block_table")
    if table is None:
        longest = arguments.get("max_length_q") or arguments.get("max_seqlen_q")
        return (query, key, value), {"cu_seqlens": (arguments["cu_seq_lens_q"], offsets), "max_seqlen_q": longest}

    # Each request has one token. Those that pad the batch have no keys and no pages, so nothing of theirs is written.
    q, k, v = (x.transpose(0, 2) for x in (query, key, value))
    table, held = table[: len(q)], offsets[: len(q) + 1].diff() - 1
    k_cache, v_cache = arguments["k_cache"].transpose(1, 2), arguments["v_cache"].transpose(1, 2)
    _, lengths = update_cache(CacheUpdate(q, k, v, k_cache, v_cache, None, None, held, None, table, False, False))
    return (q, k_cache, v_cache), {"block_table": table, "cache_lengths": lengths}


def _reads_pages(config: Any, batching: Any) -> bool:
    """The pages of a window are a ring, and those of latent attention hold no keys."""
    kinds = getattr(config, "layer_types", None) or [
        "" if getattr(config, "sliding_window", None) else "full_attention"
    ]
    page_size = getattr(batching, "page_size", None) or batching.block_size
    has_kernels = torch.cuda.is_available() or kernels_take_cpu_tensors()
    is_plain = set(kinds) == {"full_attention"} and not hasattr(config, "kv_lora_rank")
    return has_kernels and is_plain and is_page_size(page_size)


def _is_ours(config: Any) -> bool:
    return config._attn_implementation == NAME


def _needs_no_switch(manager: Any, model: Any, *_: Any, **__: Any) -> bool:
    return _is_ours(model.config)


def _keeps_block_table(config: Any, cb_config: Any, *_: Any, **__: Any) -> bool:
    return _is_ours(config) and _reads_pages(config, cb_config)


def _skip(owner: Any, name: str, when: Callable[..., bool]) -> None:
    """Nothing is done for a name that this release lacks."""

    def unless_skipped(*args: Any, **kwargs: Any) -> Any:
        return None if when(*args, **kwargs) else check(*args, **kwargs)

    check: Any = getattr(owner, name, None)
    if check is not None:
        setattr(owner, name, wraps(check)(unless_skipped))


def admit_to_continuous_batching() -> None:
    """It knows back ends, and which of them read pages, only by name. Others pass through these wrappers unchanged."""
    from transformers.generation.continuous_batching import ContinuousBatchingManager, initialization

    _skip(ContinuousBatchingManager, "switch_to_cb_friendly_attn", _needs_no_switch)
    _skip(initialization, "ensure_block_table_is_available", _keeps_block_table)
    _skip(initialization, "ensure_decode_fast_path_is_available", _keeps_block_table)  # its name in 5.17

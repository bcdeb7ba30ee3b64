"""Building a call's block mask, and `prepare_mask`, which lets later calls reuse it."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..kernels.attention.block_mask import (
    BlockMask,
    ListShape,
    empty_lists,
    empty_states,
    list_shape,
    needs_block_mask,
    repays_block_mask,
)
from ..kernels.attention.call import AttentionCall
from .backends import runs_kernels
from .checks import check_tensor
from .launching import Launcher, filled_by, is_traced
from .tensors import may_read

_NO_BLOCK_MASK = BlockMask()
# It hangs on the mask's storage, so that it follows every view, and goes when the mask does.
_MEMORY, _LAYERS = "_tritonformer_prepared", "_tritonformer_layers"


def _sort_launcher() -> Launcher:
    from ..kernels.attention.block_states import sort_blocks

    def launch(results: tuple[Tensor], mask: Tensor, n_queries: int | None, n_slots: int | None) -> None:
        if n_queries is None or n_slots is None or repays_block_mask(n_queries, n_slots):
            sort_blocks(results[0], mask)

    return launch


@filled_by(_sort_launcher)
def attention_block_states(mask: Tensor, n_queries: int | None, n_slots: int | None) -> tuple[Tensor]:
    """It takes the lengths of the call that it is for, if any, and no more, so that a compiler can merge repeats."""
    return (empty_states(mask),)


def _list_launcher() -> Launcher:
    from ..kernels.attention.block_lists import KEYS, QUERIES, list_blocks

    def launch(
        results: tuple[Tensor], call: AttentionCall, states: BlockMask, shape: ListShape, transposed: bool
    ) -> None:
        if needs_block_mask(call):
            list_blocks(results[0], call, states, shape, QUERIES if transposed else KEYS)

    return launch


@filled_by(_list_launcher)
def attention_block_lists(call: AttentionCall, states: BlockMask, shape: ListShape, transposed: bool) -> tuple[Tensor]:
    return (empty_lists(call.q, shape),)


def _unexpanded(mask: Tensor) -> Tensor:
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride())] if 0 in mask.stride() else mask


def _can_remember(mask: Tensor) -> bool:
    """A trace or a CUDA graph may be run on another mask, and torch counts no changes to an inference tensor."""
    return not is_traced() and may_read(mask) and not mask.is_inference()


def _memory_of(mask: Tensor) -> dict[Hashable, Any] | None:
    """What is kept for this view of a prepared mask, as it is now."""
    if not _can_remember(mask):
        return None
    views = getattr(mask.untyped_storage(), _MEMORY, None)
    if views is None:
        return None
    axes = [axis if axis[0] > 1 and axis[1] else (1, 0) for axis in zip(mask.shape, mask.stride(), strict=True)]
    view = (mask.storage_offset(), mask.dtype, torch.is_inference_mode_enabled(), *axes)
    if view not in views or views[view][0] != mask._version:
        views[view] = mask._version, {}
    return views[view][1]


def _remembered(memory: dict[Hashable, Any] | None, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
    if memory is None:
        return make()
    if key not in memory:
        memory[key] = make()
    return memory[key]


def _states_of(mask: Tensor | None, n_queries: int | None = None, n_slots: int | None = None) -> Tensor | None:
    if mask is None:
        return None
    return _remembered(
        _memory_of(mask), "states", lambda: attention_block_states(_unexpanded(mask.detach()), n_queries, n_slots)[0]
    )


def block_mask_of(call: AttentionCall, for_backward: bool) -> BlockMask:
    if not needs_block_mask(call):
        return _NO_BLOCK_MASK
    n_queries, n_slots = call.q.shape[2], call.n_slots
    states = BlockMask(_states_of(call.mask, n_queries, n_slots), _states_of(call.bias, n_queries, n_slots))
    masks = [mask for mask in (call.mask, call.bias) if mask is not None]
    # Lists can be kept if they follow from one mask and from numbers.
    memory = _memory_of(masks[0]) if len(masks) == 1 and call.key_ids is call.cache_lengths is None else None

    def lists(by_key: bool) -> Tensor:
        shape = list_shape(call, states, by_key)
        key = by_key, shape, n_queries, n_slots, call.left, call.right, call.top_left
        return _remembered(memory, key, lambda: attention_block_lists(call, states, shape, by_key)[0])

    # Under an additive mask, the lists by key also depend on what the forward pass finds.
    keeps_both = for_backward and memory is not None and call.bias is None
    return states._replace(by_query=lists(False), by_key=lists(True) if keeps_both else None)


def inverted(mask: Tensor) -> Tensor:
    """~mask, prepared if `mask` is."""
    memory = _memory_of(mask)
    return ~mask if memory is None else _remembered(memory, "inverted", lambda: prepare_mask(~mask))


def prepared_for_step(mask: Tensor, layer: object) -> Tensor:
    """A mask that is not ours, sorted once for all layers. It is sorted again when a layer comes by a second time,
    since between steps it may have been written in ways that torch does not count."""
    if not _can_remember(mask):
        return mask
    storage = vars(mask.untyped_storage())
    if id(layer) in storage.setdefault(_LAYERS, set()):
        storage[_MEMORY], storage[_LAYERS] = {}, set()
    storage[_LAYERS].add(id(layer))
    storage.setdefault(_MEMORY, {})
    return mask


def prepare_mask(mask: Tensor) -> Tensor:
    """Sort a bool or additive mask into blocks once, for all the layers and passes that use it.

    The result is an ordinary tensor, which goes wherever `mask` does. If torch writes to it, it is sorted again.
    """
    check_tensor("mask", mask, mask, "any")
    if mask.dtype is not torch.bool and not mask.is_floating_point():
        raise TypeError(f"mask must have dtype torch.bool or a floating-point one, not {mask.dtype}")
    if is_traced() or not may_read(mask):
        return mask
    if mask.is_inference():  # whose changes torch does not count
        with torch.inference_mode(False):
            mask = _unexpanded(mask).clone().expand(mask.shape)
    vars(mask.untyped_storage()).setdefault(_MEMORY, {})
    if mask.dim() <= 4 and runs_kernels(mask.new_empty(0, dtype=torch.float32)):
        _states_of(mask[(None,) * (4 - mask.dim())])
    return mask

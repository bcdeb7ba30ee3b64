"""transformers' mask interface. What a structure can say travels to the layers as that, with no L × S tensor."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...nn.layout import offsets_of_runs
from ...ops.backends import active_transform
from ...ops.block_mask import prepare_mask
from ...ops.tensors import may_read
from .declarations import passes_masks_on, trusts_flags
from .deferred import Deferred
from .structure import Structure, structure_of


class StructuredMask(Deferred):
    """To a model that looks into it, this is eager attention's additive mask.

    Attributes:
        n_keys: one more than the last query's position among the keys, if the band depends on it.
        real: which keys are not padding, [B, 1, 1, S], or None if all are real.
        blind: which queries see no key, [B, 1, L, 1], or None if there are none.
        cu_seqlens: where the documents start among the flattened tokens, if they are runs that the host may count.
    """

    def __init__(self, structure: Structure, n_keys: Any, real: Tensor | None, options: dict[str, Any]) -> None:
        from transformers.masking_utils import eager_mask

        shape = (options["batch_size"], 1, options["q_length"], options["kv_length"])
        compute = partial(eager_mask, **options | {"allow_is_bidirectional_skip": False})
        super().__init__(compute, shape, torch.device(options.get("device", "cpu")))
        self.structure, self.n_keys, self.dtype = structure, n_keys, options["dtype"]
        self.real = None if real is None else prepare_mask(real[:, None, None].clone())
        self.blind = None if real is None else _blind_queries(structure, n_keys, real, shape[2])
        ids = structure.documents
        are_runs = ids is not None and may_read(ids) and bool((ids[:, 1:] >= ids[:, :-1]).all())
        self.cu_seqlens = offsets_of_runs(ids) if ids is not None and are_runs else None

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Its parts follow the queries to any device."""
        keeps_dtype = torch.empty(0, dtype=self.dtype).to(*args, **kwargs).dtype is self.dtype
        if self.computed is None and keeps_dtype:
            return self
        return self.value().to(*args, **kwargs)

    def describes(self, query: Tensor, key: Tensor) -> bool:
        """Not once a model has had the tensor, which it may have changed."""
        return self.computed is None and self.shape == (query.shape[0], 1, query.shape[2], key.shape[2])


def _blind_queries(structure: Structure, n_keys: Any, real: Tensor, n_queries: int) -> Tensor | None:
    (left, right, _), n_slots = structure, real.shape[1]
    positions, counts = torch.arange(-n_queries, 0, device=real.device) + n_keys, F.pad(real.cumsum(1), (1, 0))
    first = (positions - (n_slots if left is None else left)).clamp(0, n_slots)
    end = (positions + (n_slots + n_queries if right is None else right) + 1).clamp(0, n_slots)
    blind = counts[:, first] == counts[:, end]
    return None if may_read(blind) and not blind.any() else blind[:, None, :, None]


def _real_keys(padding: Tensor | None, offset: int, n_slots: int) -> Tensor | None:
    if padding is None:
        return None
    real = F.pad(padding.bool(), (0, max(offset + n_slots - padding.shape[1], 0)))[:, offset : offset + n_slots]
    return None if may_read(real) and real.all() else real


def _dense_mask(options: dict[str, Any]) -> Tensor | None:
    """Eager attention's additive mask, unless a cheaper form is known to mean the same to this model."""
    from transformers.masking_utils import eager_mask, sdpa_mask

    if not trusts_flags(options.get("config")):
        return eager_mask(**options)
    mask, dtype = sdpa_mask(**options), options["dtype"]
    # Under eager, a row that sees nothing is the mean of V. A loss or a convolution may read it.
    if mask is None or (options["q_length"] > 1 and may_read(mask) and mask.any(-1).all()):
        return mask
    return torch.where(mask, mask.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


def _structure_for(options: dict[str, Any]) -> Structure | None:
    """One query's mask is small as it is."""
    padding = options.get("attention_mask")
    if options["q_length"] == 1 or options.get("use_vmap") or "mask_function" not in options or active_transform():
        return None
    if padding is not None and (padding.dim() != 2 or padding.shape[0] != options["batch_size"]):
        return None
    return structure_of(options["mask_function"]) if passes_masks_on(options.get("config")) else None


def _needs_no_mask(structure: Structure, options: dict[str, Any]) -> bool:
    """For keys that are all real and in use. Models have their cheapest paths for None."""
    if structure.left is not None or structure.documents is not None:
        return False
    if structure.right is None:
        return options.get("allow_is_bidirectional_skip", False)
    is_square = options["q_length"] == options["kv_length"]
    return is_square and options.get("allow_is_causal_skip", True) and trusts_flags(options.get("config"))


def make_mask(**options: Any) -> Any:
    if isinstance(options.get("attention_mask"), StructuredMask):  # generation has made it for a static cache
        return options["attention_mask"]
    options = {"dtype": torch.float32, "q_offset": 0, "kv_offset": 0, **options}
    options["q_offset"] = options["q_offset"] + 0  # a static cache advances its own in place
    if (structure := _structure_for(options)) is not None:
        (left, right, documents), n_queries, n_slots = structure, options["q_length"], options["kv_length"]
        n_keys = n_slots if left is None and right is None else options["q_offset"] - options["kv_offset"] + n_queries
        is_whole = not isinstance(n_keys, Tensor) and n_keys == n_slots
        real = _real_keys(options.get("attention_mask"), options["kv_offset"], n_slots)
        if is_whole and real is None and _needs_no_mask(structure, options):
            return None
        if documents is None:
            fits = is_whole or (right == 0 and (isinstance(n_keys, Tensor) or n_keys < n_slots))
        else:
            fits = is_whole and real is None and n_queries == n_slots == documents.shape[1]
        if fits:
            return StructuredMask(structure, n_keys, real, options)
    mask = _dense_mask(options)
    return None if mask is None else prepare_mask(mask)

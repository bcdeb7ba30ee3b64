"""Count the work and memory of torch's own ops, those inside our launchers included."""

import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "baddbmm")
_FREE = (
    "empty",
    "new_empty",
    "empty_like",
    "new_empty_strided",
    "empty_strided",
    "set_",
    "_unsafe_view",
    "scalar_tensor",
)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class TorchWork(TorchDispatchMode):
    """An op that is no view or bare allocation counts as one launch that moves each of its tensors once."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: Counter[str] = Counter()
        self.flops = self.bytes_moved = self.live_bytes = self.peak_bytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "tritonformer":
            with self:
                return op._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        result = op(*args, **kwargs)
        name, inputs, outputs = op.overloadpacket.__name__, _tensors((args, kwargs)), _tensors(result)
        known = {tensor.untyped_storage()._cdata for tensor in inputs}
        if name != "set_":  # the interpreter's way of viewing a kernel's arguments
            for tensor in outputs:
                if tensor.untyped_storage()._cdata not in known:
                    self._allocated(tensor.untyped_storage())
        is_self_copy = name == "copy_" and args[0].data_ptr() == args[1].data_ptr()  # and of handing them back
        if outputs and not (op.is_view or name in _FREE or is_self_copy):
            self.launches[name] += 1
            self.bytes_moved += sum(
                min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in inputs + outputs
            )
        if name in _PRODUCTS:
            left, right = _tensors(args)[-2:]
            self.flops += 2 * left.numel() * right.shape[-1]
        return result

    def _allocated(self, storage: torch.UntypedStorage) -> None:
        self.live_bytes += storage.nbytes()
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        weakref.finalize(storage, self._freed, storage.nbytes())

    def _freed(self, size: int) -> None:
        self.live_bytes -= size

"""Keys and values kept between decoding steps."""

import torch.nn.functional as F
from torch import Tensor, nn


class KVCache:
    """Fixed buffers [B, Hkv, capacity, D] for each attention module, and each row's length on the device.

    A row's tokens fill its slots from the first, however its prompt was padded, so a step needs no mask.
    """

    def __init__(self, lengths: Tensor, capacity: int) -> None:
        self.lengths, self.capacity = lengths, capacity
        self.buffers: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def buffers_for(self, module: nn.Module, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Made at first use, like `keys`, [B', Hkv, T, D]."""
        if module not in self.buffers:
            shape = len(self.lengths), keys.shape[1], self.capacity, keys.shape[3]
            self.buffers[module] = keys.new_empty(shape), keys.new_empty(shape)
        return self.buffers[module]

    def write(self, module: nn.Module, rows: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Store a prompt's `keys` and `values` [B', Hkv, T, D] at `rows` and `slots`, which broadcast to [B', T]."""
        for buffer, new in zip(self.buffers_for(module, keys), (keys, values), strict=True):
            buffer[rows, :, slots] = new.transpose(1, 2)

    def read(self, module: nn.Module, n_slots: int | None = None) -> tuple[Tensor, Tensor]:
        keys, values = self.buffers[module]
        return keys[:, :, :n_slots], values[:, :, :n_slots]

    def grow(self, capacity: int) -> None:
        """If it is interrupted, every buffer still has the old capacity at least."""
        for module, (keys, values) in self.buffers.items():
            room = (0, 0, 0, capacity - keys.shape[2])
            self.buffers[module] = F.pad(keys, room), F.pad(values, room)
        self.capacity = capacity

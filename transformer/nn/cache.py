"""Keys and values kept between decoding steps."""

from torch import Tensor, nn


class KVCache:
    """A fixed buffer [B, 2·Hkv, capacity, D] for each attention module, and each row's length on the device.

    A row's tokens fill its slots from the first, however its prompt was padded, so a step needs no mask.
    """

    def __init__(self, lengths: Tensor, capacity: int) -> None:
        self.lengths, self.capacity = lengths, capacity
        self.buffers: dict[nn.Module, Tensor] = {}

    def write(self, module: nn.Module, rows: Tensor, slots: Tensor, keys_values: Tensor) -> None:
        """Store `keys_values` [B', T, 2·Hkv, D] at `rows` and `slots`, which broadcast to [B', T]."""
        if module not in self.buffers:
            _, _, n_heads, size = keys_values.shape
            self.buffers[module] = keys_values.new_empty(len(self.lengths), n_heads, self.capacity, size)
        self.buffers[module][rows, :, slots] = keys_values

    def read(self, module: nn.Module, n_slots: int | None = None) -> tuple[Tensor, ...]:
        return self.buffers[module][:, :, :n_slots].chunk(2, dim=1)

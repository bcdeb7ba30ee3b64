"""Global and shared memory, which refuse every access that a GPU would fault on or get wrong."""

import ctypes
from collections.abc import Callable, Iterable

import numpy as np

from .program import SHARED_BASE

POISON = 0xFF  # NaN in every floating-point type


class Fault(RuntimeError):
    """What would crash, hang or corrupt data on a GPU."""


class Space:
    """Accesses are `size` bytes at each of `addresses`, and their data is uint8 [address, byte]."""

    bytes: np.ndarray
    origin = 0  # the address of bytes[0]

    def _holds(self, addresses: np.ndarray, size: int) -> bool:
        raise NotImplementedError

    def check(self, addresses: np.ndarray, size: int) -> None:
        if not self._holds(addresses, size):
            raise Fault(f"a {size}-byte access lies outside {self}")
        if np.count_nonzero(addresses & (size - 1)):
            raise Fault(f"a {size}-byte access is misaligned")

    def _windows(self, size: int) -> np.ndarray:
        return np.ndarray(len(self.bytes) - size + 1, f"V{size}", self.bytes.data, strides=(1,))

    def read(self, addresses: np.ndarray, size: int) -> np.ndarray:
        self.check(addresses, size)
        return self._windows(size)[addresses - self.origin].view(np.uint8).reshape(-1, size)

    def write(self, addresses: np.ndarray, data: np.ndarray) -> None:
        size = data.shape[1]
        self.check(addresses, size)
        self._windows(size)[addresses - self.origin] = np.ascontiguousarray(data).view(f"V{size}")[:, 0]


class GlobalMemory(Space):
    """This process's own memory, within the spans [start, end) of a launch's tensors."""

    def __init__(self, spans: Iterable[tuple[int, int]]) -> None:
        self.starts, ends = np.array([(0, 0), *sorted(spans)]).T
        self.ends = np.maximum.accumulate(ends)  # views of one tensor overlap
        self.origin = int(self.starts[1:].min(initial=self.ends[-1]))
        self.bytes = np.frombuffer((ctypes.c_uint8 * (self.ends[-1] - self.origin)).from_address(self.origin), np.uint8)
        self.bytes_moved = 0

    def __str__(self) -> str:
        return "the kernel's tensors"

    def _holds(self, addresses: np.ndarray, size: int) -> bool:
        self.bytes_moved += len(addresses) * size
        ends = self.ends[self.starts.searchsorted(addresses, "right") - 1]
        return not np.count_nonzero((addresses + size > ends) | (addresses < 0))


class SharedMemory(Space):
    def __init__(self, size: int) -> None:
        self.end = SHARED_BASE + size
        n_chunks = -(-self.end // 16)
        self.bytes = np.full(16 * n_chunks, POISON, np.uint8)
        # For each 16 bytes: the asynchronous reads in flight, and whether a store awaits fence.proxy.async.
        self.readers, self.unfenced = np.zeros(n_chunks, np.int32), np.zeros(n_chunks, bool)

    def __str__(self) -> str:
        return "shared memory"

    def _holds(self, addresses: np.ndarray, size: int) -> bool:
        return not np.count_nonzero((addresses < SHARED_BASE) | (addresses > self.end - size))

    def write(self, addresses: np.ndarray, data: np.ndarray, needs_fence: bool = True) -> None:
        super().write(addresses, data)
        chunks = addresses >> 4
        if np.count_nonzero(self.readers[chunks]):
            raise Fault("shared memory is written while a wgmma or a bulk store may still read it")
        self.unfenced[chunks] = needs_fence

    def write_asynchronously(self, addresses: np.ndarray, data: np.ndarray) -> Callable[[], None]:
        """Spoils the target at once. The data lands when the result is called."""
        self.write(addresses, np.full_like(data, POISON), needs_fence=False)
        return lambda: Space.write(self, addresses, data)

    def read_asynchronously(self, chunks: np.ndarray) -> Callable[[], None]:
        """Holds these distinct 16-byte chunks, given in order, until the result is called."""
        if chunks[0] < SHARED_BASE // 16 or chunks[-1] >= len(self.readers):
            raise Fault(f"an asynchronous read lies outside {self}")
        if np.count_nonzero(self.unfenced[chunks]):
            raise Fault("an asynchronous read of stored shared memory has no fence.proxy.async before it")
        self.readers[chunks] += 1

        def release() -> None:
            self.readers[chunks] -= 1

        return release


def swizzled(addresses: np.ndarray, width: int) -> np.ndarray:
    """Permutes the 16-byte chunks in each row of `width` bytes by the row's number, as TMA and wgmma do."""
    return addresses ^ ((addresses >> 7) & (width // 16 - 1)) << 4 if width else addresses

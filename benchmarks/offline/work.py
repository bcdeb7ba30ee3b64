"""Count what the kernels do, by wrapping Triton's interpreter, and catch the stray accesses that a GPU would hide."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import numpy as np
from triton.runtime import interpreter
from triton.runtime.jit import KernelInterface

from .spans import spans_of


@dataclass
class Work:
    """Launches are counted on any device; the rest only in the interpreter."""

    launches: Counter[str] = field(default_factory=Counter)
    flops: int = 0
    bytes_stored: int = 0
    loaded_from: Counter[int] = field(default_factory=Counter)  # bytes, by the data_ptr of the argument

    @property
    def bytes_loaded(self) -> int:
        return self.loaded_from.total()


class _Launch:
    def __init__(self, name: str, arguments: tuple[Any, ...]) -> None:
        self.name = name
        self.spans = sorted(spans_of(arguments), reverse=True)
        self.stores: dict[tuple[int, ...], list[np.ndarray]] = {}

    def touch(self, pointers: Any, mask: Any) -> tuple[np.ndarray, int, int]:
        """The addresses in use, their bytes, and the start of the tensor that holds them all."""
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if addresses.size == 0:
            return addresses, 0, 0
        low, high = int(addresses.min()), int(addresses.max())
        start = next((start for start, end in self.spans if start <= low and high < end), None)
        if start is None:
            raise AssertionError(f"{self.name} went out of bounds")
        return addresses, addresses.size * max(pointers.get_element_ty().primitive_bitwidth // 8, 1), start

    def check_stores(self) -> None:
        by_program = [np.sort(np.concatenate(stores)) for stores in self.stores.values()]
        distinct = [addresses[np.append(True, np.diff(addresses) != 0)] for addresses in by_program]
        if distinct and (np.diff(np.sort(np.concatenate(distinct))) == 0).any():
            raise AssertionError(f"two programs of {self.name} stored to one address")


@contextmanager
def watch() -> Iterator[Work]:
    work = Work()
    running: list[_Launch] = []
    builder = interpreter.InterpreterBuilder
    subscript = KernelInterface.__getitem__
    load, store, dot = builder.create_masked_load, builder.create_masked_store, builder.create_dot

    def watched_subscript(kernel: Any, grid: Any) -> Callable[..., None]:
        def launch(*args: Any, **kwargs: Any) -> None:
            work.launches[kernel.__name__] += 1
            running.append(_Launch(kernel.__name__, args))
            try:
                subscript(kernel, grid)(*args, **kwargs)
                running[-1].check_stores()
            finally:
                running.pop()

        return launch

    def watched_load(self: Any, pointers: Any, mask: Any, *rest: Any, **options: Any) -> Any:
        _, size, start = running[-1].touch(pointers, mask)
        work.loaded_from[start] += size
        return load(self, pointers, mask, *rest, **options)

    def watched_store(self: Any, pointers: Any, values: Any, mask: Any, *rest: Any) -> Any:
        addresses, size, _ = running[-1].touch(pointers, mask)
        work.bytes_stored += size
        if size:
            running[-1].stores.setdefault(self.grid_idx, []).append(addresses)
        return store(self, pointers, values, mask, *rest)

    def watched_dot(self: Any, a: Any, b: Any, *rest: Any) -> Any:
        work.flops += 2 * a.data.size * b.data.shape[-1]
        return dot(self, a, b, *rest)

    with ExitStack() as stack:
        stack.enter_context(patch.object(KernelInterface, "__getitem__", watched_subscript))
        stack.enter_context(
            patch.multiple(
                builder, create_masked_load=watched_load, create_masked_store=watched_store, create_dot=watched_dot
            )
        )
        yield work

"""Spare Triton's interpreter the bookkeeping that takes two thirds of its time and changes no result."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

from triton.runtime import interpreter

_numpy_dtype_of_scalar = cache(interpreter._get_np_dtype)


def _numpy_dtype(dtype: Any) -> Any:
    return _numpy_dtype_of_scalar(interpreter.tl.uint64 if dtype.scalar.is_ptr() else dtype.scalar)


@contextmanager
def brisk_interpreter() -> Iterator[None]:
    """Lasts for one launcher's call, so that other packages' kernels never see it."""
    builder, call = interpreter.interpreter_builder, interpreter.InterpretedFunction.__call__
    prepared: set[str] = set()

    def call_helper(helper: Any, *args: Any, **kwargs: Any) -> Any:
        # Triton patches its language anew at every call of a helper; once for each module is enough.
        if helper.fn.__module__ in prepared:
            return helper.rewrite()(*args, **kwargs)
        prepared.add(helper.fn.__module__)
        return call(helper, *args, **kwargs)

    with (
        patch.object(interpreter.InterpretedFunction, "__call__", call_helper),
        patch.object(interpreter, "_get_np_dtype", _numpy_dtype),
        # Its overflow checks feed an assert that is off outside debug mode.
        patch.object(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
    ):
        yield

"""Make Triton's interpreter three times as fast, by skipping bookkeeping that changes no result, and mend its loops."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import numpy as np
from triton.runtime import interpreter

_numpy_dtype_of_scalar = cache(interpreter._get_np_dtype)
_patch_tensor = interpreter._patch_lang_tensor


def _numpy_dtype(dtype: Any) -> Any:
    return _numpy_dtype_of_scalar(interpreter.tl.uint64 if dtype.scalar.is_ptr() else dtype.scalar)


def _patch_tensor_and_its_index(tensor: Any, scope: Any) -> None:
    # Triton 3.6 turns a loop's bound into an int in a way that NumPy 2.4 refuses.
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda bound: int(bound.handle.data.item()))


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
        np.errstate(all="ignore"),  # kernels rely on infinities, of which a GPU does not warn
        patch.object(interpreter.InterpretedFunction, "__call__", call_helper),
        patch.object(interpreter, "_get_np_dtype", _numpy_dtype),
        patch.object(interpreter, "_patch_lang_tensor", _patch_tensor_and_its_index),
        # Its overflow checks feed an assert that is off outside debug mode.
        patch.object(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
    ):
        yield

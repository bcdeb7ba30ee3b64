"""The modes in which generation runs. They belong to the thread, so the model and its other users never see them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

_DROPOUTS = (
    *(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout),
    *(torch.dropout, torch.alpha_dropout, torch.feature_dropout, torch.feature_alpha_dropout),
)


class _NoDropout(TorchFunctionMode):
    """For modules that are not ours, such as adapters, which cannot be told."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        return function(*args, **kwargs or {})


class Modes:
    """Remembers those of the call, since a stream's later steps may be read under others."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.inference, self.modules = torch.is_inference_mode_enabled(), list(model.modules())
        self.autocast = device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)

    @contextmanager
    def entered(self) -> Iterator[None]:
        # A cast in autocast's cache could be freed while a CUDA graph reads it, or be reused later without gradient.
        with (
            torch.inference_mode(self.inference),
            torch.no_grad(),
            torch.autocast(*self.autocast, cache_enabled=False),
            _NoDropout() if any(module.training for module in self.modules) else nullcontext(),
        ):
            yield

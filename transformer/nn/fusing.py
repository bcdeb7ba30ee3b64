"""When a kernel or a CUDA graph may stand in for a module instead of calling it."""

from typing import Any

from torch import Tensor, nn
from torch._subclasses import FakeTensor  # what a plain weight is while it is exported
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.modules import module as every_module


def _hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
        every_module._global_forward_hooks,
        every_module._global_forward_pre_hooks,
        every_module._global_backward_hooks,
        every_module._global_backward_pre_hooks,
    )


def hooks_of(module: nn.Module) -> list[Any]:
    return [hook for table in _hook_tables(module) for hook in table.values()]


def is_hooked(module: nn.Module) -> bool:
    """Whether a call runs Python beside the class's own `forward`."""
    return "forward" in vars(module) or any(_hook_tables(module))


def is_ordinary(tensor: Any) -> bool:
    """False for sharded, quantised and nested tensors, which torch's own ops dispatch on."""
    return type(tensor) in (nn.Parameter, Tensor, FakeTensor, FunctionalTensor) and not tensor.is_nested


def is_plain(module: nn.Module, kind: type[nn.Module] = nn.Linear) -> bool:
    """False under adapters, hooks, parametrisations, and sharded or quantised weights, all of which act in the call."""
    if type(module) is not kind or is_hooked(module):
        return False
    return not hasattr(module, "weight") or is_ordinary(module.weight)

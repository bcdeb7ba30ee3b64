"""When a kernel may stand in for a module instead of calling it."""

from torch import Tensor, nn


def is_plain(module: nn.Module, kind: type[nn.Module] = nn.Linear) -> bool:
    """False under adapters, hooks, parametrisations, and sharded or quantised weights, all of which act in the call."""
    if type(module) is not kind or "forward" in vars(module):
        return False
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return False
    return kind is not nn.Linear or type(module.weight) in (nn.Parameter, Tensor)

"""torch.fx and torch.jit.script cannot follow our modules. They say so, rather than fail somewhere inside."""

from typing import Any, NoReturn

from torch.fx import Proxy


def _refuse(module: object, tool: str) -> NoReturn:
    raise RuntimeError(
        f"{tool} cannot follow tritonformer's {type(module).__name__}: use torch.compile or torch.export"
    )


class Untraceable:
    def __prepare_scriptable__(self) -> NoReturn:
        _refuse(self, "torch.jit.script")

    def refuse_proxy(self, x: Any) -> None:
        if isinstance(x, Proxy):
            _refuse(self, "torch.fx.symbolic_trace")

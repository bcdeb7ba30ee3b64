"""The rotary op, for the stacks' fused QKV and for the queries and keys of a swapped model."""

from typing import NamedTuple

from torch import Tensor

from .. import reference
from .backends import runs_kernels
from .launching import Launcher, filled_by
from .op import Gradients, Op, Tensors, Wanted


class RotaryCall(NamedTuple):
    x: Tensor
    cos: Tensor
    sin: Tensor
    n_rotated: int


def _launcher() -> Launcher:
    from ..kernels.rotary import rotate

    def launch(results: Tensors, call: RotaryCall, transposed: bool) -> None:
        rotate(results[0], call.x, call.cos, call.sin, call.n_rotated, transposed)

    return launch


@filled_by(_launcher)
def rotate(call: RotaryCall, transposed: bool) -> tuple[Tensor]:
    return (call.x.new_empty(call.x.shape),)


class _Rotary(Op[RotaryCall]):
    name, record, returns = "rotary", RotaryCall, tuple[Tensor]

    def forward(self, call: RotaryCall, wanted: Wanted) -> tuple[Tensors, Tensors]:
        return rotate(call, False), ()

    def to_save(self, call: RotaryCall, outputs: Tensors) -> RotaryCall:
        """A rotation's gradient does not depend on what it turned."""
        return call._replace(x=call.cos)

    def backward(self, call: RotaryCall, kept: Tensors, d_outputs: Tensors, wanted: Wanted) -> Gradients:
        return {"x": rotate(call._replace(x=d_outputs[0]), True)[0]}

    def twin(self, call: RotaryCall) -> Tensors:
        return (reference.rotary(*call),)

    def twin_backward(self, call: RotaryCall, d_outputs: Tensors, wanted: Wanted) -> Gradients:
        transposed = -call.sin.roll(call.sin.shape[2] // 2, 2)
        return {"x": reference.rotary(d_outputs[0], call.cos, transposed, call.n_rotated)}


_rotary = _Rotary()


def rotary(x: Tensor, cos: Tensor, sin: Tensor, n_rotated: int) -> Tensor:
    """Rotate the first R elements of the first `n_rotated` heads of x [B, T, H, D], and copy the rest.

    `cos` and `sin` are [B or 1, T, R], as transformers makes them. They get no gradient.
    """
    call = RotaryCall(x, cos, sin, n_rotated)
    return (_rotary(call) if runs_kernels(x) else _rotary.twin(call))[0]

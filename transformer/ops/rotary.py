"""The rotary op, which the stacks apply to their packed QKV."""

from typing import NamedTuple

from torch import Tensor

from .. import reference
from .backends import runs_kernels
from .launching import Launcher, filled_by
from .op import Gradients, Op, Tensors, Wanted


class RotaryCall(NamedTuple):
    x: Tensor
    cos_sin: Tensor
    n_rotated: int


def _launcher() -> Launcher:
    from ..kernels.rotary import rotate

    def launch(results: Tensors, call: RotaryCall, inverse: bool) -> None:
        rotate(results[0], call.x, call.cos_sin, call.n_rotated, inverse)

    return launch


@filled_by(_launcher)
def rotate(call: RotaryCall, inverse: bool) -> tuple[Tensor]:
    return (call.x.new_empty(call.x.shape),)


class _Rotary(Op[RotaryCall]):
    name, record, returns = "rotary", RotaryCall, tuple[Tensor]

    def forward(self, call: RotaryCall, wanted: Wanted) -> tuple[Tensors, Tensors]:
        return rotate(call, False), ()

    def to_save(self, call: RotaryCall, outputs: Tensors) -> RotaryCall:
        """A rotation's gradient does not depend on what it turned."""
        return call._replace(x=call.cos_sin)

    def backward(self, call: RotaryCall, kept: Tensors, d_outputs: Tensors, wanted: Wanted) -> Gradients:
        return {"x": rotate(call._replace(x=d_outputs[0]), True)[0]}

    def twin(self, call: RotaryCall) -> Tensors:
        return (reference.rotary(*call),)

    def twin_backward(self, call: RotaryCall, d_outputs: Tensors, wanted: Wanted) -> Gradients:
        backwards = call.cos_sin * call.cos_sin.new_tensor([[1], [-1]])
        return {"x": reference.rotary(d_outputs[0], backwards, call.n_rotated)}


_rotary = _Rotary()


def rotary(x: Tensor, cos_sin: Tensor, n_rotated: int) -> Tensor:
    """Rotate the first `n_rotated` heads of x [B, T, H, D], and copy the rest.

    `cos_sin` is float32 [B or 1, T, 2, D / 2]: each token's cosines, then its sines.
    """
    call = RotaryCall(x, cos_sin, n_rotated)
    return (_rotary(call) if runs_kernels(x) else _rotary.twin(call))[0]

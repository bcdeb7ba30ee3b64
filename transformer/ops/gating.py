"""The gated_activation op: the middle of a feed-forward network whose projections are called as modules."""

from typing import NamedTuple

from torch import Tensor

from .. import reference
from .backends import runs_kernels
from .launching import Launcher, filled_by
from .op import Gradients, Op, Tensors, Wanted
from .tensors import as_rows, empty_if


class GatingCall(NamedTuple):
    gate_up: Tensor  # [rows, hidden]: the gate. Without `up`, [rows, 2 × hidden]: the gate and then that.
    up: Tensor | None
    activation: str


def _halves(gate_up: Tensor, up: Tensor | None) -> Tensors:
    return gate_up.tensor_split(2, dim=1) if up is None else (gate_up, up)


def _launcher() -> Launcher:
    from ..kernels.gating import launch_gating

    def launch(results: Tensors, call: GatingCall, d_out: Tensor | None = None) -> None:
        gate, up = _halves(call.gate_up, call.up)
        launch_gating(results if d_out is None else _halves(*results), gate, up, d_out, call.activation)

    return launch


@filled_by(_launcher)
def gating_forward(call: GatingCall) -> tuple[Tensor]:
    n_rows, width = call.gate_up.shape
    return (call.gate_up.new_empty((n_rows, width // 2 if call.up is None else width)),)


@filled_by(_launcher)
def gating_backward(call: GatingCall, d_out: Tensor) -> tuple[Tensor, Tensor | None]:
    return call.gate_up.new_empty(call.gate_up.shape), empty_if(True, call.up)


class _Gating(Op[GatingCall]):
    name, record, returns = "gated_activation", GatingCall, tuple[Tensor]

    def forward(self, call: GatingCall, wanted: Wanted) -> tuple[Tensors, Tensors]:
        return gating_forward(call), ()

    def backward(self, call: GatingCall, kept: Tensors, d_outputs: Tensors, wanted: Wanted) -> Gradients:
        return dict(zip(("gate_up", "up"), gating_backward(call, d_outputs[0]), strict=True))

    def twin(self, call: GatingCall) -> Tensors:
        return (reference.gated_activation(*call),)


_gating = _Gating()


def gated_activation(gate_up: Tensor, up: Tensor | None, activation: str) -> Tensor:
    """activation(gate) × up. Without `up`, the two are the halves of the last axis of `gate_up`."""
    are_alike = gate_up.shape[-1] % 2 == 0 if up is None else up.shape == gate_up.shape and up.dtype is gate_up.dtype
    if not (are_alike and runs_kernels(gate_up)):
        return reference.gated_activation(gate_up, up, activation)
    (out,) = _gating(GatingCall(as_rows(gate_up), None if up is None else as_rows(up), activation))
    return out.view(*gate_up.shape[:-1], out.shape[1])

"""The first launch of each half of a block in a decoding step: its norm and first projection. It has no gradient."""

from typing import NamedTuple

from torch import Tensor

from .backends import runs_kernels
from .launching import Launcher, filled_by
from .op import Tensors
from .tensors import autocast_dtype, empty_if

_MOST_ROWS, _MOST_ELEMENTS = 16, 16384  # a program holds all the rows at once


class NormedProjection(NamedTuple):
    """activation(gate(h)) × up(h), activation(up(h)) or up(h), where h = norm(x + residual). Vectors are dense."""

    x: Tensor
    residual: Tensor | None
    gain: Tensor | None
    shift: Tensor | None
    w_up: Tensor
    b_up: Tensor | None
    w_gate: Tensor | None
    b_gate: Tensor | None
    eps: float
    centred: bool
    activation: str | None

    def suits_kernel(self) -> bool:
        x, width = self.x, self.x.shape[-1]
        n_rows = x.numel() // width
        padded_rows = next((rows for rows in (1, 2, 4, 8, _MOST_ROWS) if 0 < n_rows <= rows), None)
        if padded_rows is None or padded_rows * width > _MOST_ELEMENTS or autocast_dtype(x) is not None:
            return False
        operands = (self.residual, self.w_up, self.w_gate)
        return all(each is None or each.dtype is x.dtype for each in operands) and runs_kernels(x)


def _launcher() -> Launcher:
    from ..kernels.normed_projection import project

    def launch(results: Tensors, call: NormedProjection) -> None:
        out, summed = results
        project(out, summed, *call)

    return launch


@filled_by(_launcher)
def normed_projection(call: NormedProjection) -> tuple[Tensor, Tensor | None]:
    """With x + residual."""
    return call.x.new_empty((*call.x.shape[:-1], call.w_up.shape[0])), empty_if(True, call.residual)

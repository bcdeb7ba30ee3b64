"""The feed_forward op."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from .. import reference
from .backends import runs_kernels
from .checks import check_probability, check_rows, check_tensor
from .launching import Launcher, filled_by
from .op import Gradients, Op, Tensors, Wanted
from .tensors import as_rows, autocast, contiguous, dropout_seed, empty_if


class FeedForwardCall(NamedTuple):
    x: Tensor  # [rows, width]
    w_up: Tensor
    w_down: Tensor
    b_up: Tensor | None
    b_down: Tensor | None
    w_gate: Tensor | None
    b_gate: Tensor | None
    seed: Tensor | None
    dropout_p: float
    activation: str


def _up_launcher() -> Launcher:
    from ..kernels.feed_forward import forward

    def launch(results: Tensors, call: FeedForwardCall, *_: Any) -> None:
        hidden, up, gate = results
        parameters = call.w_up, call.w_gate, call.b_up, call.b_gate
        forward(hidden, up, gate, call.x, *parameters, call.seed, call.dropout_p, call.activation)

    return launch


@filled_by(_up_launcher)
def feed_forward_up(call: FeedForwardCall, keep_inputs: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The hidden layer and, to keep for the backward pass, the up and gate projections that it came from."""
    hidden = call.x.new_empty((call.x.shape[0], call.w_up.shape[0]))
    return hidden, empty_if(keep_inputs, hidden), empty_if(keep_inputs and call.w_gate is not None, hidden)


def _backward_launcher() -> Launcher:
    from ..kernels.feed_forward import backward

    def launch(
        results: Tensors, call: FeedForwardCall, up: Tensor, gate: Tensor | None, d_out: Tensor, *_: Any
    ) -> None:
        hidden, d_up, d_gate, d_b_up, d_b_gate = results
        options = call.seed, call.dropout_p, call.activation
        backward(hidden, d_up, d_gate, d_b_up, d_b_gate, d_out, call.w_down, up, gate, *options)

    return launch


@filled_by(_backward_launcher)
def feed_forward_backward(
    call: FeedForwardCall, up: Tensor, gate: Tensor | None, d_out: Tensor, wanted: list[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """The hidden layer again, the gradients of `up` and `gate`, and those of their biases."""
    want_hidden, want_projections, want_b_up, want_b_gate = wanted
    d_up, d_gate = empty_if(want_projections, up), empty_if(want_projections, gate)
    return empty_if(want_hidden, up), d_up, d_gate, empty_if(want_b_up, call.b_up), empty_if(want_b_gate, call.b_gate)


class _FeedForward(Op[FeedForwardCall]):
    name, record, returns = "feed_forward", FeedForwardCall, tuple[Tensor]

    def forward(self, call: FeedForwardCall, wanted: Wanted) -> tuple[Tensors, Tensors]:
        hidden, up, gate = feed_forward_up(call, bool(wanted))
        return (F.linear(hidden, call.w_down, call.b_down),), (up, gate)

    def backward(self, call: FeedForwardCall, kept: Tensors, d_outputs: Tensors, wanted: Wanted) -> Gradients:
        (up, gate), d_out = kept, d_outputs[0].contiguous()
        needs_projections = bool(wanted.keys() - {"w_down", "b_down"})
        parts = ["w_down" in wanted, needs_projections, "b_up" in wanted, "b_gate" in wanted]
        results: Any = feed_forward_backward(call, up, gate, d_out, parts) if any(parts) else [None] * 5
        hidden, d_up, d_gate, d_b_up, d_b_gate = results
        gradients = {"b_up": d_b_up, "b_gate": d_b_gate, "w_down": None if hidden is None else d_out.T @ hidden}
        del hidden, results  # before the other gradients are allocated

        if "x" in wanted:
            gradients["x"] = d_up @ call.w_up if d_gate is None else (d_up @ call.w_up).addmm_(d_gate, call.w_gate)
        return gradients | {
            "b_down": d_out.sum(0) if "b_down" in wanted else None,
            "w_up": d_up.T @ call.x if "w_up" in wanted else None,
            "w_gate": d_gate.T @ call.x if "w_gate" in wanted else None,
        }

    def twin(self, call: FeedForwardCall) -> Tensors:
        return (reference.feed_forward(**{name: value for name, value in call._asdict().items() if name != "seed"}),)


_feed_forward = _FeedForward()


def feed_forward(
    x: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    *,
    activation: str = "gelu",
    w_gate: Tensor | None = None,
    b_gate: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """down(dropout(activation(up(x)))) or, with `w_gate`, down(dropout(activation(gate(x)) × up(x))).

    Weights are laid out as in nn.Linear. `activation` is "relu", "gelu", "gelu_tanh" or "silu".
    """
    x, w_up, w_down, b_up, b_down, w_gate, b_gate = autocast(x, w_up, w_down, b_up, b_down, w_gate, b_gate)
    check_rows("x", x)
    if w_up.dim() != 2 or w_down.dim() != 2:
        raise ValueError(f"w_up and w_down must be 2-D, not of shapes {tuple(w_up.shape)} and {tuple(w_down.shape)}")
    *leading, width = x.shape
    n_hidden, out_width = w_up.shape[0], w_down.shape[0]
    check_tensor("w_up", w_up, x, x.dtype, (n_hidden, width))
    check_tensor("w_gate", w_gate, x, x.dtype, (n_hidden, width))
    check_tensor("w_down", w_down, x, x.dtype, (out_width, n_hidden))
    check_tensor("b_up", b_up, x, x.dtype, (n_hidden,))
    check_tensor("b_gate", b_gate, x, x.dtype, (n_hidden,))
    check_tensor("b_down", b_down, x, x.dtype, (out_width,))
    check_probability("dropout_p", dropout_p)
    if b_gate is not None and w_gate is None:
        raise ValueError("b_gate was given without w_gate")
    if activation not in reference.ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(reference.ACTIVATIONS)}, not {activation!r}")

    on_kernels, rows = runs_kernels(x), as_rows(x)
    seed = dropout_seed(dropout_p, x) if on_kernels else None
    call = FeedForwardCall(
        rows, w_up, w_down, contiguous(b_up), b_down, w_gate, contiguous(b_gate), seed, float(dropout_p), activation
    )
    (out,) = _feed_forward(call) if on_kernels else _feed_forward.twin(call)
    return out.view(*leading, out_width)

"""The feed_forward op."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import reference
from .autograd import apply, autocast, contiguous, dropout_seed, empty_if, needs_grad, refuse_second_derivative
from .backends import runs_kernels
from .checks import check_probability, check_rows, check_tensor
from .launching import filled_by


@filled_by("feed_forward:forward")
def feed_forward_up(
    x: Tensor,
    w_up: Tensor,
    w_gate: Tensor | None,
    b_up: Tensor | None,
    b_gate: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    activation: str,
    *,
    keep_inputs: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The hidden layer and, to keep for the backward pass, the up and gate projections that it came from."""
    hidden = x.new_empty((x.shape[0], w_up.shape[0]))
    return hidden, empty_if(keep_inputs, hidden), empty_if(keep_inputs and w_gate is not None, hidden)


@filled_by("feed_forward:backward")
def feed_forward_backward(
    d_out: Tensor,
    w_down: Tensor,
    up: Tensor,
    gate: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    activation: str,
    *,
    wanted: list[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """The hidden layer again, the gradients of `up` and `gate`, and those of their biases."""
    want_hidden, want_projections, *want_biases = wanted
    d_b_up, d_b_gate = (up.new_empty(up.shape[1]) if want else None for want in want_biases)
    return (
        empty_if(want_hidden, up),
        empty_if(want_projections, up),
        empty_if(want_projections, gate),
        d_b_up,
        d_b_gate,
    )


class _FeedForward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        w_down: Tensor,
        b_down: Tensor | None,
        x: Tensor,
        w_up: Tensor,
        w_gate: Tensor | None,
        b_up: Tensor | None,
        b_gate: Tensor | None,
        seed: Tensor | None,
        dropout_p: float,
        activation: str,
    ) -> Tensor:
        hidden, up, gate = feed_forward_up(x, w_up, w_gate, b_up, b_gate, seed, dropout_p, activation, keep_inputs=True)
        ctx.save_for_backward(x, w_up, w_gate, w_down, up, gate, seed)
        ctx.dropout_p, ctx.activation = dropout_p, activation
        return F.linear(hidden, w_down, b_down)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("feed_forward")
        x, w_up, w_gate, w_down, up, gate, seed = ctx.saved_tensors
        want_w_down, want_b_down, want_x, want_w_up, want_w_gate, want_b_up, want_b_gate = ctx.needs_input_grad[:7]
        wanted = [want_w_down, any(ctx.needs_input_grad[2:7]), want_b_up, want_b_gate]
        d_out = d_out.contiguous()
        results: Any = [None] * 5
        if any(wanted):
            results = feed_forward_backward(d_out, w_down, up, gate, seed, ctx.dropout_p, ctx.activation, wanted=wanted)
        hidden, d_up, d_gate, d_b_up, d_b_gate = results
        d_w_down = d_out.T @ hidden if want_w_down else None
        del hidden, results  # before the other gradients are allocated

        dx = None
        if want_x:
            dx = d_up @ w_up if d_gate is None else (d_up @ w_up).addmm_(d_gate, w_gate)
        d_b_down = d_out.sum(0) if want_b_down else None
        d_w_up = d_up.T @ x if want_w_up else None
        d_w_gate = d_gate.T @ x if want_w_gate else None
        return d_w_down, d_b_down, dx, d_w_up, d_w_gate, d_b_up, d_b_gate, None, None, None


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

    if not runs_kernels(x):
        return reference.feed_forward(
            x, w_up, w_down, b_up, b_down, activation=activation, w_gate=w_gate, b_gate=b_gate, dropout_p=dropout_p
        )

    rows = x.reshape(math.prod(leading), width)
    args = (
        rows,
        w_up,
        w_gate,
        contiguous(b_up),
        contiguous(b_gate),
        dropout_seed(dropout_p, x),
        float(dropout_p),
        activation,
    )
    if needs_grad(x, w_up, w_down, b_up, b_down, w_gate, b_gate):
        out = apply(_FeedForward, w_down, b_down, *args)
    else:
        out = F.linear(feed_forward_up(*args, keep_inputs=False)[0], w_down, b_down)
    return out.view(*leading, out_width)

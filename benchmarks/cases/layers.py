"""Norms, the feed-forward network and the loss."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tritonformer as tf
from tritonformer import reference

from ..timing import DEVICE
from .case import DTYPE, OURS, Case, Problem, compiled, error_from, installed, peers_of, random, with_backward


def _liger(name: str) -> Any:
    return installed("liger_kernel.transformers.functional", f"liger_{name}")


def _error(twin: Callable[..., Any], *inputs: Tensor) -> Callable[[Tensor], float]:
    return error_from(lambda: twin(*(tensor.float() for tensor in inputs)))


def _residual_norm(rows: int, width: int, centred: bool) -> Problem:
    inputs = [random(rows, width), random(rows, width), random(width), *([random(width)] if centred else [])]

    def fused(op: Callable[..., Any]) -> Callable[..., Any]:
        return lambda x, residual, *parameters: op(x, *parameters, residual=residual, eps=1e-5)

    def eager(x: Tensor, residual: Tensor, *parameters: Any) -> tuple[Tensor, Tensor]:
        norm: Any = F.layer_norm if centred else F.rms_norm
        summed = x + residual
        return norm(summed, (width,), *parameters, eps=1e-5), summed

    def liger(x: Tensor, residual: Tensor, *parameters: Tensor) -> Any:
        if not centred:
            return _liger("fused_add_rms_norm")(x, residual, *parameters, 1e-5, in_place=False)
        summed = x + residual
        return _liger("layer_norm")(summed, *parameters, 1e-5), summed

    functions = {
        OURS: fused(tf.layer_norm if centred else tf.rms_norm),
        "naive": fused(reference.layer_norm if centred else reference.rms_norm),
        "eager": eager,
        "torch.compile": compiled(eager),
        "Liger": liger,
    }
    # Forward reads two tensors and writes two; backward reads three and writes one.
    return Problem(
        peers_of(functions, *inputs), _error(lambda *args: eager(*args)[0], *inputs), bytes_moved=8 * inputs[0].nbytes
    )


def _norm_module(rows: int, width: int, trained: bool) -> Problem:
    x = random(rows, width, trained=trained)
    ours, torchs = (
        kind(width, device=DEVICE, dtype=DTYPE).requires_grad_(trained) for kind in (tf.LayerNorm, nn.LayerNorm)
    )
    modules = {OURS: ours, "eager": torchs, "torch.compile": compiled(torchs)}
    peers: Any = {
        name: partial(with_backward, partial(module, x), [x, *module.parameters()]) for name, module in modules.items()
    }
    return Problem(peers, _error(reference.layer_norm, x), bytes_moved=(5 if trained else 2) * x.nbytes)


def norm_cases(toy: bool) -> Iterator[Case]:
    rows = 8 if toy else 16384
    for name, centred in (("layer_norm", True), ("rms_norm", False)):
        for width in (48,) if toy else (768, 1600, 4096, 8192):
            problem, headline = partial(_residual_norm, rows, width, centred), not centred and width in (48, 4096)
            yield Case(f"residual + {name}, width {width}", problem, "norm", graphed=True, headline=headline)
    yield Case("LayerNorm module", partial(_norm_module, rows, 48 if toy else 1024, trained=True))
    yield Case("small call, LayerNorm", partial(_norm_module, 8, 768, trained=False), "host")


def _feed_forward(rows: int, width: int, gated: bool, trained: bool = True) -> Problem:
    hidden = 8 * width // 3 // 64 * 64 if gated else 4 * width
    make = partial(random, trained=trained)
    inputs = [make(rows, width), make(hidden, width, scale=width**-0.5), make(width, hidden, scale=hidden**-0.5)]
    inputs += [make(hidden, width, scale=width**-0.5)] if gated else [make(hidden), make(width)]

    def bound(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return (lambda x, up, down, gate: op(x, up, down, w_gate=gate, activation="silu")) if gated else op

    eager = bound(reference.feed_forward)
    functions = {OURS: bound(tf.feed_forward), "eager": eager, "torch.compile": compiled(eager)}
    if trained and width <= 768:  # where a product with a fused epilogue may beat cuBLAS
        functions["torch.compile, autotuned"] = compiled(eager, autotuned=True)
    if gated:
        functions["Liger"] = lambda x, up, down, gate: F.linear(
            _liger("swiglu")(F.linear(x, gate), F.linear(x, up)), down
        )
    flops = (3 if trained else 1) * (3 if gated else 2) * 2 * rows * width * hidden
    return Problem(peers_of(functions, *inputs), _error(eager, *inputs), flops)


def _loss(tokens: int, width: int, n_classes: int) -> Problem:
    inputs = [random(tokens, width), random(n_classes, width, scale=2 * width**-0.5)]
    target = torch.randint(n_classes, (tokens,), device=DEVICE)

    def eager(hidden: Tensor, weight: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(hidden, weight), target)

    def chunked(hidden: Tensor, weight: Tensor) -> Tensor:
        options = installed("torch.nn", "LinearCrossEntropyOptions")()  # without them it holds all the logits
        return F.linear_cross_entropy(hidden, weight, target, options=options)

    functions: dict[str, Callable[..., Any]] = {
        OURS: partial(tf.linear_cross_entropy, target=target),
        "naive": partial(reference.linear_cross_entropy, target=target),
        "eager": eager,
        "torch.compile": compiled(eager),
        "torch's linear_cross_entropy": chunked,
        "Liger": lambda hidden, weight: _liger("fused_linear_cross_entropy")(hidden, weight, target),
    }
    return Problem(peers_of(functions, *inputs), _error(eager, *inputs), 3 * 2 * tokens * width * n_classes)


def product_cases(toy: bool) -> Iterator[Case]:
    rows = 20 if toy else 16384
    for width, gated in (
        ((48, False), (48, True)) if toy else ((768, False), (1600, False), (4096, False), (768, True), (4096, True))
    ):
        target = "feed-forward 768" if width <= 768 else "feed-forward"
        yield Case(
            f"feed_forward, {'SwiGLU' if gated else 'GELU'}, width {width}",
            partial(_feed_forward, rows, width, gated),
            target,
            headline=width == 768 and not gated,
        )
    yield Case("small call, feed_forward", partial(_feed_forward, 1, 48 if toy else 768, False, trained=False), "host")
    for tokens, width, n_classes in (
        ((8, 16, 50),) if toy else ((8192, 768, 50257), (1000, 1600, 50257), (8192, 4096, 128256))
    ):
        yield Case(f"linear_cross_entropy, {tokens} × {width} × {n_classes}", partial(_loss, tokens, width, n_classes))

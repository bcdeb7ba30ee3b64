"""The one rule by which a kernel's outputs and gradients are judged, against the reference in float64.

In the largest element and in the L2 norm alike, the error may be at most

    c × (the result's epsilon × its size + the reference's own error in float32)

where c is 2 in half precision and 8 in float32. Only an element whose terms cancel, or were rounded more coarsely
than the result is, is first excused that rounding (noise.py). Infinities must match exactly.
"""

import math
from collections.abc import Callable, Collection
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .dropout import KernelDropout
from .noise import NOISE_OF, Noise, epsilon_of

Tensors = dict[str, Tensor]


class Verdict(NamedTuple):
    """Both are relative to the exact result's size, where it has one."""

    error: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed  # false for NaN

    @property
    def severity(self) -> float:
        return self.error / (self.allowed or 1) if self.passed else math.inf


def _distance(result: Tensor, exact: Tensor) -> Tensor:
    return torch.where(result == exact, 0.0, result.detach().double() - exact.detach()).abs()


def _norm(tensor: Tensor, order: float) -> float:
    return torch.linalg.vector_norm(tensor.detach().double(), order).item() if tensor.numel() else 0.0


class Standard(NamedTuple):
    """What one result is held to.

    Attributes:
        exact, single: the reference's results in float64 and in float32.
        noise: for each element, the size of its terms times the epsilon at which they are rounded.
        epsilon: that of `dtype`, if not given.
    """

    dtype: torch.dtype
    exact: Tensor
    single: Tensor
    noise: Tensor | float = 0.0
    epsilon: float | None = None

    def judge(self, result: Tensor) -> Verdict:
        """The worse of the verdicts in the two norms."""
        if result.shape != self.exact.shape or result.dtype != self.dtype:
            return Verdict(math.inf, 0.0)
        limits = torch.finfo(self.dtype)
        epsilon, factor = self.epsilon or limits.eps, 8 if self.dtype is torch.float32 else 2
        finite = self.exact.detach().double().nan_to_num(0, 0, 0)
        excused = factor / 2 * (self.noise - epsilon * finite.abs()).clamp(min=0) + limits.tiny * limits.eps
        error = (_distance(result, self.exact) - excused).clamp(min=0)
        own_error = _distance(self.single, self.exact).nan_to_num(0, 0, 0)  # an overflow excuses nothing

        def verdict(order: float) -> Verdict:
            size = _norm(finite, order)
            allowed = factor * (epsilon * size + _norm(own_error, order))
            return Verdict(_norm(error, order) / (size or 1), allowed / (size or 1))

        return max(verdict(math.inf), verdict(2), key=lambda verdict: verdict.severity)


def _outputs(results: Tensor | tuple[Tensor, ...]) -> Tensors:
    return {f"output {n}": output for n, output in enumerate((results,) if isinstance(results, Tensor) else results)}


def _run(
    op: Callable[..., Any], inputs: Tensors, frozen: Collection[str], options: dict[str, Any], upstream: list[Tensor]
) -> Tensors:
    """The outputs and every input's gradient. The first run draws `upstream`, and the others reuse it."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items() if name not in frozen}
    outputs = _outputs(op(**inputs | leaves, **options))
    if not upstream:  # on the CPU, so that every device is given the same problem
        upstream += [torch.randn(output.shape).to(output) for output in outputs.values()]
    if not leaves:
        return outputs
    incoming = [gradient.to(output) for gradient, output in zip(upstream, outputs.values(), strict=True)]
    gradients = torch.autograd.grad(list(outputs.values()), list(leaves.values()), incoming, materialize_grads=True)
    return outputs | {f"d_{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}


def run_with_standards(
    op: Callable[..., Any],
    twin: Callable[..., Any],
    inputs: Tensors,
    options: dict[str, Any] | None = None,
    noise: Noise | None = None,
    exact_dtype: torch.dtype = torch.float64,
    frozen: Collection[str] = (),
) -> dict[str, tuple[Tensor, Standard]]:
    """Each output of `op` and the gradient of each of `inputs` that is not `frozen`, with what `twin` holds it to.

    `noise` is needed only if `twin` is not one of the reference's own functions.
    """
    options, noise = options or {}, noise or NOISE_OF.get(twin)
    device = next(iter(inputs.values())).device
    upstream: list[Tensor] = []

    def replaying(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Every run draws the same dropout seed, and so the same mask."""
        dropout = KernelDropout() if options.get("dropout_p") else nullcontext()
        with torch.random.fork_rng([device] if device.type == "cuda" else []), dropout:
            return function(*args, **kwargs)

    results = replaying(_run, op, inputs, frozen, options, upstream)
    exact, single = (
        replaying(_run, twin, {name: tensor.to(dtype) for name, tensor in inputs.items()}, frozen, options, upstream)
        for dtype in (exact_dtype, torch.float32)
    )
    dtypes = _outputs(replaying(twin, **inputs, **options)) | {f"d_{name}": tensor for name, tensor in inputs.items()}
    noises = (
        {} if noise is None else replaying(noise, [gradient.double() for gradient in upstream], **inputs, **options)
    )

    def standard(name: str) -> Standard:
        dtype = dtypes[name].dtype
        # Under TF32, float32 inputs are multiplied with fewer bits than they have.
        is_tf32 = dtype is torch.float32 and all(tensor.dtype is dtype for tensor in inputs.values())
        epsilon = epsilon_of(dtype, multiplied=is_tf32)
        return Standard(dtype, exact[name], single[name], noises.get(name, 0.0), epsilon)

    return {name: (result, standard(name)) for name, result in results.items()}


def compare(*args: Any, **kwargs: Any) -> dict[str, Verdict]:
    """The verdict on each result of `run_with_standards`."""
    return {name: standard.judge(result) for name, (result, standard) in run_with_standards(*args, **kwargs).items()}

"""The one rule by which a kernel's outputs and gradients are judged.

Against the reference in float64, the error may be at most c × (the reference's own error in the same dtype +
that dtype's epsilon × size), where c is 2 in half precision and 8 in float32. The size is the largest exact
value or, where terms cancel, the largest term. Infinities must match exactly.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import reference

Tensors = dict[str, Tensor]
TermSizes = Callable[[dict[str, Any], Sequence[Tensor]], dict[str, float]]


class Verdict(NamedTuple):
    error: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed  # false for NaN


def _largest(tensor: Tensor) -> float:
    return tensor.abs().max().item() if tensor.numel() else 0.0


def judge(result: Tensor, exact: Tensor, naive: Tensor, dtype: torch.dtype, term_size: float = 0.0) -> Verdict:
    """`exact` and `naive` come from the reference, in float64 and in `dtype`."""
    if result.shape != naive.shape or result.dtype != naive.dtype:
        return Verdict(math.inf, 0.0)
    result, exact, naive = (tensor.detach().double() for tensor in (result, exact, naive))
    error, naive_error = (torch.where(tensor == exact, 0.0, tensor - exact) for tensor in (result, naive))
    size = max(_largest(exact.nan_to_num(0, 0, 0)), term_size)
    # Where the naive result overflows, it excuses nothing.
    slack = _largest(naive_error.nan_to_num(0, 0, 0)) + torch.finfo(dtype).eps * size
    return Verdict(_largest(error), (8 if dtype is torch.float32 else 2) * slack)


def _run(
    op: Callable[..., Any], inputs: Tensors, frozen: Collection[str], options: dict[str, Any], upstream: list[Tensor]
) -> Tensors:
    """The outputs and every input's gradient. The first run draws `upstream`, and the others reuse it."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items() if name not in frozen}
    outputs = op(**inputs | leaves, **options)
    outputs = (outputs,) if isinstance(outputs, Tensor) else outputs
    if not upstream:
        upstream += [torch.randn_like(output) for output in outputs]
    incoming = [gradient.to(output.dtype) for gradient, output in zip(upstream, outputs, strict=True)]
    gradients = torch.autograd.grad(outputs, list(leaves.values()), incoming, materialize_grads=True)
    results = {f"output {index}": output for index, output in enumerate(outputs)}
    return results | {f"d_{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}


def compare(
    op: Callable[..., Any],
    twin: Callable[..., Any],
    inputs: Tensors,
    options: dict[str, Any] | None = None,
    term_sizes: TermSizes | None = None,
    exact_dtype: torch.dtype = torch.float64,
    frozen: Collection[str] = (),
) -> dict[str, Verdict]:
    """Judge `op` against `twin` in each output and in the gradient of each of `inputs` that is not `frozen`."""
    options = options or {}
    dtype = max((tensor.dtype for tensor in inputs.values()), key=lambda dtype: torch.finfo(dtype).eps)
    widened = {name: tensor.to(exact_dtype) for name, tensor in inputs.items()}
    upstream: list[Tensor] = []
    results = _run(op, inputs, frozen, options, upstream)
    naive, exact = (_run(twin, inputs, frozen, options, upstream), _run(twin, widened, frozen, options, upstream))
    sizes = term_sizes(widened | options, [gradient.to(exact_dtype) for gradient in upstream]) if term_sizes else {}
    return {
        name: judge(result, exact[name], naive[name], dtype, sizes.get(name, 0.0)) for name, result in results.items()
    }


def attention_terms(arguments: dict[str, Any], upstream: Sequence[Tensor]) -> dict[str, float]:
    """A score's gradient is a difference between dO·Vᵀ and its mean over the row."""
    q, k, v = (arguments[name].nan_to_num() for name in "qkv")
    scale = reference.default_scale(q) if arguments.get("scale") is None else abs(arguments["scale"])
    term = _largest(upstream[0].unflatten(1, (v.shape[1], -1)) @ v[:, :, None].mT) if q.numel() else 0.0
    return {
        "d_q": scale * term * _largest(k),
        "d_k": scale * term * _largest(q),
        "d_bias": term,
        "d_relative_bias": term,
    }


def norm_terms(arguments: dict[str, Any], upstream: Sequence[Tensor]) -> dict[str, float]:
    """An input's gradient is the incoming one, over the row's deviation, less its projections."""
    summed = arguments["x"] + arguments.get("residual", 0)
    centred = summed - summed.mean(-1, keepdim=True) if arguments.get("bias") is not None else summed
    inverse = torch.rsqrt(centred.square().mean(-1, keepdim=True) + arguments.get("eps", 1e-5))
    term = _largest(upstream[0] * arguments.get("weight", 1) * inverse)
    return {"d_x": term, "d_residual": term}

"""What rounding on the way does to each element of an op's results, however right the kernel is.

Each function takes the incoming gradients and then the op's arguments. For a result that is a sum, it gives the
root of the sum of its squared terms, times the epsilon at which they are rounded. That exceeds the result's own
rounding only where the terms cancel, or where the result has more bits than they do.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import reference
from ..ops.sequence_checks import offsets_of
from ..reference.attend import with_sinks
from ..reference.sequences import gathered, split_sequences

Noise = Callable[..., dict[str, Tensor]]
_TF32_EPSILON = 2.0**-10
_FLOAT32_EPSILON = torch.finfo(torch.float32).eps


def epsilon_of(dtype: torch.dtype, multiplied: bool = True) -> float:
    is_tf32 = multiplied and dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return _TF32_EPSILON if is_tf32 else torch.finfo(dtype).eps


def _scaled(epsilon: float, **squares: Tensor) -> dict[str, Tensor]:
    return {name.replace("output_", "output "): epsilon * square.detach().sqrt() for name, square in squares.items()}


def _attention_squares(
    epsilon: float,
    upstream: list[Tensor],
    biases: dict[str, Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    **options: Any,
) -> dict[str, Tensor]:
    """Weights, outputs and score gradients are rounded. The last are differences from delta, which is dO·O."""
    d_out, (_, kv_heads, n_slots, _) = upstream[0], k.shape
    k, v = (x.repeat_interleave(q.shape[1] // kv_heads, 1) for x in (k, v))
    scores = with_sinks(reference.attention_scores(q, k, **options), sinks)
    weights = reference.attention_weights(scores.detach())
    kept = F.dropout(weights[..., :n_slots], dropout_p)

    out, out_terms = kept @ v, kept**2 @ v**2
    delta = (out * d_out).sum(3, keepdim=True)
    d_lse = upstream[1][..., None] if upstream[1:] else 0.0
    d_scores = F.pad(kept * (d_out @ v.mT), (0, int(sinks is not None))) - weights * (delta - d_lse)
    drift = weights * (d_out**2 * (out**2 + out_terms)).sum(3, keepdim=True).sqrt()  # from delta: one for a whole row

    squares = {}
    if scores.requires_grad:  # a bias's gradient sums those of the scores unrounded, and autograd knows which of them
        variance = drift**2 + (_FLOAT32_EPSILON / epsilon * d_scores) ** 2
        sums = torch.autograd.grad(scores, list(biases.values()), variance, materialize_grads=True)
        squares = {f"d_{name}": each for name, each in zip(biases, sums, strict=True)}
    weights, d_scores, drift = (x[..., :n_slots] for x in (weights, d_scores, drift))
    scale = q.shape[3] ** -0.5 if options.get("scale") is None else options["scale"]
    slope: Any = scale
    if options.get("softcap") is not None:  # 1 − tanh² cancels too, but in float32
        slope = scale * (1 - (scale * q @ k.mT / options["softcap"]).tanh() ** 2 + _FLOAT32_EPSILON / epsilon)
    return squares | {
        "output_0": out_terms,
        "output_1": (_FLOAT32_EPSILON / epsilon) ** 2 * (1 + (weights * (scale**2 * q**2 @ k.mT**2)).sum(3)),
        "d_q": (slope * d_scores) ** 2 @ k**2 + (slope * drift @ k) ** 2,
        "d_k": ((slope**2 * (d_scores**2 + drift**2)).mT @ q**2).unflatten(1, (kv_heads, -1)).sum(2),
        "d_v": (kept.mT**2 @ d_out**2).unflatten(1, (kv_heads, -1)).sum(2),
    }


@torch.enable_grad()
def attention_noise(upstream: list[Tensor], q: Tensor, k: Tensor, v: Tensor, **options: Any) -> dict[str, Tensor]:
    epsilon, cu_seqlens, table = epsilon_of(q.dtype), options.pop("cu_seqlens", None), options.pop("block_table", None)
    q, k, v = (x.detach().double().nan_to_num() for x in (q, k, v))
    cache = [options.pop(name, None) for name in ("cache_lengths", "cache_starts", "cache_rows")]
    k, v, options["cache_lengths"] = gathered(k, v, *cache, table)  # type: ignore[call-arg]
    names = [name for name in ("bias", "relative_bias", "sinks") if options.get(name) is not None]
    biases = {name: options[name].detach().double().requires_grad_() for name in names}
    options = {name: value for name, value in options.items() if name not in ("return_lse", "deterministic")} | biases
    if cu_seqlens is None:
        return _scaled(epsilon, **_attention_squares(epsilon, upstream, biases, q, k, v, **options))

    calls = list(split_sequences(q, k, v, cu_seqlens, table is not None, options))
    shares = zip(*(gradient.split([call["q"].shape[2] for call in calls], 2) for gradient in upstream), strict=True)
    parts = [
        _attention_squares(epsilon, list(share), biases, **call) for share, call in zip(shares, calls, strict=True)
    ]
    squares = {name: torch.cat([part[name] for part in parts], 2) for name in ("output_0", "output_1", "d_q")}
    squares |= {f"d_{n}": torch.stack([part[f"d_{n}"] for part in parts if f"d_{n}" in part]).sum(0) for n in biases}
    cu_seqlens_k = offsets_of(cu_seqlens, table is not None)[1]
    start = 0 if cu_seqlens_k is None else int(cu_seqlens_k[0])
    for name in ("d_k", "d_v"):
        keys = torch.cat([part[name] for part in parts[1:-1]], 0 if cu_seqlens_k is None else 2)
        squares[name] = F.pad(keys, (0, 0, start, k.shape[2] - start - keys.shape[2]))
    return _scaled(epsilon, **squares)


def _norm_noise(
    centred: bool,
    upstream: list[Tensor],
    x: Tensor,
    weight: Tensor | None = None,
    residual: Tensor | None = None,
    eps: float | None = None,
    **_: Any,
) -> dict[str, Tensor]:
    """Only the sum with a residual is rounded. An input's gradient is the incoming one less its projections."""
    epsilon = _FLOAT32_EPSILON if residual is None else torch.finfo(torch.result_type(x, residual)).eps
    summed, gain = x.double() + (0 if residual is None else residual), 1 if weight is None else weight.double()
    deviations = summed - summed.mean(-1, keepdim=True) if centred else summed
    variance = (deviations**2).mean(-1, keepdim=True) + (eps or (1e-5 if centred else 1e-6))
    normed = (summed**2 + (summed**2).mean(-1, keepdim=True) / x.shape[-1]) / variance
    d_normed = ((upstream[0] * gain) ** 2).mean(-1, keepdim=True)
    dx = d_normed / variance * (1 + normed / x.shape[-1])
    d_weight = (upstream[0] ** 2 * normed).sum_to_size(x.shape[-1])
    return _scaled(epsilon, output_0=normed * gain**2, d_x=dx, d_residual=dx, d_weight=d_weight)


def loss_noise(
    upstream: list[Tensor],
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    z_loss: float = 0.0,
) -> dict[str, Tensor]:
    """The products are rounded, as torch's own are. Each moves its logit, and the slope of a soft-cap."""
    rows, classes, counted = hidden.double().flatten(0, -2), weight.double(), target.flatten() != ignore_index
    scaled = F.linear(rows, classes, None if bias is None else bias.double()) * logit_scale
    logits = scaled if softcap is None else softcap * torch.tanh(scaled / softcap)
    slopes = 1 if softcap is None else 1 - (logits / softcap) ** 2
    moves, shares, mass = scaled * slopes, logits.softmax(1), 1 + 2 * z_loss * logits.logsumexp(1, keepdim=True)
    is_target = F.one_hot(target.flatten().long() * counted, len(classes))
    gradient = shares * mass - (1 - label_smoothing) * is_target - label_smoothing / len(classes)
    factors = counted / (counted.sum().clamp(min=1) if reduction == "mean" else 1)
    losses = ((gradient * moves * factors[:, None]) ** 2).sum(1)
    others = ((shares * moves) ** 2).sum(1, keepdim=True) - (shares * moves) ** 2
    d_logits = (shares * mass * slopes) ** 2 * (((1 - shares) * moves) ** 2 + others)
    if softcap is not None:
        d_logits += (gradient * 2 * logits * moves / softcap**2) ** 2
    d_logits = d_logits * (logit_scale * factors * upstream[0].flatten())[:, None] ** 2
    return _scaled(
        epsilon_of(hidden.dtype),
        output_0=losses.view(target.shape) if reduction == "none" else losses.sum(),
        d_hidden=(d_logits @ classes**2).view(hidden.shape),
        d_weight=d_logits.T @ rows**2,
        d_bias=d_logits.sum(0),
    )


NOISE_OF: dict[Callable[..., Any], Noise] = {
    reference.attention: attention_noise,
    reference.general_attention: attention_noise,
    reference.layer_norm: partial(_norm_noise, True),
    reference.rms_norm: partial(_norm_noise, False),
    reference.linear_cross_entropy: loss_noise,
}

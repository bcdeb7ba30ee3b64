"""Calls that between them reach every entry of the tile tables and every path through the kernels."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import reference
from ..kernels import configs
from ..kernels.attention.call import CacheUpdate
from ..kernels.attention.selection import HOPPER_SWITCH
from ..ops.attention import attention, general_attention
from ..ops.cross_entropy import linear_cross_entropy
from ..ops.feed_forward import feed_forward
from ..ops.gating import gated_activation
from ..ops.kv_cache import update_cache
from ..ops.norm import layer_norm, rms_norm
from ..ops.normed_projection import NormedProjection, normed_projection
from ..ops.rotary import rotary
from .rule import Standard, Verdict, run_with_standards


@dataclass
class Call:
    op: Callable[..., Any]
    inputs: dict[str, Tensor]
    options: dict[str, Any] = field(default_factory=dict)
    backward: bool = True
    tf32: bool = False
    hopper: bool = False  # whether those kernels may serve it
    exact_dtype: torch.dtype = torch.float64
    twin: Callable[..., Any] | None = None  # by default, the reference's function of the same name

    @contextmanager
    def _settings(self) -> Iterator[None]:
        settings = torch.backends.cuda.matmul
        previous, settings.fp32_precision = settings.fp32_precision, "tf32" if self.tf32 else "ieee"
        try:
            with patch.dict(os.environ, {} if self.hopper else {HOPPER_SWITCH: "0"}):
                yield
        finally:
            settings.fp32_precision = previous

    def run(self) -> None:
        leaves = {name: tensor.detach().requires_grad_(self.backward) for name, tensor in self.inputs.items()}
        with self._settings():
            outputs = self.op(**leaves, **self.options)
            if self.backward:
                torch.autograd.grad(outputs, list(leaves.values()), outputs)

    def run_with_standards(self) -> dict[str, tuple[Tensor, Standard]]:
        twin, frozen = self.twin or getattr(reference, self.op.__name__), () if self.backward else self.inputs
        with self._settings():
            return run_with_standards(self.op, twin, self.inputs, self.options, None, self.exact_dtype, frozen)

    def verdicts(self) -> dict[str, Verdict]:
        return {name: standard.judge(result) for name, (result, standard) in self.run_with_standards().items()}


def _updated(update: Callable[[CacheUpdate], tuple[Tensor, Tensor]], **fields: Any) -> tuple[Tensor, ...]:
    call = CacheUpdate(**fields | {name: fields[name].clone() for name in ("k_cache", "v_cache")})
    rotated_q, lengths = update(call)
    return rotated_q, call.k_cache, call.v_cache, lengths.float()


def _normed_projection(**fields: Any) -> tuple[Tensor, ...]:
    results = normed_projection(NormedProjection._make(map(fields.get, NormedProjection._fields)))
    return tuple(result for result in results if result is not None)


def _normed_then_projected(
    x: Tensor, eps: float, centred: bool, activation: str | None, **given: Any
) -> tuple[Tensor, ...]:
    norm: Any = partial(reference.layer_norm, bias=given.get("shift")) if centred else reference.rms_norm
    summed = x + given["residual"] if "residual" in given else x
    project = partial(F.linear, norm(summed, given.get("gain"), eps=eps))
    out = project(given["w_up"], given.get("b_up"))
    if "w_gate" in given:
        out = out * reference.ACTIVATIONS[activation or ""](project(given["w_gate"], given.get("b_gate")))
    elif activation is not None:
        out = reference.ACTIVATIONS[activation](out)
    return (out, summed) if "residual" in given else (out,)


class Maker:
    """Makes calls that fill a GPU or, if not `large`, small ones that compile to the same kernels."""

    def __init__(self, device: str | torch.device = "cpu", large: bool = False) -> None:
        self.device, self.large = device, large
        # Every device is given the same small problems.
        self.generator = torch.Generator(device if large else "cpu").manual_seed(1)

    def random(self, dtype: torch.dtype, scale: float = 1.0, **shapes: tuple[int, ...]) -> dict[str, Tensor]:
        draw = partial(torch.randn, generator=self.generator, device=self.generator.device)
        return {name: (scale * draw(shape)).to(self.device, dtype) for name, shape in shapes.items()}

    def attention(
        self,
        dtype: torch.dtype,
        size: int,
        *options: str,
        lengths: tuple[int, int] = (272, 528),  # more tiles than any pipeline has stages, and a ragged end
        group: int = 1,
        kv_heads: int = 2,
        v_size: int | None = None,
    ) -> Call:
        batch, (n_queries, n_keys), decoding = 1, lengths, lengths[0] == 1 < lengths[1]
        if self.large:
            batch, kv_heads, n_queries, n_keys = 4, 24 // group, *((1, 32768) if decoding else (4096, 4096))
        heads, keys = kv_heads * group, (batch, kv_heads, n_keys)
        inputs = self.random(dtype, q=(batch, heads, n_queries, size), k=(*keys, size), v=(*keys, v_size or size))
        documents = torch.arange(n_keys, device=self.device) * 3 // n_keys
        queries = documents[-n_queries:, None]
        available: dict[str, Callable[[], dict[str, Any]]] = {
            "causal": lambda: {"causal": True},
            "window": lambda: {"window": (min(n_queries + 50, 200), 1)},
            "mask": lambda: {"mask": queries == documents},
            "head_mask": lambda: {
                "mask": documents == queries - torch.arange(heads, device=self.device)[:, None, None]
            },
            # The last document sees no ordinary key, so it must visit the soft-masked blocks.
            "soft_mask": lambda: {"bias": ((queries != documents) | (queries == 2)) * -1e30},
            "segment_ids": lambda: {"segment_ids": documents.expand(batch, -1)},
            "cache_lengths": lambda: {"cache_lengths": torch.full((batch,), n_keys - 5, device=self.device)},
            "alibi_slopes": lambda: {"alibi_slopes": 0.5 ** torch.linspace(5, 8, heads, device=self.device)},
            "softcap": lambda: {"softcap": 3.0},
            "dropout_p": lambda: {"dropout_p": 0.1},
            "return_lse": lambda: {"return_lse": True},
        }
        biases: dict[str, dict[str, tuple[int, ...]]] = {
            "bias": {"bias": (n_queries, n_keys)},
            "key_bias": {"bias": (n_keys,)},
            "query_bias": {"bias": (n_queries, 1)},
            "sinks": {"sinks": (heads,)},
            "relative_bias": {"relative_bias": (heads, n_queries + n_keys - 1)},
        }
        chosen: dict[str, Any] = {}
        for name in options:
            if name in biases:
                inputs |= self.random(torch.float32, 1.0, **biases[name])  # which takes the most shared memory
            else:
                chosen |= available[name]()
        # float64 would keep the scores that float32 absorbs into a soft mask.
        exact_dtype = torch.float32 if "soft_mask" in options else torch.float64
        return Call(attention, inputs, chosen, backward=not decoding, exact_dtype=exact_dtype)

    def _integers(self, *values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def ragged(self, dtype: torch.dtype, size: int, *options: str, group: int = 1) -> Call:
        """Sequences that are long, short and empty, with tokens outside them all."""
        call = self.attention(dtype, size, *options, lengths=(304, 448), group=group, kv_heads=1)
        call.options["cu_seqlens"] = self._integers(0, 3, 3, 265, 300), self._integers(2, 41, 50, 431, 448)
        if "relative_bias" in options:
            call.inputs |= self.random(torch.float32, relative_bias=(group, 761))
        return call

    def paged(self, size: int, n_queries: tuple[int, ...], page_size: int) -> Call:
        n_pages, ragged = 640 // page_size, n_queries[0] != n_queries[1]
        pages = (2 * n_pages, 1, page_size, size)
        q = (1, 4, sum(n_queries), size) if ragged else (2, 4, n_queries[0], size)
        table = torch.randperm(2 * n_pages, generator=self.generator, device=self.generator.device).view(2, n_pages)
        options = {
            "block_table": table.int().to(self.device),
            "cache_lengths": self._integers(633, 150),
            "causal": True,
        }
        if ragged:
            options["cu_seqlens"] = self._integers(0, n_queries[0], sum(n_queries))
        return Call(attention, self.random(torch.bfloat16, q=q, k=pages, v=pages), options, backward=False)

    def chosen_rows(self) -> Call:
        inputs = self.random(torch.float16, q=(2, 2, 1, 64), k=(3, 1, 300, 64), v=(3, 1, 300, 64))
        cache = {"cache_rows": (2, 0), "cache_starts": (0, 21), "cache_lengths": (290, 200)}
        options = {name: self._integers(*values) for name, values in cache.items()}
        return Call(general_attention, inputs, options, backward=False)

    def cache_update(self, paged: bool) -> Call:
        """One way of rotating goes with pages, and the other with chosen rows and QK-norm."""
        new, cache = (2, 2, 3, 64), (4, 2, 16, 64)
        inputs = self.random(torch.bfloat16, q=(2, 6, 3, 64), k=new, v=new, k_cache=cache, v_cache=cache)
        options: dict[str, Any] = self.random(torch.bfloat16, cos=(32, 24), sin=(32, 24))
        options |= {
            "cache_lengths": self._integers(14 if paged else 13, 0),
            "interleaved": paged,
            "queries_advance": paged,
        }
        if not paged:
            options |= self.random(torch.bfloat16, q_gain=(64,), k_gain=(64,)) | {"eps": 1e-6}
        options["block_table"] = self._integers((3, 1), (0, 2)) if paged else None
        options["cache_rows"] = None if paged else self._integers(3, 1)
        twin = partial(_updated, lambda call: reference.update_cache(*call))
        return Call(partial(_updated, update_cache), inputs, options, backward=False, twin=twin)

    def norm(self, width: int, centred: bool = True, residual: bool = True, rows: int = 2, gain: bool = True) -> Call:
        shape = (2**26 // width if self.large else rows, width)
        inputs = self.random(torch.bfloat16, x=shape)
        if gain:
            inputs |= self.random(torch.float32, weight=(width,))
        if residual:
            inputs |= self.random(torch.float32, residual=shape)
        if centred:
            inputs |= self.random(torch.float32, bias=(width,))
        return Call(layer_norm if centred else rms_norm, inputs)

    def feed_forward(self, dtype: torch.dtype, gated: bool, rows: int, is_wide: bool = False, **options: Any) -> Call:
        half = dtype is not torch.float32
        # The depth is a few steps of the deepest tile.
        width, hidden = (1024, 4096) if self.large else ((1040 if rows <= 16 else 528, 144) if half else (144, 80))
        width = 2048 if is_wide else width
        shapes = {"w_up": (hidden, width), "w_down": (width, hidden), "b_up": (hidden,)}
        if gated:
            shapes["w_gate"] = shapes["w_up"]
        if rows > (256 if half else 16):
            rows = 16384 if self.large else rows // 2 + 9
        inputs = self.random(dtype, x=(rows, width)) | self.random(dtype, width**-0.5, **shapes)
        return Call(feed_forward, inputs, {"activation": "silu" if gated else "gelu"} | options)

    def normed_projection(self, dtype: torch.dtype, rows: int, width: int, *given: str, **options: Any) -> Call:
        shapes = {"x": (rows, width), "residual": (rows, width), "gain": (width,), "shift": (width,)}
        shapes |= {"b_up": (80,), "b_gate": (80,), "w_up": (80, width), "w_gate": (80, width)}
        inputs: dict[str, Tensor] = {}
        for name in ("x", "w_up", *given):
            inputs |= self.random(dtype, width**-0.5 if name.startswith("w_") else 1.0, **{name: shapes[name]})
        options = {"eps": 1e-5, "centred": "shift" in given, "activation": None} | options
        return Call(_normed_projection, inputs, options, backward=False, twin=_normed_then_projected)

    def loss(self, dtype: torch.dtype, n_classes: int, tokens: int = 20, **options: Any) -> Call:
        tokens, width = (8192, 768) if self.large else (tokens, 64)
        n_classes = 50257 if self.large and n_classes > 1024 else n_classes
        inputs = self.random(dtype, hidden=(tokens, width)) | self.random(dtype, width**-0.5, weight=(n_classes, width))
        if options.get("reduction") == "none":
            inputs |= self.random(dtype, bias=(n_classes,))
        target = torch.randint(n_classes, (tokens,), generator=self.generator, device=self.generator.device)
        target[::7] = -100
        return Call(linear_cross_entropy, inputs, {"target": target.to(self.device)} | options)

    def rotary(self, size: int) -> Call:
        tables = self.random(torch.float32, cos=(1, 7, 64), sin=(1, 7, 64))
        return Call(rotary, self.random(torch.bfloat16, x=(2, 7, 15, size)), {**tables, "n_rotated": 12})

    def gating(self) -> Call:
        return Call(
            gated_activation, self.random(torch.bfloat16, gate_up=(11, 608)), {"up": None, "activation": "silu"}
        )


Workload = Callable[[Maker], Call]
_EVERY_OPTION = ("causal", "window", "mask", "bias", "relative_bias", "segment_ids", "softcap", "return_lse")
_DTYPES = {"half": torch.bfloat16, "float": torch.float32}


def _attention(dtype: torch.dtype, size: int, *options: str, **shape: Any) -> Workload:
    return lambda maker: maker.attention(dtype, size, *options, **shape)


def _attention_workloads(kernel: str, variant: str, size: int) -> dict[str, Workload]:
    precision, decoding = variant.partition("_")[0], kernel == "attention_decode"
    dtype, label = _DTYPES[precision], f"{'decode' if decoding else 'attention'} {precision} {size}"
    plain = "cache_lengths" if decoding else "causal"
    shape: dict[str, Any] = {"lengths": (1, 1040), "group": 4} if decoding else {}
    widest: dict[str, Any] = {"kv_heads": 1}
    if decoding:
        widest |= {"lengths": (1, 2048), "group": 64}
    elif (
        precision == "float" or size > 256
    ):  # long enough for a block mask, with few visible scores: the simulator is slow
        widest |= {"lengths": (48, 1376)}

    workloads = {}
    if variant == "half_with_options":
        workloads[f"{label} mask and relative bias"] = _attention(dtype, size, "mask", "relative_bias", **shape)
    elif kernel != "attention_bias_gradient":
        workloads[label] = _attention(dtype, size, plain, **shape)
    if variant != "half":
        fullest = (*_EVERY_OPTION, "cache_lengths" if decoding else "dropout_p")
        other_half = torch.float16 if precision == "half" else dtype
        workloads[f"{label} every option"] = _attention(other_half, size, *fullest, **widest)
    return workloads


def on_hopper(workload: Workload) -> Workload:
    return lambda maker: replace(workload(maker), hopper=True)


def _hopper_workloads(size: int) -> dict[str, Workload]:
    options = (
        "window",
        "mask",
        "segment_ids",
        "softcap",
        "sinks",
        "alibi_slopes",
        "return_lse",
        "relative_bias",
        "dropout_p",
    )
    fullest = _attention(torch.float16, size, *options[: None if size <= 128 else -2], kv_heads=1)
    return {
        f"hopper {size}": on_hopper(_attention(torch.bfloat16, size, "causal", kv_heads=1, group=2)),
        f"hopper {size} every option": on_hopper(fullest),
    }


def workloads_of(key: str) -> dict[str, Workload]:
    """For a key of the tile tables: first the call to time, and last the one that needs most shared memory."""
    kernel, variant, bound = key.split("/")
    size, dtype = int(bound), _DTYPES.get(variant.partition("_")[0], torch.bfloat16)
    if kernel.startswith("attention_hopper"):
        return _hopper_workloads(size)
    if kernel.startswith("norm"):
        return {f"norm {size}": partial(Maker.norm, width=size)}
    if kernel.startswith("feed_forward"):
        gated = variant.endswith("gated")
        return {f"feed_forward {variant} {size}": partial(Maker.feed_forward, dtype=dtype, gated=gated, rows=size)}
    if kernel == "cross_entropy_rows":
        return {f"loss {size} classes": partial(Maker.loss, dtype=dtype, n_classes=1000 if size == 1024 else 8209)}
    if kernel == "cross_entropy_weight_gradient":
        tokens = 1600 if variant == "half" else 140  # several chunks, which in half precision are long enough for TMA
        return {f"loss {variant}": partial(Maker.loss, dtype=dtype, n_classes=145, tokens=tokens)}
    return _attention_workloads(kernel, variant, size)


def with_tf32(workload: Workload) -> Workload:
    return lambda maker: replace(workload(maker), tf32=True)


_OF_KEYS = [workloads_of(key) for key in configs.table_of("portable")]
FULLEST = dict(list(workloads.items())[-1] for workloads in _OF_KEYS)

# Paths of the code, and specialisations of its arguments, that no table entry stands for.
_PATHS: dict[str, Workload] = {
    "attention float16 dense": _attention(torch.float16, 128),
    "attention grouped": _attention(torch.bfloat16, 128, "causal", "return_lse", group=4, kv_heads=1),
    "attention mask": _attention(torch.bfloat16, 128, "mask"),
    "attention soft mask": _attention(torch.bfloat16, 64, "soft_mask", lengths=(400, 400), kv_heads=1),
    "attention odd sizes": _attention(torch.float16, 72, "causal", "cache_lengths", lengths=(133, 501), v_size=24),
    "attention short": _attention(torch.float16, 24, "mask", "key_bias", lengths=(17, 33), group=3),
    "attention one key": _attention(torch.float16, 8, "query_bias", "dropout_p", "return_lse", lengths=(1, 1)),
    "attention float short": _attention(torch.float32, 64, "causal", lengths=(70, 70), kv_heads=1),
    "attention tf32": with_tf32(_attention(torch.float32, 64, "causal", lengths=(70, 140), kv_heads=1)),
    "attention few queries": _attention(torch.bfloat16, 64, "causal", "return_lse", lengths=(4, 600), kv_heads=1),
    "decode wide group": _attention(torch.bfloat16, 128, lengths=(1, 200), group=64),
    "attention sinks and alibi": _attention(torch.float16, 64, "sinks", "alibi_slopes", lengths=(70, 140), group=3),
    "attention mask by head": _attention(
        torch.bfloat16, 32, "head_mask", "key_bias", lengths=(140, 480), group=2, kv_heads=1
    ),
    "ragged": lambda maker: maker.ragged(torch.bfloat16, 128, "causal"),
    "ragged biases": lambda maker: maker.ragged(torch.float16, 32, "window", "bias", "relative_bias", "sinks", group=2),
    "paged decode": partial(Maker.paged, size=128, n_queries=(1, 1), page_size=16),
    "paged prefill": partial(Maker.paged, size=64, n_queries=(2, 70), page_size=128),
    "cache rows": Maker.chosen_rows,
    "cache update": partial(Maker.cache_update, paged=False),
    "cache update paged": partial(Maker.cache_update, paged=True),
    "rms_norm 1": partial(Maker.norm, width=1, centred=False, residual=False, rows=3),
    "rms_norm without a gain": partial(Maker.norm, width=70, centred=False, gain=False),
    "rms_norm many rows": partial(Maker.norm, width=4100, centred=False, rows=140),
    "feed_forward dropout": partial(
        Maker.feed_forward, dtype=torch.float16, gated=False, rows=512, activation="gelu_tanh", dropout_p=0.1
    ),
    "feed_forward one row": partial(Maker.feed_forward, dtype=torch.float16, gated=True, rows=1, activation="relu"),
    "feed_forward wide": partial(Maker.feed_forward, dtype=torch.bfloat16, gated=True, rows=512, is_wide=True),
    "feed_forward tf32": with_tf32(FULLEST["feed_forward float_gated 32"]),
    "step gated": lambda maker: maker.normed_projection(
        torch.bfloat16, 1, 1040, "residual", "gain", "w_gate", "b_gate", activation="silu"
    ),
    "step centred": lambda maker: maker.normed_projection(
        torch.float16, 13, 1024, "residual", "gain", "shift", "b_up", activation="gelu_tanh"
    ),
    "step float": lambda maker: maker.normed_projection(torch.float32, 3, 272),
    "loss of each token": partial(Maker.loss, dtype=torch.float16, n_classes=203, reduction="none"),
    "loss every option": partial(
        Maker.loss, dtype=torch.bfloat16, n_classes=203, label_smoothing=0.1, softcap=2.0, logit_scale=1.5, z_loss=0.01
    ),
    "rotary": partial(Maker.rotary, size=64),
    "partial rotary": partial(Maker.rotary, size=80),
    "gated activation": Maker.gating,
}

HOPPER = {name: workload for size in (64, 128, 256) for name, workload in _hopper_workloads(size).items()} | {
    "hopper 96 mask": on_hopper(_attention(torch.bfloat16, 96, "mask", kv_heads=1)),
    "hopper 192": on_hopper(_attention(torch.float16, 192, lengths=(200, 400), kv_heads=1)),
    "hopper ragged": on_hopper(lambda maker: maker.ragged(torch.bfloat16, 128, "causal")),
}

# What `tritonformer check` runs: these, and HOPPER's on a card that has those kernels.
CHECKED = FULLEST | _PATHS
# TF32 takes the float32 tiles through the tensor cores, for which they need other buffers.
UNDER_TF32 = {f"{name}, tf32": with_tf32(workload) for name, workload in FULLEST.items() if " float" in name}
WORKLOADS = (
    {name: workload for workloads in _OF_KEYS for name, workload in workloads.items()} | _PATHS | UNDER_TF32 | HOPPER
)

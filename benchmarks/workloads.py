"""A call that exercises each entry of the tile tables: for offline compiles, counts and the tuner."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tritonformer as tf
from tritonformer import accuracy, reference
from tritonformer.kernels import configs
from tritonformer.ops.rotary import rotary


@dataclass
class Call:
    op: Callable[..., Any]
    inputs: dict[str, Tensor]
    options: dict[str, Any] = field(default_factory=dict)
    term_sizes: accuracy.TermSizes | None = None
    backward: bool = True

    def run(self) -> None:
        leaves = {name: tensor.detach().requires_grad_(self.backward) for name, tensor in self.inputs.items()}
        outputs = self.op(**leaves, **self.options)
        if self.backward:
            torch.autograd.grad(outputs, list(leaves.values()), outputs)

    def is_accurate(self) -> bool:
        twin = getattr(reference, self.op.__name__)
        verdicts = accuracy.compare(self.op, twin, self.inputs, self.options, self.term_sizes)
        return all(verdict.passed for verdict in verdicts.values())


@dataclass(frozen=True)
class Maker:
    """Makes calls that fill a GPU or, if not `large`, small ones that compile to the same kernels."""

    device: str = "cpu"
    large: bool = False

    def random(self, dtype: torch.dtype, **shapes: tuple[int, ...]) -> dict[str, Tensor]:
        return {name: torch.randn(shape, dtype=dtype, device=self.device) for name, shape in shapes.items()}

    def attention(
        self,
        dtype: torch.dtype,
        size: int,
        *options: str,
        n_queries: int | None = None,
        group: int = 1,
        n_keys: int | None = None,
    ) -> Call:
        decoding = n_queries == 1
        batch, kv_heads = (4, 24 // group) if self.large else (1, 2)
        n_keys = n_keys or ((32768 if decoding else 4096) if self.large else 512)
        n_queries, heads = n_queries or n_keys, kv_heads * group
        keys = (batch, kv_heads, n_keys, size)
        inputs = self.random(dtype, q=(batch, heads, n_queries, size), k=keys, v=keys)
        documents = torch.arange(n_keys, device=self.device) * 3 // n_keys
        available: dict[str, Callable[[], Any]] = {
            "causal": lambda: True,
            "window": lambda: (200, 1),
            "mask": lambda: documents[-n_queries:, None] == documents,
            "segment_ids": lambda: documents.expand(batch, -1),
            "cache_lengths": lambda: torch.full((batch,), n_keys - 5, device=self.device),
            "softcap": lambda: 30.0,
            "dropout_p": lambda: 0.1,
            "return_lse": lambda: True,
        }
        # Biases are float32, which takes the most shared memory.
        biases = {"bias": (n_queries, n_keys), "key_bias": (n_keys,), "relative_bias": (heads, n_queries + n_keys - 1)}
        inputs |= self.random(
            torch.float32, **{name.removeprefix("key_"): biases[name] for name in options if name in biases}
        )
        chosen = {name: available[name]() for name in options if name not in biases}
        return Call(tf.attention, inputs, chosen, accuracy.attention_terms, backward=not decoding)

    def norm(self, width: int, centred: bool = True) -> Call:
        rows = (2**26 // width if self.large else 4, width)
        inputs = self.random(torch.bfloat16, x=rows) | self.random(torch.float32, residual=rows, weight=(width,))
        if centred:
            inputs |= self.random(torch.float32, bias=(width,))
        return Call(tf.layer_norm if centred else tf.rms_norm, inputs, {}, accuracy.norm_terms)

    def feed_forward(self, dtype: torch.dtype, gated: bool, rows: int, **options: Any) -> Call:
        width = 1024 if self.large else 256
        shapes = {"w_up": (4 * width, width), "w_down": (width, 4 * width), "b_up": (4 * width,)}
        if gated:
            shapes["w_gate"] = shapes["w_up"]
        weights = {name: tensor / 32 for name, tensor in self.random(dtype, **shapes).items()}
        many = self.large and rows > (256 if dtype is not torch.float32 else 16)
        options = {"activation": "silu" if gated else "gelu"} | options
        return Call(tf.feed_forward, self.random(dtype, x=(16384 if many else rows, width)) | weights, options)

    def loss(self, dtype: torch.dtype, n_classes: int) -> Call:
        tokens, width = (8192, 768) if self.large else (1600, 64)
        n_classes = 50257 if self.large and n_classes > 1024 else n_classes
        inputs = self.random(dtype, hidden=(tokens, width), weight=(n_classes, width))
        return Call(
            tf.linear_cross_entropy, inputs, {"target": torch.randint(n_classes, (tokens,), device=self.device)}
        )

    def rotary(self) -> Call:
        turns = self.random(torch.float32, turns=(1, 7, 2, 32))
        return Call(rotary, self.random(torch.bfloat16, x=(2, 7, 15, 64)), {**turns, "n_rotated": 12})


_EVERY_OPTION = ("causal", "window", "mask", "bias", "relative_bias", "segment_ids", "softcap", "return_lse")
_DTYPES = {"half": torch.bfloat16, "float": torch.float32}
Workload = Callable[[Maker], Call]


def _attention(dtype: torch.dtype, size: int, *options: str, **shape: int) -> Workload:
    return lambda maker: maker.attention(dtype, size, *options, **shape)


def workloads_of(key: str) -> dict[str, Workload]:
    """For a key of the tile tables: first the call to time, then any that need more shared memory."""
    kernel, flavour, bound = key.split("/")
    size, precision = int(bound), flavour.partition("_")[0]
    if kernel.startswith("norm"):
        return {f"norm {size}": partial(Maker.norm, width=size)}
    dtype = _DTYPES.get(precision, torch.bfloat16)
    if kernel.startswith("feed_forward"):
        gated = flavour.endswith("gated")
        return {f"feed_forward {flavour} {size}": partial(Maker.feed_forward, dtype=dtype, gated=gated, rows=size)}
    if kernel.startswith("cross_entropy"):
        n_classes = 1000 if size == 1024 else 1201
        return {f"loss {configs.flavour_of(dtype)} {n_classes}": partial(Maker.loss, dtype=dtype, n_classes=n_classes)}

    if kernel == "attention_decode":
        name, plain, fullest = "decode", ("cache_lengths",), (*_EVERY_OPTION, "cache_lengths")
        shape, widest = {"n_queries": 1, "group": 4}, {"n_queries": 1, "group": 64, "n_keys": 2048}
    else:
        name, plain, fullest, shape, widest = "attention", ("causal",), (*_EVERY_OPTION, "dropout_p"), {}, {}  # type: ignore[assignment]
    label, workloads = f"{name} {precision} {size}", {}
    if flavour == "half_with_options":
        workloads[f"{label} mask and relative bias"] = _attention(dtype, size, "mask", "relative_bias", **shape)
    elif kernel != "attention_bias_gradient":
        workloads[label] = _attention(dtype, size, *plain, **shape)
    if flavour != "half":
        workloads[f"{label} every option"] = _attention(dtype, size, *fullest, **widest)
    return workloads


WORKLOADS: dict[str, Workload] = {
    **{name: workload for key in configs.table_of("portable") for name, workload in workloads_of(key).items()},
    # Paths of the code, and specialisations of its arguments, that no table entry stands for.
    "attention float16 dense": _attention(torch.float16, 128),
    "attention grouped": _attention(torch.bfloat16, 128, "causal", group=4),
    "attention mask": _attention(torch.bfloat16, 128, "mask"),
    "attention odd sizes": _attention(torch.float16, 80, "causal", "cache_lengths", n_queries=333, n_keys=1001),
    "attention short": _attention(torch.float16, 24, "mask", "key_bias", n_queries=17, n_keys=33, group=3),
    "attention one key": _attention(torch.float16, 8, "bias", "segment_ids", "dropout_p", n_keys=1),
    "decode wide group": _attention(torch.bfloat16, 128, n_queries=1, group=64),
    "rms_norm 1": partial(Maker.norm, width=1, centred=False),
    "rms_norm 1600": partial(Maker.norm, width=1600, centred=False),
    "feed_forward dropout": partial(
        Maker.feed_forward, dtype=torch.float16, gated=False, rows=300, activation="gelu_tanh", dropout_p=0.1
    ),
    "feed_forward one row": partial(Maker.feed_forward, dtype=torch.float16, gated=True, rows=1, activation="relu"),
    "rotary": Maker.rotary,
}

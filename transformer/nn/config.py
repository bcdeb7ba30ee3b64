"""One configuration for encoders, decoders and encoder-decoders."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

from ..reference import ACTIVATIONS

CHOICES = {
    "norm": ("layer", "rms"),
    "activation": tuple(ACTIVATIONS),
    "positions": ("none", "sinusoidal", "learned", "rotary", "t5", "alibi"),
    "head": (
        None,
        "none",
        "next_token",
        "masked_token",
        "sequence_classification",
        "token_classification",
        "embedding",
    ),
    "pooler_activation": ("tanh", "relu"),
    "pooling": (None, "mean", "first", "last"),
}
_COUNTS = ("width", "n_layers", "n_heads", "n_labels", "relative_buckets", "relative_max_distance")
_OPTIONAL_COUNTS = (
    "vocab_size",
    "context",
    "n_kv_heads",
    "head_size",
    "ffn_width",
    "n_decoder_layers",
    "window",
    "n_token_types",
    "top_k",
    "max_new_tokens",
)


class RotaryScaling(NamedTuple):
    """Slows rotation by `factor`: at every frequency or, given `original_context`, as Llama 3 or YaRN does.

    Those slow in full the pairs that make fewer than `low_frequency_factor` cycles in that context, and not at all
    those that make more than `high_frequency_factor`. `magnitude` multiplies the rotated queries and keys.
    """

    factor: float
    original_context: int | None = None
    low_frequency_factor: float = 1.0
    high_frequency_factor: float = 4.0
    yarn: bool = False
    magnitude: float = 1.0


def _is_number(value: Any, least: float = -math.inf) -> bool:
    return isinstance(value, Real) and math.isfinite(value) and least <= float(value)


def _is_positive(value: Any) -> bool:
    return _is_number(value) and value > 0


def _is_scaling(scaling: Any) -> bool:
    if not isinstance(scaling, RotaryScaling):
        return scaling is None
    factor, original_context, low, high, yarn, magnitude = scaling
    if original_context is None:
        return _is_positive(factor) and _is_positive(magnitude) and not yarn
    return all(map(_is_positive, (factor, original_context, low, high, magnitude))) and low <= high


def _are_integers(values: Any) -> bool:
    return isinstance(values, Iterable) and all(isinstance(value, Integral) for value in values)


_SWITCHES = (
    *("attention_bias", "gated", "ffn_bias", "pre_norm", "norm_gain", "norm_bias", "embedding_norm"),
    *("tie_embeddings", "pooler", "normalize_embedding", "output_bias", "qk_norm"),
)
DROPOUTS = ("dropout", "attention_dropout", "ffn_dropout", "embedding_dropout", "head_dropout")
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(_SWITCHES, (lambda value: value in (True, False, None), "True or False")),
    **dict.fromkeys(DROPOUTS, (lambda value: _is_number(value, 0) and value <= 1, "between 0 and 1")),
    "attention_scale": (lambda value: value is None or _is_number(value), "a number or None"),
    "norm_eps": (lambda value: _is_number(value, 0), "a number of at least 0"),
    "logit_scale": (_is_number, "a number"),
    "rotary_base": (_is_positive, "positive"),
    "rotary_scaling": (_is_scaling, "None or a RotaryScaling of positive numbers"),
    "eos_token_ids": (_are_integers, "integers"),
    "windowed_layers": (lambda layers: layers is None or _are_integers(layers), "None or integers"),
    "position_offset": (lambda value: isinstance(value, Integral) and int(value) >= 0, "an integer of at least 0"),
    "temperature": (lambda value: _is_number(value, 0), "a number of at least 0"),
    "top_p": (lambda value: value is None or (_is_positive(value) and value <= 1), "None, or above 0 and at most 1"),
    "repetition_penalty": (_is_positive, "positive"),
    "pad_token_id": (lambda value: value is None or isinstance(value, Integral), "an integer or None"),
    "decoder_start_token_id": (lambda value: isinstance(value, Integral) and int(value) >= 0, "a token id"),
}


@dataclass(frozen=True, kw_only=True)
class Config:
    """The defaults give GPT-2's architecture without dropout. docs/models.md describes every field."""

    width: int
    n_layers: int
    n_heads: int
    vocab_size: int | None = None
    context: int | None = 1024
    n_decoder_layers: int | None = None

    n_kv_heads: int | None = None
    head_size: int | None = None
    attention_scale: float | None = None
    window: int | None = None
    windowed_layers: tuple[int, ...] | None = None
    attention_bias: bool = True
    output_bias: bool | None = None
    qk_norm: bool = False

    ffn_width: int | None = None
    activation: str = "gelu_tanh"
    gated: bool = False
    ffn_bias: bool = True

    norm: str = "layer"
    pre_norm: bool = True
    norm_eps: float = 1e-5
    norm_gain: bool = True
    norm_bias: bool = True

    positions: str = "learned"
    position_offset: int = 0
    rotary_base: float = 10000.0
    rotary_scaling: RotaryScaling | None = None
    relative_buckets: int = 32
    relative_max_distance: int = 128
    n_token_types: int | None = None
    embedding_norm: bool = False

    dropout: float = 0.0
    attention_dropout: float = 0.0
    ffn_dropout: float = 0.0
    embedding_dropout: float = 0.0
    head_dropout: float = 0.0

    head: str | None = None
    tie_embeddings: bool = True
    logit_scale: float = 1.0
    n_labels: int = 2
    pooling: str | None = None
    pooler: bool = False
    pooler_activation: str = "tanh"
    normalize_embedding: bool = False

    eos_token_ids: tuple[int, ...] = ()
    pad_token_id: int | None = None
    decoder_start_token_id: int = 0
    repetition_penalty: float = 1.0
    # A checkpoint's own way of sampling, which `tritonformer chat` follows.
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    max_new_tokens: int | None = None

    def __post_init__(self) -> None:
        for name in ("eos_token_ids", "windowed_layers", "rotary_scaling"):  # which JSON holds as lists
            if type(values := getattr(self, name)) in (list, tuple):
                is_scaling = name == "rotary_scaling" and 0 < len(values) <= len(RotaryScaling._fields)
                object.__setattr__(self, name, RotaryScaling(*values) if is_scaling else tuple(values))
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}")
        for name in (*_COUNTS, *_OPTIONAL_COUNTS):
            count = getattr(self, name)
            if not (type(count) is int and count > 0) and not (count is None and name in _OPTIONAL_COUNTS):
                raise ValueError(f"{name} must be a positive integer, not {count!r}")
        for name, (holds, wanted) in _RULES.items():
            if not holds(getattr(self, name)):
                raise ValueError(f"{name} must be {wanted}, not {getattr(self, name)!r}")
        if self.head_size is None and self.width % self.n_heads:
            raise ValueError(f"n_heads ({self.n_heads}) must divide width ({self.width}), or give head_size")
        if self.n_heads % self.key_heads:
            raise ValueError(f"n_kv_heads ({self.key_heads}) must divide n_heads ({self.n_heads})")
        if self.positions == "rotary" and self.size_of_head % 2:
            raise ValueError(f"rotary positions need an even head size, not {self.size_of_head}")
        if self.positions == "learned" and self.context is None:
            raise ValueError("learned positions need a context")
        if self.position_offset and self.positions != "learned":
            raise ValueError("position_offset needs learned positions")
        n_layers = max(self.n_layers, self.n_decoder_layers or 0)
        if self.windowed_layers and (self.window is None or not all(0 <= n < n_layers for n in self.windowed_layers)):
            raise ValueError(f"windowed_layers needs a window, and layers below {n_layers}, not {self.windowed_layers}")
        if self.head in ("next_token", "masked_token") and self.vocab_size is None:
            raise ValueError(f"the {self.head} head needs a vocab_size")

    @property
    def key_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @property
    def output_has_bias(self) -> bool:
        return self.attention_bias if self.output_bias is None else self.output_bias

    def head_for(self, causal: bool) -> str:
        return self.head or ("next_token" if causal and self.vocab_size else "none")

    def pooling_for(self, causal: bool) -> str:
        return self.pooling or ("last" if causal else "mean")

    def window_of(self, layer: int) -> int | None:
        return self.window if self.windowed_layers is None or layer in self.windowed_layers else None

    @property
    def size_of_head(self) -> int:
        return self.head_size or self.width // self.n_heads

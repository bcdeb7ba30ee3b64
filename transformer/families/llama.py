"""Llama, and the decoders that differ from it by a bias, a norm or a window."""

from dataclasses import replace

from ..storage import CheckpointError
from .family import Derived, Family
from .fields import Fields, Known
from .rope import ROPE

_FULL, _WINDOWED = "full_attention", "sliding_attention"
_MOST_LAYERS = 2**20  # a damaged config may claim any number, and is refused once the weights are counted


def _read_windows(theirs: Fields) -> Fields:
    window, n_layers = theirs["sliding_window"] if theirs["use_sliding_window"] else None, theirs["num_hidden_layers"]
    kinds = theirs["layer_types"]
    if kinds is None:
        windowed = [] if window is None else list(range(theirs["max_window_layers"], min(n_layers, _MOST_LAYERS)))
    elif len(kinds) == n_layers and set(kinds) <= {_FULL, _WINDOWED}:
        windowed = [layer for layer, kind in enumerate(kinds) if kind == _WINDOWED]
    else:
        raise CheckpointError(f"layer_types must be {_FULL} or {_WINDOWED} for each of the {n_layers} layers")
    return {"window": window, "windowed_layers": tuple(windowed)} if windowed else {}


def _write_windows(ours: Fields) -> Fields:
    windowed, n_layers = ours["windowed_layers"], ours["n_layers"]
    return {
        "use_sliding_window": bool(windowed),
        "sliding_window": ours["window"],
        "max_window_layers": min(windowed, default=n_layers),
        "layer_types": [_WINDOWED if layer in windowed else _FULL for layer in range(n_layers)],
    }


_WINDOWS = Derived(
    {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28, "layer_types": None},
    _read_windows,
    _write_windows,
)
_FIELDS = {
    "vocab_size": ("vocab_size", 32000),
    "context": ("max_position_embeddings", 2048),
    "width": ("hidden_size", 4096),
    "n_layers": ("num_hidden_layers", 32),
    "n_heads": ("num_attention_heads", 32),
    "n_kv_heads": ("num_key_value_heads", None),
    "head_size": ("head_dim", None),
    "attention_dropout": ("attention_dropout", 0.0),
    "ffn_width": ("intermediate_size", 11008),
    "activation": ("hidden_act", "silu"),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "tie_embeddings": ("tie_word_embeddings", False),
}
_OTHERS = Known(
    fixed={"rope_interleaved": False, "use_mrope": False, "partial_rotary_factor": 1, "is_causal": True},
    harmless=("pretraining_tp", "is_llama_config", "is_decoder", "max_sequence_length"),
)


def _heads(name: str) -> dict[str, str]:
    return {f"{name}ForCausalLM": "next_token", f"{name}Model": "none"}


LLAMA = Family(
    "Decoder",
    _heads("Llama"),
    _FIELDS | {"attention_bias": ("attention_bias", False), "ffn_bias": ("mlp_bias", False)},
    constants={"gated": True, "norm": "rms", "attention_bias": False, "ffn_bias": False},
    derived=(ROPE,),
    others=_OTHERS | Known(fixed={"sliding_window": None}),
    modules={
        "embedding": "embed_tokens",
        "trunk.blocks.#.attention_norm": "layers.#.input_layernorm",
        "trunk.blocks.#.attention.qkv": tuple(f"layers.#.self_attn.{part}_proj" for part in "qkv"),
        "trunk.blocks.#.attention.q_norm": "layers.#.self_attn.q_norm",
        "trunk.blocks.#.attention.k_norm": "layers.#.self_attn.k_norm",
        "trunk.blocks.#.attention.out": "layers.#.self_attn.o_proj",
        "trunk.blocks.#.ffn_norm": "layers.#.post_attention_layernorm",
        "trunk.blocks.#.ffn.gate": "layers.#.mlp.gate_proj",
        "trunk.blocks.#.ffn.up": "layers.#.mlp.up_proj",
        "trunk.blocks.#.ffn.down": "layers.#.mlp.down_proj",
        "trunk.final_norm": "norm",
        "head.projection": "lm_head",
    },
    prefix="model.",
    unused=r".*rotary_emb\.inv_freq",
)

MISTRAL = replace(
    LLAMA,
    heads=_heads("Mistral"),
    fields=_FIELDS
    | {
        "context": ("max_position_embeddings", 131072),
        "n_kv_heads": ("num_key_value_heads", 8),
        "ffn_width": ("intermediate_size", 14336),
        "window": ("sliding_window", 4096),
    },
    others=_OTHERS | Known(fixed={"attention_bias": False, "mlp_bias": False}),
)

QWEN2 = replace(
    LLAMA,
    heads=_heads("Qwen2"),
    fields=_FIELDS
    | {
        "vocab_size": ("vocab_size", 151936),
        "context": ("max_position_embeddings", 32768),
        "n_kv_heads": ("num_key_value_heads", 32),
        "ffn_width": ("intermediate_size", 22016),
    },
    constants=LLAMA.constants | {"attention_bias": True, "output_bias": False},
    derived=(ROPE, _WINDOWS),
    others=_OTHERS,
)

QWEN3 = replace(
    QWEN2,
    heads=_heads("Qwen3"),
    fields=QWEN2.fields | {"head_size": ("head_dim", 128), "attention_bias": ("attention_bias", False)},
    constants=LLAMA.constants | {"qk_norm": True},
)

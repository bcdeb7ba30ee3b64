from ..nn.config import RotaryScaling
from ..nn.stacks import Decoder
from ..storage import CheckpointError
from .family import Family, activation_named
from .fields import Fields, Known

_ROPE = Known(
    honoured=(
        *("rope_theta", "rope_type", "type", "factor"),
        *("original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    ),
    fixed={"partial_rotary_factor": 1},
)


def _rotary(theirs: Fields) -> Fields:
    """Older configs have `rope_theta` and `rope_scaling`; newer ones hold both in `rope_parameters`."""
    rope = {"rope_theta": theirs["rope_theta"]} | (theirs.get("rope_scaling") or theirs.get("rope_parameters") or {})
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        scaling = None
    elif kind == "linear":
        scaling = RotaryScaling(rope["factor"])
    elif kind == "llama3":
        original = rope.get("original_max_position_embeddings", theirs["max_position_embeddings"])
        scaling = RotaryScaling(rope["factor"], original, rope["low_freq_factor"], rope["high_freq_factor"])
    else:
        raise CheckpointError(f"rope_scaling of rope_type {kind!r} is not implemented; linear and llama3 are")
    _ROPE.check("rope_parameters", rope)
    return {"positions": "rotary", "rotary_base": rope["rope_theta"], "rotary_scaling": scaling}


def _configure(theirs: Fields) -> Fields:
    return {
        "vocab_size": theirs["vocab_size"],
        "context": theirs["max_position_embeddings"],
        "width": theirs["hidden_size"],
        "n_layers": theirs["num_hidden_layers"],
        "n_heads": theirs["num_attention_heads"],
        "n_kv_heads": theirs["num_key_value_heads"],
        "head_size": theirs["head_dim"],
        "attention_bias": theirs["attention_bias"],
        "attention_dropout": theirs["attention_dropout"],
        "ffn_width": theirs["intermediate_size"],
        "activation": activation_named(theirs["hidden_act"]),
        "gated": True,
        "ffn_bias": theirs["mlp_bias"],
        "norm": "rms",
        "norm_eps": theirs["rms_norm_eps"],
        **_rotary(theirs),
    }


LLAMA = Family(
    Decoder,
    heads={"LlamaForCausalLM": "next_token", "LlamaModel": "none"},
    defaults={
        "vocab_size": 32000,
        "max_position_embeddings": 2048,
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": None,
        "head_dim": None,
        "attention_bias": False,
        "attention_dropout": 0.0,
        "intermediate_size": 11008,
        "hidden_act": "silu",
        "mlp_bias": False,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
    },
    others=Known(
        honoured=("rope_scaling", "rope_parameters"),
        fixed={"rope_interleaved": False, "partial_rotary_factor": 1, "sliding_window": None, "is_causal": True},
        harmless=("pretraining_tp", "is_llama_config", "is_decoder", "max_sequence_length"),
    ),
    configure=_configure,
    modules={
        "embedding": "embed_tokens",
        "trunk.blocks.#.attention_norm": "layers.#.input_layernorm",
        "trunk.blocks.#.attention.qkv": tuple(f"layers.#.self_attn.{part}_proj" for part in "qkv"),
        "trunk.blocks.#.attention.out": "layers.#.self_attn.o_proj",
        "trunk.blocks.#.ffn_norm": "layers.#.post_attention_layernorm",
        "trunk.blocks.#.ffn.gate": "layers.#.mlp.gate_proj",
        "trunk.blocks.#.ffn.up": "layers.#.mlp.up_proj",
        "trunk.blocks.#.ffn.down": "layers.#.mlp.down_proj",
        "trunk.final_norm": "norm",
        "head.projection": "lm_head",
    },
    renames={r"^model\.": ""},
    unused=r".*rotary_emb\.inv_freq",
)

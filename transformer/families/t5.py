"""T5 and flan-T5."""

from .family import Derived, Family, Modules, activation_named, name_of_activation
from .fields import Fields, Known


def _read(theirs: Fields) -> Fields:
    kind = theirs["feed_forward_proj"]
    activation = theirs.get("dense_act_fn") or ("gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"))
    scales_output = theirs.get("scale_decoder_outputs", theirs["tie_word_embeddings"])
    return {
        "activation": activation_named(activation),
        "gated": theirs.get("is_gated_act", kind.startswith("gated-")),
        "logit_scale": theirs["d_model"] ** -0.5 if scales_output else 1.0,
    }


def _write(ours: Fields) -> Fields:
    """To them, "gated-gelu" is the tanh form."""
    activation = name_of_activation(ours["activation"])
    kind = f"gated-{'gelu_python' if activation == 'gelu' else activation}" if ours["gated"] else activation
    return {"feed_forward_proj": kind, "scale_decoder_outputs": ours["logit_scale"] != 1}


def _trunk(name: str, ffn_index: int, up: str = "wi") -> Modules:
    attention, ffn = f"{name}.block.#.layer.0", f"{name}.block.#.layer.{ffn_index}"
    return {
        f"{name}.positions.table": f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias",
        f"{name}.blocks.#.attention_norm": f"{attention}.layer_norm",
        f"{name}.blocks.#.attention.qkv": tuple(f"{attention}.SelfAttention.{part}" for part in "qkv"),
        f"{name}.blocks.#.attention.out": f"{attention}.SelfAttention.o",
        f"{name}.blocks.#.ffn_norm": f"{ffn}.layer_norm",
        f"{name}.blocks.#.ffn.gate": f"{ffn}.DenseReluDense.wi_0",
        f"{name}.blocks.#.ffn.up": f"{ffn}.DenseReluDense.{up}",
        f"{name}.blocks.#.ffn.down": f"{ffn}.DenseReluDense.wo",
        f"{name}.final_norm": f"{name}.final_layer_norm",
    }


_CROSS = "decoder.block.#.layer.1"

T5 = Family(
    "EncoderDecoder",
    heads={"T5ForConditionalGeneration": "next_token", "T5WithLMHeadModel": "next_token"},
    fields={
        "vocab_size": ("vocab_size", 32128),
        "width": ("d_model", 512),
        "head_size": ("d_kv", 64),
        "ffn_width": ("d_ff", 2048),
        "n_layers": ("num_layers", 6),
        "n_decoder_layers": ("num_decoder_layers", None),
        "n_heads": ("num_heads", 8),
        "relative_buckets": ("relative_attention_num_buckets", 32),
        "relative_max_distance": ("relative_attention_max_distance", 128),
        "norm_eps": ("layer_norm_epsilon", 1e-6),
        "tie_embeddings": ("tie_word_embeddings", True),
        **dict.fromkeys(("dropout", "attention_dropout", "ffn_dropout", "embedding_dropout"), ("dropout_rate", 0.1)),
    },
    constants={"context": None, "attention_scale": 1.0, "norm": "rms", "positions": "t5"}
    | dict.fromkeys(("attention_bias", "ffn_bias"), False),
    derived=(Derived({"feed_forward_proj": "relu", "eos_token_id": 1, "pad_token_id": 0}, _read, _write),),
    others=Known(
        honoured=("dense_act_fn", "is_gated_act", "scale_decoder_outputs"),
        fixed={"is_encoder_decoder": True, "is_decoder": False},
        harmless=("n_positions", "initializer_factor", "classifier_dropout"),
    ),
    modules={
        "embedding": "shared",
        **_trunk("encoder", ffn_index=1),
        **_trunk("decoder", ffn_index=2),
        "decoder.blocks.#.cross_norm": f"{_CROSS}.layer_norm",
        "decoder.blocks.#.cross_attention.q": f"{_CROSS}.EncDecAttention.q",
        "decoder.blocks.#.cross_attention.kv": (f"{_CROSS}.EncDecAttention.k", f"{_CROSS}.EncDecAttention.v"),
        "decoder.blocks.#.cross_attention.out": f"{_CROSS}.EncDecAttention.o",
        "head.projection": "lm_head",
    },
    modules_when={("gated", True): _trunk("encoder", 1, "wi_1") | _trunk("decoder", 2, "wi_1")},
    renames={r"^(en|de)coder\.embed_tokens\.": "shared."},
    unused=r".*\.EncDecAttention\.relative_attention_bias\.weight",
    overflows_float16=True,
)

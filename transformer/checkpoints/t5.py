from ..nn.stacks import EncoderDecoder
from .family import Family, activation_named
from .fields import Fields, Known


def _configure(theirs: Fields) -> Fields:
    kind = theirs["feed_forward_proj"]
    activation = theirs.get("dense_act_fn") or ("gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"))
    scales_output = theirs.get("scale_decoder_outputs", theirs["tie_word_embeddings"])
    return {
        "vocab_size": theirs["vocab_size"],
        "context": None,
        "width": theirs["d_model"],
        "n_layers": theirs["num_layers"],
        "n_decoder_layers": theirs["num_decoder_layers"],
        "n_heads": theirs["num_heads"],
        "head_size": theirs["d_kv"],
        "attention_scale": 1.0,
        "attention_bias": False,
        "ffn_width": theirs["d_ff"],
        "activation": activation_named(activation),
        "gated": theirs.get("is_gated_act", kind.startswith("gated-")),
        "ffn_bias": False,
        "norm": "rms",
        "norm_eps": theirs["layer_norm_epsilon"],
        "positions": "t5",
        "relative_buckets": theirs["relative_attention_num_buckets"],
        "relative_max_distance": theirs["relative_attention_max_distance"],
        "logit_scale": theirs["d_model"] ** -0.5 if scales_output else 1.0,
        **dict.fromkeys(("dropout", "attention_dropout", "ffn_dropout", "embedding_dropout"), theirs["dropout_rate"]),
    }


def _trunk(name: str, ffn_index: int) -> dict[str, str | tuple[str, ...]]:
    attention, ffn = f"{name}.block.#.layer.0", f"{name}.block.#.layer.{ffn_index}"
    return {
        f"{name}.positions.table": f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias",
        f"{name}.blocks.#.attention_norm": f"{attention}.layer_norm",
        f"{name}.blocks.#.attention.qkv": tuple(f"{attention}.SelfAttention.{part}" for part in "qkv"),
        f"{name}.blocks.#.attention.out": f"{attention}.SelfAttention.o",
        f"{name}.blocks.#.ffn_norm": f"{ffn}.layer_norm",
        f"{name}.blocks.#.ffn.gate": f"{ffn}.DenseReluDense.wi_0",
        f"{name}.blocks.#.ffn.up": f"{ffn}.DenseReluDense.wi",
        f"{name}.blocks.#.ffn.down": f"{ffn}.DenseReluDense.wo",
        f"{name}.final_norm": f"{name}.final_layer_norm",
    }


_CROSS = "decoder.block.#.layer.1"

T5 = Family(
    EncoderDecoder,
    heads={"T5ForConditionalGeneration": "next_token", "T5WithLMHeadModel": "next_token"},
    defaults={
        "vocab_size": 32128,
        "d_model": 512,
        "d_kv": 64,
        "d_ff": 2048,
        "num_layers": 6,
        "num_decoder_layers": None,
        "num_heads": 8,
        "relative_attention_num_buckets": 32,
        "relative_attention_max_distance": 128,
        "dropout_rate": 0.1,
        "layer_norm_epsilon": 1e-6,
        "feed_forward_proj": "relu",
        "tie_word_embeddings": True,
        "eos_token_id": 1,
        "pad_token_id": 0,
    },
    others=Known(
        honoured=("dense_act_fn", "is_gated_act", "scale_decoder_outputs"),
        fixed={"is_encoder_decoder": True, "is_decoder": False},
        harmless=("n_positions", "initializer_factor", "classifier_dropout"),
    ),
    configure=_configure,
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
    renames={r"\.wi_1\.": ".wi.", r"^(en|de)coder\.embed_tokens\.": "shared."},
    unused=r".*\.EncDecAttention\.relative_attention_bias\.weight",
    overflows_float16=True,
)

"""GPT-2."""

from .family import Derived, Family
from .fields import Known

_SCALE = Derived(
    {"scale_attn_weights": True},
    lambda theirs: {"attention_scale": None if theirs["scale_attn_weights"] else 1.0},
    lambda ours: {"scale_attn_weights": ours["attention_scale"] != 1},
)

GPT2 = Family(
    "Decoder",
    heads={"GPT2LMHeadModel": "next_token", "GPT2Model": "next_token"},
    fields={
        "vocab_size": ("vocab_size", 50257),
        "context": ("n_positions", 1024),
        "width": ("n_embd", 768),
        "n_layers": ("n_layer", 12),
        "n_heads": ("n_head", 12),
        "ffn_width": ("n_inner", None),
        "activation": ("activation_function", "gelu_new"),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        "dropout": ("resid_pdrop", 0.1),
        "attention_dropout": ("attn_pdrop", 0.1),
        "embedding_dropout": ("embd_pdrop", 0.1),
        "tie_embeddings": ("tie_word_embeddings", True),
    },
    constants={},
    derived=(_SCALE,),
    others=Known(
        fixed={"scale_attn_by_inverse_layer_idx": False, "is_causal": True, "n_special": 0},
        harmless=(
            *("n_ctx", "reorder_and_upcast_attn", "is_decoder", "predict_special_tokens"),  # we always upcast
            *("summary_type", "summary_use_proj", "summary_activation"),  # for a head that we refuse
            *("summary_proj_to_labels", "summary_first_dropout"),
        ),
    ),
    modules={
        "embedding": "wte",
        "trunk.positions.table": "wpe",
        "trunk.blocks.#.attention_norm": "h.#.ln_1",
        "trunk.blocks.#.attention.qkv": "h.#.attn.c_attn",
        "trunk.blocks.#.attention.out": "h.#.attn.c_proj",
        "trunk.blocks.#.ffn_norm": "h.#.ln_2",
        "trunk.blocks.#.ffn.up": "h.#.mlp.c_fc",
        "trunk.blocks.#.ffn.down": "h.#.mlp.c_proj",
        "trunk.final_norm": "ln_f",
        "head.projection": "lm_head",
    },
    prefix="transformer.",
    unused=r"h\.\d+\.attn\.(masked_)?bias",  # the causal mask, saved as a buffer
    transposed=r"\.blocks\.",
)

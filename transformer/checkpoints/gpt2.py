from ..nn.stacks import Decoder
from .family import Family, activation_named
from .fields import Fields, Known


def _configure(theirs: Fields) -> Fields:
    return {
        "vocab_size": theirs["vocab_size"],
        "context": theirs["n_positions"],
        "width": theirs["n_embd"],
        "n_layers": theirs["n_layer"],
        "n_heads": theirs["n_head"],
        "ffn_width": theirs["n_inner"],
        "activation": activation_named(theirs["activation_function"]),
        "norm_eps": theirs["layer_norm_epsilon"],
        "attention_scale": None if theirs["scale_attn_weights"] else 1.0,
        "dropout": theirs["resid_pdrop"],
        "attention_dropout": theirs["attn_pdrop"],
        "embedding_dropout": theirs["embd_pdrop"],
    }


GPT2 = Family(
    Decoder,
    heads={"GPT2LMHeadModel": "next_token", "GPT2Model": "next_token"},
    defaults={
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "n_inner": None,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "resid_pdrop": 0.1,
        "attn_pdrop": 0.1,
        "embd_pdrop": 0.1,
        "tie_word_embeddings": True,
    },
    others=Known(
        fixed={"scale_attn_by_inverse_layer_idx": False, "is_causal": True, "n_special": 0},
        harmless=(
            *("n_ctx", "reorder_and_upcast_attn", "is_decoder", "predict_special_tokens"),  # we always upcast
            *("summary_type", "summary_use_proj", "summary_activation"),  # for a head that we refuse
            *("summary_proj_to_labels", "summary_first_dropout"),
        ),
    ),
    configure=_configure,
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
    renames={r"^transformer\.": ""},
    unused=r"h\.\d+\.attn\.(masked_)?bias",  # the causal mask, saved as a buffer
    transposed=r"\.blocks\.",
)

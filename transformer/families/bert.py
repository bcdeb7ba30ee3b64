"""BERT, and the encoders that differ from it by their positions, heads and names."""

from dataclasses import replace

from ..storage import CheckpointError
from .family import Derived, Family, Modules, activation_named
from .fields import Fields, Known, refusal


def _read_labels(theirs: Fields) -> Fields:
    n_labels = len(theirs["id2label"]) if theirs.get("id2label") else theirs["num_labels"]
    problem = theirs.get("problem_type")
    if problem is not None and (problem == "regression") != (n_labels == 1):
        raise refusal(
            f"problem_type {problem} with {n_labels} labels is not implemented: one label means regression",
            "problem_type",
        )
    return {"n_labels": n_labels}


def _read_head_dropout(theirs: Fields) -> Fields:
    own = theirs["classifier_dropout"]
    return {"head_dropout": theirs["hidden_dropout_prob"] if own is None else own}


def _read_roberta(theirs: Fields) -> Fields:
    """Its positions start after the padding token's id."""
    if not isinstance(theirs["pad_token_id"], int) or theirs["pad_token_id"] < 0:
        raise CheckpointError(f"pad_token_id must be a token id, not {theirs['pad_token_id']!r}")
    if theirs["architectures"][0].endswith("MaskedLM") and activation_named(theirs["hidden_act"]) != "gelu":
        raise CheckpointError("an activation in the layers that is not the head's GELU is not implemented")
    offset = theirs["pad_token_id"] + 1
    return {"position_offset": offset, "context": theirs["max_position_embeddings"] - offset}


def _read_distilbert(theirs: Fields) -> Fields:
    classifies_rows = theirs["architectures"][0].endswith("SequenceClassification")
    return {"pooler": classifies_rows, "head_dropout": theirs["seq_classif_dropout" if classifies_rows else "dropout"]}


_LABELS = Derived(
    {"num_labels": 2}, _read_labels, lambda ours: {"id2label": {str(n): f"LABEL_{n}" for n in range(ours["n_labels"])}}
)
_HEAD_DROPOUT = Derived(
    {"classifier_dropout": None}, _read_head_dropout, lambda ours: {"classifier_dropout": ours["head_dropout"]}
)
_OFFSET = Derived(
    {"pad_token_id": 1},
    _read_roberta,
    lambda ours: {"max_position_embeddings": (ours["context"] or 0) + ours["position_offset"]},
)
# What a CrossEncoder does to the logits afterwards.
_OTHERS = Known(harmless=("sbert_ce_default_activation_function", "sentence_transformers"))


def _heads(name: str) -> dict[str, str]:
    return {
        f"{name}Model": "embedding",
        f"{name}ForMaskedLM": "masked_token",
        f"{name}ForSequenceClassification": "sequence_classification",
        f"{name}ForTokenClassification": "token_classification",
    }


_EMBEDDINGS: Modules = {
    "embedding": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "trunk.positions.table": "embeddings.position_embeddings",
    "trunk.embedding_norm": "embeddings.LayerNorm",
}
_LAYER, _DISTILLED = "encoder.layer.#", "transformer.layer.#"

BERT = Family(
    "Encoder",
    _heads("Bert") | {"BertForPreTraining": "masked_token"},
    fields={
        "vocab_size": ("vocab_size", 30522),
        "context": ("max_position_embeddings", 512),
        "width": ("hidden_size", 768),
        "n_layers": ("num_hidden_layers", 12),
        "n_heads": ("num_attention_heads", 12),
        "ffn_width": ("intermediate_size", 3072),
        "activation": ("hidden_act", "gelu"),
        "norm_eps": ("layer_norm_eps", 1e-12),
        "n_token_types": ("type_vocab_size", 2),
        "dropout": ("hidden_dropout_prob", 0.1),
        "embedding_dropout": ("hidden_dropout_prob", 0.1),
        "attention_dropout": ("attention_probs_dropout_prob", 0.1),
        "tie_embeddings": ("tie_word_embeddings", True),
    },
    constants={"pre_norm": False, "embedding_norm": True, "pooling": "first", "pooler": True},
    derived=(_LABELS, _HEAD_DROPOUT),
    others=_OTHERS
    | Known(
        fixed={"position_embedding_type": "absolute", "is_decoder": False, "is_causal": False},
        harmless=(  # Google's own checkpoints have these, and transformers has never read them
            *("directionality", "pooler_type", "pooler_size_per_head", "pooler_num_attention_heads"),
            *("pooler_fc_size", "pooler_num_fc_layers"),
        ),
    ),
    modules={
        **_EMBEDDINGS,
        "trunk.blocks.#.attention.qkv": tuple(f"{_LAYER}.attention.self.{part}" for part in ("query", "key", "value")),
        "trunk.blocks.#.attention.out": f"{_LAYER}.attention.output.dense",
        "trunk.blocks.#.attention_norm": f"{_LAYER}.attention.output.LayerNorm",
        "trunk.blocks.#.ffn.up": f"{_LAYER}.intermediate.dense",
        "trunk.blocks.#.ffn.down": f"{_LAYER}.output.dense",
        "trunk.blocks.#.ffn_norm": f"{_LAYER}.output.LayerNorm",
        "head.transform": "cls.predictions.transform.dense",
        "head.norm": "cls.predictions.transform.LayerNorm",
        "head.projection": "cls.predictions.decoder",
        "head.pooler": "pooler.dense",
        "head.pooling.pooler": "pooler.dense",
        "head.classifier": "classifier",
    },
    prefix="bert.",
    outside=r"cls\.|classifier\.",
    renames={r"\.gamma$": ".weight", r"\.beta$": ".bias"},
    aliases={"cls.predictions.decoder.bias": "cls.predictions.bias"},
    unused=r"embeddings\.(position|token_type)_ids|pooler\..*|cls\..*",
)

ROBERTA = replace(
    BERT,
    heads=_heads("Roberta"),
    fields=BERT.fields | {"vocab_size": ("vocab_size", 50265)},
    derived=(*BERT.derived, _OFFSET),
    modules=BERT.modules
    | {"head.transform": "lm_head.dense", "head.norm": "lm_head.layer_norm", "head.projection": "lm_head.decoder"},
    modules_when={
        ("head", "sequence_classification"): {
            "head.pooling.pooler": "classifier.dense",
            "head.classifier": "classifier.out_proj",
        }
    },
    prefix="roberta.",
    outside=r"lm_head\.|classifier\.",
    aliases={"lm_head.decoder.bias": "lm_head.bias"},
    unused=r"embeddings\.(position|token_type)_ids|pooler\..*|lm_head\..*",
)

XLM_ROBERTA = replace(ROBERTA, heads=_heads("XLMRoberta"), fields=BERT.fields)

DISTILBERT = Family(
    "Encoder",
    _heads("DistilBert"),
    fields={
        "vocab_size": ("vocab_size", 30522),
        "context": ("max_position_embeddings", 512),
        "width": ("dim", 768),
        "n_layers": ("n_layers", 6),
        "n_heads": ("n_heads", 12),
        "ffn_width": ("hidden_dim", 3072),
        "activation": ("activation", "gelu"),
        "dropout": ("dropout", 0.1),
        "embedding_dropout": ("dropout", 0.1),
        "attention_dropout": ("attention_dropout", 0.1),
        "tie_embeddings": ("tie_word_embeddings", True),
    },
    constants=BERT.constants | {"norm_eps": 1e-12, "pooler_activation": "relu"},
    derived=(
        _LABELS,
        Derived(
            {"seq_classif_dropout": 0.2}, _read_distilbert, lambda ours: {"seq_classif_dropout": ours["head_dropout"]}
        ),
    ),
    others=_OTHERS | Known(harmless=("sinusoidal_pos_embds", "qa_dropout", "tie_weights_")),  # the table is stored
    modules={
        **_EMBEDDINGS,
        "trunk.blocks.#.attention.qkv": tuple(f"{_DISTILLED}.attention.{part}_lin" for part in "qkv"),
        "trunk.blocks.#.attention.out": f"{_DISTILLED}.attention.out_lin",
        "trunk.blocks.#.attention_norm": f"{_DISTILLED}.sa_layer_norm",
        "trunk.blocks.#.ffn.up": f"{_DISTILLED}.ffn.lin1",
        "trunk.blocks.#.ffn.down": f"{_DISTILLED}.ffn.lin2",
        "trunk.blocks.#.ffn_norm": f"{_DISTILLED}.output_layer_norm",
        "head.transform": "vocab_transform",
        "head.norm": "vocab_layer_norm",
        "head.projection": "vocab_projector",
        "head.pooling.pooler": "pre_classifier",
        "head.classifier": "classifier",
    },
    prefix="distilbert.",
    outside=r"vocab_|(pre_)?classifier\.",
    unused=r"embeddings\.position_ids",
)

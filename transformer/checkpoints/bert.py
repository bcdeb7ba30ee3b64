from ..nn.stacks import Encoder
from .family import Family, activation_named
from .fields import Fields, Known, refusal


def _configure(theirs: Fields) -> Fields:
    dropout = theirs["hidden_dropout_prob"]
    n_labels = len(theirs["id2label"]) if theirs.get("id2label") else theirs["num_labels"]
    problem = theirs.get("problem_type")
    if problem is not None and (problem == "regression") != (n_labels == 1):
        raise refusal(
            f"problem_type {problem} with {n_labels} labels is not implemented: one label means regression",
            "problem_type",
        )
    return {
        "vocab_size": theirs["vocab_size"],
        "context": theirs["max_position_embeddings"],
        "width": theirs["hidden_size"],
        "n_layers": theirs["num_hidden_layers"],
        "n_heads": theirs["num_attention_heads"],
        "ffn_width": theirs["intermediate_size"],
        "activation": activation_named(theirs["hidden_act"]),
        "pre_norm": False,
        "norm_eps": theirs["layer_norm_eps"],
        "n_token_types": theirs["type_vocab_size"],
        "embedding_norm": True,
        "dropout": dropout,
        "embedding_dropout": dropout,
        "attention_dropout": theirs["attention_probs_dropout_prob"],
        "head_dropout": dropout if theirs["classifier_dropout"] is None else theirs["classifier_dropout"],
        "n_labels": n_labels,
        "pooling": "first",
        "pooler": True,
    }


_LAYER = "encoder.layer.#"

BERT = Family(
    Encoder,
    heads={
        "BertModel": "embedding",
        "BertForMaskedLM": "masked_token",
        "BertForPreTraining": "masked_token",
        "BertForSequenceClassification": "sequence_classification",
        "BertForTokenClassification": "token_classification",
    },
    defaults={
        "vocab_size": 30522,
        "max_position_embeddings": 512,
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "intermediate_size": 3072,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-12,
        "type_vocab_size": 2,
        "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1,
        "classifier_dropout": None,
        "num_labels": 2,
        "tie_word_embeddings": True,
    },
    others=Known(
        fixed={"position_embedding_type": "absolute", "is_decoder": False, "is_causal": False},
        harmless=(
            # Google's own checkpoints have these, and transformers has never read them.
            *("directionality", "pooler_type", "pooler_size_per_head", "pooler_num_attention_heads"),
            *("pooler_fc_size", "pooler_num_fc_layers"),
            # What a CrossEncoder does to the logits afterwards.
            *("sbert_ce_default_activation_function", "sentence_transformers"),
        ),
    ),
    configure=_configure,
    modules={
        "embedding": "embeddings.word_embeddings",
        "token_types": "embeddings.token_type_embeddings",
        "trunk.positions.table": "embeddings.position_embeddings",
        "trunk.embedding_norm": "embeddings.LayerNorm",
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
    output_weight="cls.predictions.decoder.weight",
    renames={
        r"^bert\.": "",
        r"\.gamma$": ".weight",
        r"\.beta$": ".bias",
        r"^cls\.predictions\.bias$": "cls.predictions.decoder.bias",
    },
    unused=r"embeddings\.(position|token_type)_ids|pooler\..*|cls\..*",
)

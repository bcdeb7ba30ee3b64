"""Tiny random checkpoints of every family."""

import transformers

from tests.support import DEVICE, padded_batch, randomized

TOKENS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = TOKENS | {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 40}
GPT2 = TOKENS | {"n_embd": 24, "n_layer": 2, "n_head": 2}
T5 = TOKENS | {
    "d_model": 24,
    "d_kv": 8,
    "d_ff": 40,
    "num_layers": 1,
    "num_decoder_layers": 2,
    "num_heads": 2,
    "decoder_start_token_id": 0,
}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 6}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 50.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 256}
GROUPED = SIZES | {"num_key_value_heads": 1, "sliding_window": 3}
ROBERTA = SIZES | {"pad_token_id": 1, "num_hidden_layers": 1, "num_labels": 3}
DISTILBERT = TOKENS | {"dim": 24, "n_layers": 1, "n_heads": 3, "hidden_dim": 40, "num_labels": 3}
MODELS = {
    "gpt2": ("GPT2LMHeadModel", GPT2),
    "bert": ("BertForMaskedLM", SIZES),
    "bert untied": ("BertForMaskedLM", SIZES | {"tie_word_embeddings": False, "num_hidden_layers": 1}),
    "bert sequences": ("BertForSequenceClassification", SIZES | {"num_labels": 3, "num_hidden_layers": 1}),
    "bert tokens": ("BertForTokenClassification", SIZES | {"num_labels": 50, "num_hidden_layers": 1}),
    "t5": ("T5ForConditionalGeneration", T5),
    "flan": ("T5ForConditionalGeneration", T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "llama": (
        "LlamaForCausalLM",
        SIZES
        | {"num_key_value_heads": 1, "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}},
    ),
    "llama 3": (
        "LlamaForCausalLM",
        SIZES | {"head_dim": 16, "attention_bias": True, "tie_word_embeddings": True, "rope_parameters": LLAMA3},
    ),
    "mistral": ("MistralForCausalLM", GROUPED | {"num_hidden_layers": 1}),
    "qwen2": (
        "Qwen2ForCausalLM",
        GROUPED
        | {
            "use_sliding_window": True,
            "max_window_layers": 1,
            "rope_parameters": YARN,
            "max_position_embeddings": 1024,
        },
    ),
    "qwen3": (
        "Qwen3ForCausalLM",
        GROUPED | {"head_dim": 16, "use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "roberta": ("RobertaForMaskedLM", ROBERTA),
    "roberta sequences": ("RobertaForSequenceClassification", ROBERTA),
    "xlm-roberta tokens": ("XLMRobertaForTokenClassification", ROBERTA | {"num_labels": 50}),
    "distilbert": ("DistilBertForMaskedLM", DISTILBERT),
    "distilbert sequences": ("DistilBertForSequenceClassification", DISTILBERT),
}


def inputs_for(name):
    ids, mask = padded_batch((9, 4))
    has_types = name.startswith(("bert", "roberta"))
    return {"input_ids": ids, "attention_mask": mask} | ({"token_type_ids": ids % 2} if has_types else {})


def saved(folder, architecture, fields, **options):
    kind = getattr(transformers, architecture)
    model = randomized(kind._from_config(kind.config_class(**fields), attn_implementation="eager")).eval()
    model.save_pretrained(folder, **options)
    return model.to(DEVICE)

"""generation_config.json, whose fields older checkpoints keep in config.json."""

from .fields import Fields, Known

GENERATION = Known(
    honoured=("eos_token_id", "pad_token_id", "decoder_start_token_id"),
    # These change even the greedy tokens.
    fixed={
        **dict.fromkeys(("num_beams", "num_beam_groups", "repetition_penalty", "encoder_repetition_penalty"), 1),
        **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
        **dict.fromkeys(("penalty_alpha", "diversity_penalty"), 0),
        **dict.fromkeys(("bad_words_ids", "force_words_ids", "constraints", "sequence_bias", "stop_strings")),
        **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id")),
        **dict.fromkeys(("forced_decoder_ids", "exponential_decay_length_penalty", "watermarking_config")),
        **dict.fromkeys(("dola_layers", "assistant_ensemble_weight")),
        "guidance_scale": 1,
        "token_healing": False,
        "remove_invalid_values": False,
    },
    harmless=(
        # Our `generate` takes the length and the sampling from its arguments alone.
        *("max_length", "max_new_tokens", "max_time", "num_return_sequences", "bos_token_id"),
        *("do_sample", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
        # These act only on beams, or on how transformers computes and returns the same tokens.
        *("early_stopping", "length_penalty", "low_memory", "renormalize_logits", "prefill_chunk_size"),
        *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "return_legacy_cache"),
        *("compile_config", "disable_compile", "continuous_batching_config", "use_mtp", "speculation_type"),
        *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
        *("assistant_early_exit", "assistant_lookbehind", "target_lookbehind"),
        *("prompt_lookup_num_tokens", "max_matching_ngram_size"),
        *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
        *("_from_model_config", "_commit_hash", "transformers_version"),
    ),
)


def special_tokens(theirs: Fields) -> Fields:
    ends = theirs.get("eos_token_id")
    return {
        "eos_token_ids": () if ends is None else tuple(ends) if isinstance(ends, list) else (ends,),
        "pad_token_id": theirs.get("pad_token_id"),
        "decoder_start_token_id": theirs.get("decoder_start_token_id") or 0,
    }

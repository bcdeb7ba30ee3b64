"""generation_config.json, whose fields older checkpoints keep in config.json."""

from .fields import Fields, Known

GENERATION = Known(
    honoured=(
        *("eos_token_id", "pad_token_id", "decoder_start_token_id", "repetition_penalty"),
        *("do_sample", "temperature", "top_k", "top_p", "max_new_tokens"),  # by `tritonformer chat`
    ),
    # These change even the greedy tokens.
    fixed={
        **dict.fromkeys(("num_beams", "num_beam_groups", "encoder_repetition_penalty"), 1),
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
        # Limits, and filters of sampling, that we leave to the caller.
        *("max_length", "max_time", "num_return_sequences", "bos_token_id"),
        *("min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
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


def read_generation(theirs: Fields) -> Fields:
    given = {name: value for name, value in theirs.items() if value is not None}
    ends = given.get("eos_token_id", ())
    ours = {
        "eos_token_ids": tuple(ends) if isinstance(ends, (list, tuple)) else (ends,),
        "pad_token_id": given.get("pad_token_id"),
        "decoder_start_token_id": given.get("decoder_start_token_id", 0),
        "repetition_penalty": given.get("repetition_penalty", 1.0),
        "max_new_tokens": given.get("max_new_tokens") or None,
    }
    if given.get("do_sample"):  # with transformers' defaults
        top_k, top_p = given.get("top_k", 50), given.get("top_p", 1.0)
        ours |= {"top_k": top_k if top_k > 0 else None, "top_p": top_p if 0 < top_p < 1 else None}
        ours["temperature"] = given.get("temperature", 1.0)
    return ours


def write_tokens(ours: Fields, has_decoder_start: bool) -> Fields:
    """Even those that are None, since a family has defaults."""
    ends = list(ours["eos_token_ids"])
    theirs = {"eos_token_id": ends[0] if len(ends) == 1 else ends or None, "pad_token_id": ours["pad_token_id"]}
    return theirs | ({"decoder_start_token_id": ours["decoder_start_token_id"]} if has_decoder_start else {})


def write_sampling(ours: Fields) -> Fields:
    theirs = {name: ours[name] for name in ("repetition_penalty", "max_new_tokens")}
    if ours["temperature"] > 0:
        theirs |= {
            "do_sample": True,
            "temperature": ours["temperature"],
            "top_k": ours["top_k"] or 0,
            "top_p": ours["top_p"],
        }
    return theirs

"""Choosing the family that can express a model, and writing its config."""

import dataclasses
import warnings

from ...families import FAMILIES
from ...families.family import Family
from ...families.fields import Fields
from ...families.generation_config import write_tokens
from ...families.origin import Origin
from ...storage import CheckpointError
from ..config import DROPOUTS, Config

# Any config can hold these.
_OF_GENERATION = (
    *("eos_token_ids", "pad_token_id", "decoder_start_token_id", "repetition_penalty"),
    *("temperature", "top_k", "top_p", "max_new_tokens"),
)


def spelt_out(config: Config, stack: str) -> Fields:
    """Every field, with its value where the Config leaves it to follow from others."""
    causal, layers = stack != "Encoder", range(max(config.n_layers, config.n_decoder_layers or 0))
    windowed = tuple(layer for layer in layers if config.window_of(layer))
    return dataclasses.asdict(config) | {
        "n_kv_heads": config.key_heads,
        "head_size": config.size_of_head,
        "ffn_width": config.ffn_width or 4 * config.width,
        "n_decoder_layers": config.n_decoder_layers or config.n_layers,
        "attention_scale": config.size_of_head**-0.5 if config.attention_scale is None else config.attention_scale,
        "output_bias": config.output_has_bias,
        "window": config.window if windowed else None,
        "windowed_layers": windowed,
        "head": config.head_for(causal),
        "pooling": config.pooling_for(causal),
    }


def _without_effect(ours: Fields, stack: str) -> set[str]:
    """The fields that change no result of this model."""
    head, pools = ours["head"], ours["head"] in ("embedding", "sequence_classification")
    matter = {
        ("context",): ours["positions"] == "learned",
        ("n_decoder_layers",): stack == "EncoderDecoder",
        ("norm_bias",): ours["norm"] == "layer" and ours["norm_gain"],
        ("rotary_base", "rotary_scaling"): ours["positions"] == "rotary",
        ("relative_buckets", "relative_max_distance"): ours["positions"] == "t5",
        ("tie_embeddings", "logit_scale"): head.endswith("_token"),
        ("n_labels", "head_dropout"): head.endswith("_classification"),
        ("pooling", "pooler", "normalize_embedding"): pools,
        ("pooler_activation",): pools and ours["pooler"],
    }
    return {*_OF_GENERATION, *(name for names, does in matter.items() if not does for name in names)}


def is_sentence_model(ours: Fields) -> bool:
    return ours["head"] == "embedding" and not ours["pooler"]


def _attempt(family: Family, ours: Fields, stack: str) -> tuple[Fields, dict[str, str]]:
    """Their config, and what is wrong with each of our fields that does not come back from it."""
    architecture = next((name for name, head in family.heads.items() if head == ours["head"]), next(iter(family.heads)))
    # What they require must have a value. If that changes the model, it will not come back.
    required = {
        name: ours[name] or family.fields[name][1]
        for name in ("vocab_size", "context", "n_token_types")
        if name in family.fields
    }
    theirs = (
        {"architectures": [architecture]}
        | family.write(ours | required)
        | write_tokens(ours, stack == "EncoderDecoder")
    )
    try:
        back = spelt_out(Config(**family.read(theirs), head=family.heads[architecture]), stack)
    except ValueError as error:
        return theirs, dict.fromkeys(ours, str(error))
    if is_sentence_model(ours):  # sentence-transformers' files say the rest
        back |= {name: ours[name] for name in ("pooler", "pooling", "normalize_embedding")}
    idle = _without_effect(ours, stack)
    names = [name for name in ours if ours[name] != back[name] and name not in idle]
    return theirs, {name: f"{name}={ours[name]!r} would be {back[name]!r}" for name in names}


def their_config(ours: Fields, stack: str, origin: Origin) -> Fields:
    """Of the family that the model came from, or else the first that can express it."""
    kinds = [kind for kind, family in FAMILIES.items() if family.stack == stack]
    attempts = {kind: _attempt(FAMILIES[kind], ours, stack) for kind in kinds}
    obstacles = {
        kind: [text for name, text in faults.items() if name not in DROPOUTS] for kind, (_, faults) in attempts.items()
    }
    kind = min(kinds, key=lambda kind: (len(obstacles[kind]), kind != origin.notes.get("model_type")))
    if obstacles[kind]:
        reasons = "; ".join(dict.fromkeys(obstacles[kind]))
        raise CheckpointError(
            f"no family of transformers can express this model. In the nearest, {kind}, {reasons}. Use `save`"
        )
    theirs, dropouts = attempts[kind]
    if dropouts:
        warnings.warn(f"{kind} would train with other dropout: {'; '.join(dropouts.values())}", stacklevel=4)
    labels = theirs.pop("id2label", None)
    if ours["head"].endswith("_classification"):
        is_same_task = len(origin.notes.get("id2label", ())) == ours["n_labels"]
        kept = ("id2label", "label2id", "problem_type") if is_same_task else ()
        theirs |= {"id2label": labels} | {name: origin.notes[name] for name in kept if name in origin.notes}
    return {"model_type": kind, "bos_token_id": origin.notes.get("bos_token_id")} | theirs

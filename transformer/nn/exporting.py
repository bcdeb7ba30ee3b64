"""Writing transformers' format, from the families' mappings read backwards."""

import dataclasses
import json
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import Tokenizer
from torch import Tensor

from ..families import FAMILIES
from ..families.family import Family
from ..families.fields import Fields
from ..families.generation_config import write_sampling, write_tokens
from ..families.origin import SPECIAL_TOKENS, TOKENIZER_FILES, Origin, mask_token_of
from ..families.sentence import sentence_files
from ..storage import CheckpointError, Source, read_optional_json
from ..writing import Files, json_bytes, replace_files, saving_to, settle_links
from .config import DROPOUTS, Config
from .saving import weights_of

# Any config can hold these.
_OF_GENERATION = (
    *("eos_token_ids", "pad_token_id", "decoder_start_token_id", "repetition_penalty"),
    *("temperature", "top_k", "top_p", "max_new_tokens"),
)


def _spelt_out(config: Config, stack: str) -> Fields:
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


def _is_sentence_model(ours: Fields) -> bool:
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
        back = _spelt_out(Config(**family.read(theirs), head=family.heads[architecture]), stack)
    except ValueError as error:
        return theirs, dict.fromkeys(ours, str(error))
    if _is_sentence_model(ours):  # sentence-transformers' files say the rest
        back |= {name: ours[name] for name in ("pooler", "pooling", "normalize_embedding")}
    names = [name for name in ours if ours[name] != back[name] and name not in _without_effect(ours, stack)]
    return theirs, {name: f"{name}={ours[name]!r} would be {back[name]!r}" for name in names}


def _their_config(ours: Fields, stack: str, origin: Origin) -> Fields:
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


def _check_read_back(files: dict[str, bytes], model_type: str) -> None:
    """For some families, such as Qwen2, AutoTokenizer imposes that family's rules on any vocabulary."""
    from transformers import AutoTokenizer  # slow to import

    def rules(text: str | bytes) -> tuple[Any, ...]:
        parts = json.loads(text)
        return parts["normalizer"], parts["pre_tokenizer"], parts["model"]["type"]

    with TemporaryDirectory() as folder:
        for name, content in (files | {"config.json": json_bytes({"model_type": model_type})}).items():
            Path(folder, name).write_bytes(content)
        theirs = AutoTokenizer.from_pretrained(folder).backend_tokenizer
    if rules(theirs.to_str()) != rules(files["tokenizer.json"]):
        raise CheckpointError(
            f"transformers would split text by {model_type}'s rules, not this tokenizer's. Use `save`"
        )


def _tokenizer_files(tokenizer: Tokenizer | None, ours: Fields, model_type: str, origin: Origin) -> Files:
    """The checkpoint's own as they were. Another is written under the class that takes tokenizer.json at its word."""
    if tokenizer is None:
        if origin.is_from_transformers or not origin.files:
            return dict(origin.files)
        tokenizer = Tokenizer.from_buffer(origin.files["tokenizer.json"])
    ids = {"eos_token": next(iter(ours["eos_token_ids"]), None), "pad_token": ours["pad_token_id"]}
    tokens = {name: tokenizer.id_to_token(n) for name, n in ids.items() if n is not None and n >= 0}
    tokens |= {"mask_token": mask_token_of(tokenizer)} | {
        name: origin.notes[name] for name in SPECIAL_TOKENS if name in origin.notes
    }
    special = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    settings: Fields = {name: token for name, token in tokens.items() if token in special}
    inputs = ["input_ids", *["token_type_ids"] * ((ours["n_token_types"] or 0) > 1), "attention_mask"]
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": inputs}
    settings |= {
        name: value
        for name, value in (("model_max_length", ours["context"]), ("chat_template", origin.notes.get("chat_template")))
        if value
    }
    files = {"tokenizer.json": tokenizer.to_str().encode(), "tokenizer_config.json": json_bytes(settings)}
    _check_read_back(files, model_type)
    return dict(files)


def _their_weights(weights: dict[str, Tensor], family: Family, ours: Fields) -> dict[str, Tensor]:
    has_head = ours["head"] not in ("none", "embedding")
    converted = (family.convert_back(name, tensor, ours, has_head) for name, tensor in weights.items())
    return {name: tensor for tensors in converted for name, tensor in tensors.items()}


def _check_destination(folder: Path) -> None:
    if (folder / "config.json").exists() and "model_type" not in read_optional_json(folder / "config.json"):
        raise FileExistsError(f"{folder} holds a config.json in another format, which saving would destroy")
    if (folder / "adapter_config.json").exists():
        raise FileExistsError(f"{folder} holds an adapter, which transformers would add to this model")


def save_pretrained(model: Any, stack: type, destination: Source, tokenizer: Tokenizer | None) -> None:
    folder, ours = Path(destination).expanduser(), _spelt_out(model.config, stack.__name__)
    _check_destination(folder)
    theirs = _their_config(ours, stack.__name__, model.origin)
    weights = weights_of(model, stack, model.config)
    theirs["dtype"] = str(weights["embedding.weight"].dtype).removeprefix("torch.")
    tokenizer_files = _tokenizer_files(tokenizer, ours, theirs["model_type"], model.origin)

    descriptions = (
        sentence_files(ours, model.origin.notes.get("do_lower_case", False)) if _is_sentence_model(ours) else {}
    )
    if ours["head"] == "next_token":
        settings = {name: value for name, value in theirs.items() if name.endswith("token_id")} | write_sampling(ours)
        descriptions["generation_config.json"] = {name: value for name, value in settings.items() if value is not None}
    files: Files = {"model.safetensors": _their_weights(weights, FAMILIES[theirs["model_type"]].for_model(ours), ours)}
    files |= tokenizer_files | {
        name: json_bytes(each) for name, each in (descriptions | {"config.json": theirs}).items()
    }

    with saving_to(folder, settle_links):
        outdated = ["model.safetensors.index.json", *(path.name for path in folder.glob("model-*-of-*.safetensors"))]
        outdated += ["generation_config.json", "modules.json", *(TOKENIZER_FILES if tokenizer_files else ())]
        replace_files(folder, files, outdated)

"""The files of the tokenizer that goes with a model."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import Tokenizer

from ...families.fields import Fields
from ...families.origin import SPECIAL_TOKENS, Origin, mask_token_of
from ...storage import CheckpointError
from ...writing import Files, json_bytes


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


def _settings(tokenizer: Tokenizer, ours: Fields, origin: Origin) -> Fields:
    """Under the class that takes tokenizer.json at its word."""
    ids = {"eos_token": next(iter(ours["eos_token_ids"]), None), "pad_token": ours["pad_token_id"]}
    tokens = {name: tokenizer.id_to_token(n) for name, n in ids.items() if n is not None and n >= 0}
    tokens["mask_token"] = mask_token_of(tokenizer)
    tokens |= {name: origin.notes[name] for name in SPECIAL_TOKENS if name in origin.notes}
    special = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", *["token_type_ids"] * ((ours["n_token_types"] or 0) > 1), "attention_mask"],
        "model_max_length": ours["context"],
        "chat_template": origin.notes.get("chat_template"),
        **{name: token for name, token in tokens.items() if token in special},
    }
    return {name: value for name, value in settings.items() if value is not None}


def tokenizer_files(tokenizer: Tokenizer | None, ours: Fields, model_type: str, origin: Origin) -> Files:
    """By default the checkpoint's own, as they were."""
    if tokenizer is None:
        if origin.is_from_transformers or not origin.files:
            return dict(origin.files)
        tokenizer = Tokenizer.from_buffer(origin.files["tokenizer.json"])
    settings = json_bytes(_settings(tokenizer, ours, origin))
    files = {"tokenizer.json": tokenizer.to_str().encode(), "tokenizer_config.json": settings}
    _check_read_back(files, model_type)
    return dict(files)

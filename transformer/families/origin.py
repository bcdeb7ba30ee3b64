"""What a checkpoint holds beside the model, kept so that it can be handed back: names of labels, and the tokenizer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..storage import CheckpointError, read_optional_json
from .fields import Fields

VOCABULARIES = (
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "spiece.model",
    "tokenizer.model",
    "sentencepiece.bpe.model",
)
_TEMPLATE = "chat_template.jinja"
TOKENIZER_FILES = (
    *VOCABULARIES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    _TEMPLATE,
)
SPECIAL_TOKENS = tuple(f"{kind}_token" for kind in ("bos", "eos", "pad", "unk", "mask", "cls", "sep"))
_OF_CONFIG = ("model_type", "id2label", "label2id", "problem_type", "bos_token_id")


class Origin(NamedTuple):
    """
    Attributes:
        notes: fields of config.json, the special tokens, and the chat template. `save` keeps these.
        files: the tokenizer's, as they were. Of a model from `save`, only tokenizer.json.
    """

    notes: Mapping[str, Any]
    files: Mapping[str, bytes]
    is_from_transformers: bool = False


def mask_token_of(tokenizer: Any) -> str | None:
    return next((token for token in ("[MASK]", "<mask>") if tokenizer.token_to_id(token) is not None), None)


def _template_in(folder: Path, settings: Fields) -> Any:
    if (folder / _TEMPLATE).exists():
        try:
            return (folder / _TEMPLATE).read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise CheckpointError(f"{_TEMPLATE} is not UTF-8 text: {error}") from error
    template = settings.get("chat_template")
    if isinstance(template, list):
        return next((each["template"] for each in template if each["name"] == "default"), None)
    return template


def origin_in(folder: Path, config: Fields) -> Origin:
    settings = read_optional_json(folder / "special_tokens_map.json") | read_optional_json(
        folder / "tokenizer_config.json"
    )
    tokens = {name: settings.get(name) for name in SPECIAL_TOKENS}
    notes = {name: config.get(name) for name in _OF_CONFIG} | {
        **{name: token.get("content") if isinstance(token, dict) else token for name, token in tokens.items()},
        "chat_template": _template_in(folder, settings),
        "do_lower_case": read_optional_json(folder / "sentence_bert_config.json").get("do_lower_case"),
    }
    has_tokenizer = any((folder / name).exists() for name in VOCABULARIES)
    files = {
        name: (folder / name).read_bytes() for name in TOKENIZER_FILES if has_tokenizer and (folder / name).exists()
    }
    return Origin({name: value for name, value in notes.items() if value is not None}, files, is_from_transformers=True)

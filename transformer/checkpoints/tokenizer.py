"""load_tokenizer."""

from pathlib import Path

from tokenizers import Tokenizer, normalizers

from ..families.origin import TOKENIZER_FILES, VOCABULARIES
from ..nn import saving
from ..storage import CheckpointError, Source, existing, read_optional_json
from .files import folder_with


def _as_saved(path: Path) -> Tokenizer:
    text = existing(path).read_text(encoding="utf-8-sig")
    try:
        return Tokenizer.from_str(text)
    except Exception as error:  # the only class that tokenizers raises
        raise CheckpointError(f"{path} is cut off or damaged: {error}") from error


def _as_in_transformers(folder: Path) -> Tokenizer:
    """Its tokenizer classes overrule parts of tokenizer.json, and can do without it."""
    from transformers import AutoTokenizer  # slow to import

    if not any((folder / name).exists() for name in VOCABULARIES):  # it would make an empty one
        raise FileNotFoundError(f"{folder} has no tokenizer: none of {', '.join(VOCABULARIES)}")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
    except Exception as error:
        raise CheckpointError(f"cannot read the tokenizer in {folder}: {error}") from error


def load_tokenizer(hub_name_or_folder: Source, *, revision: str | None = None) -> Tokenizer:
    """A `tokenizers.Tokenizer` that gives AutoTokenizer's ids, and neither pads nor truncates."""
    folder = folder_with(hub_name_or_folder, revision, *TOKENIZER_FILES, "config.json", "sentence_bert_config.json")
    description = read_optional_json(folder / "config.json")
    if description.get("format") == saving.FORMAT or not (description or (folder / "tokenizer_config.json").exists()):
        tokenizer = _as_saved(saving.tokenizer_path(folder, description))
    else:
        tokenizer = _as_in_transformers(folder)
    if read_optional_json(folder / "sentence_bert_config.json").get("do_lower_case"):
        own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer

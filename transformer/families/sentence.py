"""What sentence-transformers does around an encoder, if the checkpoint is one of theirs."""

from pathlib import Path
from typing import Any

from ..storage import CheckpointError, read_json
from .fields import Description, Fields, Known

FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "?_*/config.json")

_MODES = {"mean_tokens": "mean", "mean": "mean", "cls_token": "first", "cls": "first", "lasttoken": "last"}
_SWITCHES = ("cls_token", "mean_tokens", "max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_MODEL = Known(
    fixed={"model_type": "SentenceTransformer", "default_prompt_name": None, "truncate_dim": None},
    harmless=("__version__", "prompts", "similarity_fn_name"),  # a prompt is used only when it is asked for
)
_TRANSFORMER = Known(
    honoured=("max_seq_length", "do_lower_case"),
    fixed={
        "transformer_task": "feature-extraction",
        "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
        "module_output_name": "token_embeddings",
    },
    harmless=("unpad_inputs",),
)
_POOLING = Known(
    honoured=("pooling_mode", *(f"pooling_mode_{switch}" for switch in _SWITCHES)),
    fixed={"include_prompt": True},
    harmless=("word_embedding_dimension", "embedding_dimension"),
)
_NORMALIZE = Known(fixed=dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding"))


def _pooling_mode(settings: Fields) -> str:
    mode = settings.get("pooling_mode") or "+".join(each for each in _SWITCHES if settings.get(f"pooling_mode_{each}"))
    if not isinstance(mode, str) or mode not in _MODES:
        raise CheckpointError(f"the pooling mode {mode!r} is not implemented")
    return _MODES[mode]


def sentence_fields(description: Description, context: int) -> Fields:
    """Our Config's fields. The context ends where sentence-transformers would cut the text off."""
    if not (description.folder / "modules.json").exists():
        return {}
    modules = read_json(description.folder / "modules.json", list)
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    is_theirs = all(module["type"].startswith("sentence_transformers.") for module in modules)
    if not is_theirs or kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        names = ", ".join(module["type"] for module in modules)
        raise CheckpointError(f"the modules {names} are not implemented; Transformer, Pooling and Normalize are")

    description.read("config_sentence_transformers.json", _MODEL)
    limit = description.read("sentence_bert_config.json", _TRANSFORMER).get("max_seq_length")
    if limit is None and "max_seq_length" not in description.ignored:
        limit = description.read("tokenizer_config.json").get("model_max_length")
    pooling, *normalize = (
        description.read(f"{Path(module['path']).name}/config.json", known)
        for module, known in zip(modules[1:], (_POOLING, _NORMALIZE), strict=False)
    )
    fields = {"pooler": False, "pooling": _pooling_mode(pooling), "normalize_embedding": bool(normalize)}
    return fields | {"context": min(limit or context, context)}


def sentence_files(ours: Fields, lower_case: bool) -> dict[str, Any]:
    """The JSON files that `sentence_fields` reads, by name."""
    kinds = ["Transformer", "Pooling", *["Normalize"] * bool(ours["normalize_embedding"])]
    modules = [
        {"idx": n, "name": str(n), "path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(kinds)
    ]
    modes = {f"pooling_mode_{switch}": _MODES.get(switch) == ours["pooling"] for switch in _SWITCHES}
    return {
        "modules.json": modules,
        "sentence_bert_config.json": {"max_seq_length": ours["context"], "do_lower_case": lower_case},
        "1_Pooling/config.json": {"word_embedding_dimension": ours["width"]} | modes,
    }

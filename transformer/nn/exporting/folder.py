"""save_pretrained."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from torch import Tensor

from ...families import FAMILIES
from ...families.fields import Fields
from ...families.generation_config import write_sampling
from ...families.origin import TOKENIZER_FILES, VOCABULARIES, Origin
from ...families.sentence import sentence_files
from ...storage import Source, read_optional_json
from ...writing import Files, json_bytes, replace_files, saving_to, settle_links
from ..saving import weights_of
from .config import is_sentence_model, spelt_out, their_config
from .tokenizer import tokenizer_files


def _their_weights(weights: dict[str, Tensor], model_type: str, ours: Fields) -> dict[str, Tensor]:
    family, has_head = FAMILIES[model_type].for_model(ours), ours["head"] not in ("none", "embedding")
    converted = (family.convert_back(name, tensor, ours, has_head) for name, tensor in weights.items())
    return {name: tensor for tensors in converted for name, tensor in tensors.items()}


def _descriptions(theirs: Fields, ours: Fields, origin: Origin) -> Files:
    """config.json comes last."""
    contents = sentence_files(ours, origin.notes.get("do_lower_case", False)) if is_sentence_model(ours) else {}
    if ours["head"] == "next_token":
        settings = {name: value for name, value in theirs.items() if name.endswith("token_id")} | write_sampling(ours)
        contents["generation_config.json"] = {name: value for name, value in settings.items() if value is not None}
    return {name: json_bytes(content) for name, content in (contents | {"config.json": theirs}).items()}


def _awaits_its_model(folder: Path) -> bool:
    """Whether someone has saved a tokenizer here first. A save of ours that was stopped has left weights too."""
    has_model = any((folder / name).exists() for name in ("config.json", "model.safetensors"))
    return not has_model and any((folder / name).exists() for name in VOCABULARIES)


def _check_destination(folder: Path) -> None:
    if (folder / "config.json").exists() and "model_type" not in read_optional_json(folder / "config.json"):
        raise FileExistsError(f"{folder} holds a config.json in another format, which saving would destroy")
    if (folder / "adapter_config.json").exists():
        raise FileExistsError(f"{folder} holds an adapter, which transformers would add to this model")


def save_pretrained(model: Any, stack: type, destination: Source, tokenizer: Tokenizer | None) -> None:
    folder, ours, origin = Path(destination).expanduser(), spelt_out(model.config, stack.__name__), model.origin
    _check_destination(folder)
    theirs, weights = their_config(ours, stack.__name__, origin), weights_of(model, stack)
    theirs["dtype"] = str(weights["embedding.weight"].dtype).removeprefix("torch.")
    keeps_tokenizer = tokenizer is None and _awaits_its_model(folder)
    of_tokenizer = {} if keeps_tokenizer else tokenizer_files(tokenizer, ours, theirs["model_type"], origin)
    files: Files = {"model.safetensors": _their_weights(weights, theirs["model_type"], ours)}
    with saving_to(folder, settle_links):
        outdated = ["model.safetensors.index.json", *(path.name for path in folder.glob("model-*-of-*.safetensors"))]
        outdated += ["generation_config.json", "modules.json", *(TOKENIZER_FILES if of_tokenizer else ())]
        replace_files(folder, files | of_tokenizer | _descriptions(theirs, ours, origin), outdated)

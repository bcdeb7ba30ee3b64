"""Checkpoints as transformers saves them."""

import re
from pathlib import Path

import torch
from torch import Tensor

from ..nn.config import Config
from ..nn.model import Model
from .bert import BERT
from .family import Family, Fields
from .files import CheckpointError, read_json
from .gpt2 import GPT2
from .llama import LLAMA
from .native import skeleton
from .t5 import T5

FAMILIES = {"gpt2": GPT2, "bert": BERT, "t5": T5, "llama": LLAMA}
_FIXED_FOR_ALL: Fields = {"quantization_config": None, "pruned_heads": {}}
_POOLING_MODES = {"mean_tokens": "mean", "mean": "mean", "cls_token": "first", "cls": "first", "lasttoken": "last"}


def family_of(theirs: Fields) -> Family:
    model_type = theirs.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise CheckpointError(
            f"the architecture (model_type) {model_type!r} is not implemented; {', '.join(FAMILIES)} are"
        )
    return FAMILIES[model_type]


def _sentence_pooling(folder: Path) -> Fields:
    """What sentence-transformers does after the encoder, if the checkpoint is one of theirs."""
    if not (folder / "modules.json").exists():
        return {}
    fields: Fields = {"pooler": False}
    for module in read_json(folder / "modules.json", list):
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            settings = read_json(folder / Path(module["path"]).name / "config.json")
            switched_on = [
                key.removeprefix("pooling_mode_")
                for key in settings
                if key.startswith("pooling_mode_") and settings[key]
            ]
            mode = settings.get("pooling_mode") or "+".join(switched_on)
            if mode not in _POOLING_MODES:
                raise CheckpointError(f"the pooling mode {mode!r} is not implemented")
            fields["pooling"] = _POOLING_MODES[mode]
        elif kind == "Normalize":
            fields["normalize_embedding"] = True
        elif kind != "Transformer":
            raise CheckpointError(f"the sentence-transformers module {kind} is not implemented")
    return fields


def _special_tokens(theirs: Fields, folder: Path) -> Fields:
    if (folder / "generation_config.json").exists():
        theirs = theirs | read_json(folder / "generation_config.json")
    ends = theirs.get("eos_token_id")
    return {
        "eos_token_ids": () if ends is None else tuple(ends) if isinstance(ends, list) else (ends,),
        "pad_token_id": theirs.get("pad_token_id"),
        "decoder_start_token_id": theirs.get("decoder_start_token_id") or 0,
    }


def config_fields(family: Family, theirs: Fields, folder: Path) -> Fields:
    """Our Config's fields as far as the JSON files settle them, so that a refusal comes before any download."""
    for name, value in (_FIXED_FOR_ALL | family.fixed).items():
        if theirs.get(name) not in (None, value):
            raise CheckpointError(f"config.json sets {name} to {theirs[name]!r}, which is not implemented")
    architecture = (theirs.get("architectures") or list(family.heads))[0]
    if architecture not in family.heads:
        raise CheckpointError(f"the architecture {architecture} is not implemented; {', '.join(family.heads)} are")
    theirs = family.defaults | theirs
    fields = family.configure(theirs) | _special_tokens(theirs, folder)
    fields |= {"head": family.heads[architecture], "tie_embeddings": theirs["tie_word_embeddings"]}
    return fields | _sentence_pooling(folder) if fields["head"] == "embedding" else fields


def convert(family: Family, fields: Fields, stored: dict[str, Tensor]) -> tuple[Model, dict[str, Tensor]]:
    """A model without weights, and the weights for it."""
    tensors = family.renamed(stored)
    output, embedding = (tensors.get(family.output_weight), tensors.get(family.sources_of("embedding.weight")[0]))
    if fields["tie_embeddings"] and output is not None and embedding is not None:
        # As in transformers, weights that differ overrule a config that says tied. A re-saved flan-T5 does.
        fields = fields | {"tie_embeddings": torch.equal(output, embedding)}
        if fields["tie_embeddings"]:
            del tensors[family.output_weight]
    if fields["head"] == "embedding" and not any(name.startswith("pooler.") for name in tensors):
        fields = fields | {"pooler": False}

    model = skeleton(family.stack, Config(**fields), len(stored))
    weights = {name: family.convert(name, parameter.shape, tensors) for name, parameter in model.named_parameters()}
    surplus = [name for name in tensors if not re.fullmatch(family.unused, name)]
    if surplus:
        raise CheckpointError(f"the config has no place for the weight {surplus[0]} ({len(surplus)} such in all)")
    return model, weights

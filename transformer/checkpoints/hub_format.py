"""Checkpoints as transformers saves them."""

import re

import torch
from torch import Tensor

from ..families import FAMILIES
from ..families.family import Family
from ..families.fields import Description, Fields, Known, refusal
from ..families.generation_config import GENERATION, read_generation
from ..families.sentence import sentence_fields
from ..nn.config import Config
from ..nn.model import Model
from ..storage import CheckpointError
from .native import STACKS, skeleton

ADAPTER = "adapter_config.json"
_IN_ANY_CONFIG = GENERATION | Known(
    honoured=("model_type", "architectures", "id2label", "num_labels", "problem_type"),
    fixed={
        **dict.fromkeys(("quantization_config", "pruned_heads", "auto_map", "cross_attention_hidden_size")),
        **dict.fromkeys(("add_cross_attention", "is_encoder_decoder", "tie_encoder_decoder"), False),
    },
    harmless=(
        # Names, and notes for other tools.
        *("_name_or_path", "name_or_path", "label2id", "_num_labels", "finetuning_task", "tokenizer_class"),
        *("task_specific_params", "prefix", "sep_token_id", "unk_token_id", "mask_token_id", "cls_token_id"),
        *("transformers.js_config", "unsloth_version", "unsloth_fixed", "eos_token_ids", "tf_legacy_loss"),
        # How transformers initialises, computes or returns the same values.
        *("dtype", "torch_dtype", "use_bfloat16", "initializer_range", "gradient_checkpointing", "torchscript"),
        *("attn_implementation", "_attn_implementation", "_attn_implementation_autoset", "_flash_attn_2_enabled"),
        *("chunk_size_feed_forward", "return_dict", "output_past"),
    ),
)


def family_of(theirs: Fields) -> Family:
    model_type = theirs.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise CheckpointError(
            f"the architecture (model_type) {model_type!r} is not implemented; {', '.join(FAMILIES)} are"
        )
    return FAMILIES[model_type]


def config_fields(family: Family, description: Description) -> Fields:
    """Our Config's fields as far as the JSON files settle them, so that a refusal comes before any download."""
    if (description.folder / ADAPTER).exists() and ADAPTER not in description.ignored:
        raise refusal(f"{ADAPTER} adds an adapter, which is not implemented: merge it into the weights", ADAPTER)
    theirs = description.read("config.json")
    architecture = (theirs.get("architectures") or list(family.heads))[0]
    if architecture not in family.heads:
        raise CheckpointError(f"the architecture {architecture} is not implemented; {', '.join(family.heads)} are")
    (_IN_ANY_CONFIG | Known(family.defaults) | family.others).check("config.json", theirs)

    theirs = family.defaults | theirs | {"architectures": [architecture]}
    fields = family.read(theirs) | read_generation(theirs | description.read("generation_config.json", GENERATION))
    fields["head"] = family.heads[architecture]
    return fields | sentence_fields(description, fields["context"]) if fields["head"] == "embedding" else fields


def convert(family: Family, fields: Fields, stored: dict[str, Tensor]) -> tuple[Model, dict[str, Tensor]]:
    """A model without weights, and the weights for it."""
    family, tensors = family.for_model(fields), family.renamed(stored)
    (output_name,) = family.sources_of("head.projection.weight")
    if fields["head"] == "embedding":  # whose context sentence-transformers may have shortened
        (table,) = family.sources_of("trunk.positions.table.weight")
        tensors |= (
            {table: tensors[table][: fields["context"] + fields.get("position_offset", 0)]} if table in tensors else {}
        )
    output, embedding = (tensors.get(output_name), tensors.get(family.sources_of("embedding.weight")[0]))
    if fields["tie_embeddings"] and output is not None and embedding is not None:
        # As in transformers, weights that differ overrule a config that says tied. A re-saved flan-T5 does.
        fields = fields | {"tie_embeddings": torch.equal(output, embedding)}
        if fields["tie_embeddings"]:
            del tensors[output_name]
    if fields["head"] == "embedding" and not any(name.startswith("pooler.") for name in tensors):
        fields = fields | {"pooler": False}

    model = skeleton(STACKS[family.stack], Config(**fields), len(stored))
    weights = {name: family.convert(name, parameter.shape, tensors) for name, parameter in model.named_parameters()}
    surplus = [name for name in tensors if not re.fullmatch(family.unused, name)]
    if surplus:
        raise CheckpointError(f"the config has no place for the weight {surplus[0]} ({len(surplus)} such in all)")
    return model, weights

"""What `swap` does to the transformers models inside a module."""

import copy
import sys
from collections import Counter
from typing import Any

from torch import nn

from .backend import register
from .declarations import NAME, note_declarations
from .layers import move_layer, network_forward, norm_forward
from .loss import fused_loss_forward, path_of_head
from .rotary import move_rotary, rotary_forward
from .subclasses import move, moved_by, runs_its_class

_KINDS = {norm_forward: "norms", network_forward: "feed-forward networks", rotary_forward: "rotary embeddings"}


def models_in(root: nn.Module) -> list[Any]:
    """Outermost first. If transformers' models were never imported, there are none."""
    theirs = sys.modules.get("transformers.modeling_utils")
    return [] if theirs is None else [each for each in root.modules() if isinstance(each, theirs.PreTrainedModel)]


def fuse_loss(models: list[Any]) -> None:
    heads = [(model, path) for model in models if (path := path_of_head(model))]
    if not heads:
        raise ValueError("fuse_loss=True needs a transformers model with a language-model head, and there is none")
    if not all(runs_its_class(model) for model, _ in heads):
        raise ValueError("fuse_loss=True cannot reach a model whose forward was replaced: swap it before wrapping it")
    for model, path in heads:
        if moved_by(model) is None:
            move(model, fused_loss_forward, path)


def _part_configs(root: nn.Module) -> None:
    """The choice of attention lives in a config, which other models may have been built from too."""
    from transformers import PreTrainedConfig

    copies: dict[int, Any] = {}
    for fields in map(vars, root.modules()):
        fields |= {
            name: copy.deepcopy(each, copies) for name, each in fields.items() if isinstance(each, PreTrainedConfig)
        }


def _move_attention(root: nn.Module, models: list[Any]) -> bool:
    register()
    # Setting a config's choice also sets its parts', so those that must keep theirs are put back.
    choices = [NAME if note_declarations(model) else model.config._attn_implementation for model in models]
    if any(model.config._attn_implementation != choice for model, choice in zip(models, choices, strict=True)):
        _part_configs(root)
        for model, choice in zip(models, choices, strict=True):
            model.config._attn_implementation = choice
    return NAME in choices


def move_models(root: nn.Module, models: list[Any]) -> Counter[str]:
    """Returns how many of each kind of part are now on the kernels."""
    counts = Counter({"attention": int(_move_attention(root, models))})
    for module in dict.fromkeys(module for model in models for module in model.modules()):
        if moved_by(module) is None and runs_its_class(module):
            move_rotary(module)
            move_layer(module)
        if kind := _KINDS.get(moved_by(module)):  # type: ignore[arg-type]
            counts[kind] += 1
    return counts

"""What each transformers model declares of its attention, noted as it is built. We trust nothing else."""

import linecache
import re
import sys
import warnings
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, cast

NAME = "tritonformer"

# By config class: whether the flags on its attention modules stand for a mask that was left out.
_has_true_flags: dict[type, bool] = {}
_inherited: dict[type, bool] = {}  # the same, for the parts of a model that are no models themselves
_tests_mask_type: set[type] = set()  # to these, a mask that is no tensor might count as none
# These declare support for SDPA, but in transformers 5.17 their flags make even that differ from eager.
_UNTRUE = ("doge", "kosmos-2", "kosmos_2_text_model", "kosmos_2_vision_model", "moshi", "moshi_depth", "umt5")


def trusts_flags(config: Any) -> bool:
    # With this field, PaliGemma asks for a causal mask and flags its modules otherwise.
    if getattr(config, "use_bidirectional_attention", None) or getattr(config, "model_type", None) in _UNTRUE:
        return False
    return _has_true_flags.get(type(config), _inherited.get(type(config), False))


def passes_masks_on(config: Any) -> bool:
    return type(config) not in _tests_mask_type


def _hand_down(config: Any, declared: bool) -> None:
    for part in (getattr(config, name, None) for name in config.sub_configs):
        if hasattr(part, "sub_configs"):
            _inherited[type(part)] = declared
            _hand_down(part, declared)


@cache
def _source_of(model_class: Any) -> str:
    """Of the modules that define it and its own bases. transformers, too, tells from there what a model can do."""
    names = {base.__module__ for base in model_class.__mro__ if hasattr(base, "config_class")}
    files = (getattr(sys.modules.get(name), "__file__", None) for name in names - {"transformers.modeling_utils"})
    return "".join("".join(linecache.getlines(file)) for file in files if file)


@cache
def _obstacle(model_class: Any, config_class: Any) -> str | None:
    source = _source_of(model_class)
    if re.search(r"ATTENTION_CLASSES\[", source):
        return "it picks its attention from classes of its own"
    if "ALL_ATTENTION_FUNCTIONS" in source:
        return None
    if re.search(r"^class \w*Attention\w*\(", source, re.MULTILINE):
        return "it does not use transformers' attention interface"
    is_stock = model_class.__module__.startswith("transformers.")
    holds_others = config_class.sub_configs or re.search(r"^from \.\.\w.* import .*Model", source, re.MULTILINE)
    return "it has no attention" if is_stock and not holds_others else None


@cache
def _say_once(config_class: Any, obstacle: str) -> None:
    model = config_class.__name__.removesuffix("Config")
    warnings.warn(f"{model} will not run its own layers on tritonformer: {obstacle}", stacklevel=2)


def note_declarations(model: Any) -> bool:
    """Returns whether its own layers can run on our back end, and warns once if not."""
    model_class, config_class = cast(tuple[Any, Any], (type(model), type(model.config)))
    if obstacle := _obstacle(model_class, config_class):
        _say_once(config_class, obstacle)
        return False
    source = _source_of(model_class)
    # SDPA leaves masks out too. A model that asks for it by name has made allowances that we would not get.
    declared = model._supports_sdpa and '== "sdpa"' not in source
    _has_true_flags[config_class] = declared and _has_true_flags.get(config_class, True)
    _hand_down(model.config, _has_true_flags[config_class])
    if re.search(r"(isinstance|is_tensor)\(\w*mask\w*(, \(?(torch\.)?Tensor|\))", source):
        _tests_mask_type.add(config_class)
    return True


def noting_declarations(choose: Callable[..., str]) -> Callable[..., str]:
    """Wraps the method by which a model settles on an attention implementation. Only our own name is affected."""

    @wraps(choose)
    def choose_and_note(model: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> str:
        is_refused = requested_attention == NAME and not note_declarations(model)
        return choose(model, "eager" if is_refused else requested_attention, *args, **kwargs)

    return choose_and_note

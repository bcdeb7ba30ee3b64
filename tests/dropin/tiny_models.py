"""Tiny random models of any architecture in transformers' registry, and inputs for them."""

import copy
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

MOST_PARAMETERS = 40_000_000
VOCABULARY, LENGTH, WIDTH = 128, 12, 32
# The first pattern that matches an integer field's name gives its size.
WIDTHS = {
    r"mamba_(n|num)_heads": 4,
    r"(.*_)?(n|num)_?(.*_)?heads?|.*_attention_heads": 2,
    r"(mamba_)?n_groups|n_shared_experts": 1,
    r"mamba_d_ssm": 2 * WIDTH,
    r"(.*_)?head_(dim|size)|d_kv|(mamba_)?d_head|kv_channels|rotary_dim": 16,
    r"(.*_)?(hidden|embed|embedding|model|projection|condition|emb)_(size|dim)|d_model|n_embd|dim|d_embed": WIDTH,
    r"upsample_groups": WIDTH,
}
DEPTHS = {
    r"(.*_)?(n|num)_(hidden_|encoder_|decoder_)?layers?(?<!extract_layers)|(en|de)coder_layers|depth": 2,
    r"first_k_dense_replace|num_dense_layers|attn_layer_offset": 1,
    r"num_kv_shared_layers": 0,
}
ALWAYS = {
    r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r".*(intermediate|ffn|ff|mlp|inner)_(size|dim|hidden_size)(_mlp)?|d_ff|d_inner|.*_lora_rank": WIDTH,
    r"(num|n|moe_num)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k(_experts)?": 2,
    r"n_group|topk_group": 1,
    r"max_source_positions": 32,
    r"sliding_window(_size)?|local_attention|attention_chunk_size": 4,
}
# Shrinking one field may break its tie to another, so these are tried in turn.
RECIPES = (ALWAYS | WIDTHS | DEPTHS, ALWAYS | WIDTHS, ALWAYS | DEPTHS, {})
_TOO_SLOW = ("sam2", "edgetam", "swin2sr", "vits", "textnet", "univnet")  # no recipe shrinks their images or sounds
_UNSET = {
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "num_experts_per_tok",
    "n_routed_experts",
    "n_shared_experts",
}
_DERIVED = {"out_features", "out_indices", "stage_names", "per_layer_config"}


def architectures():
    """The name of a model class for each model type."""
    names = dict(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) | dict(modeling_auto.MODEL_MAPPING_NAMES)
    return {
        kind: name if isinstance(name, str) else name[0]
        for kind, name in sorted(names.items())
        if not kind.startswith(_TOO_SLOW)
    }


def _shrunk(fields, sizes):
    is_shallow, is_narrow = DEPTHS.keys() <= sizes.keys(), WIDTHS.keys() <= sizes.keys()
    n_layers = fields.get("num_hidden_layers", fields.get("num_layers")) if is_shallow else None
    result = {}
    for name, value in fields.items():
        if name in _DERIVED and sizes:
            continue
        if isinstance(value, dict) and ("config" in name or name in ("encoder", "decoder")):
            value = _shrunk(value, sizes)
        elif isinstance(value, list) and len(value) == n_layers:  # one entry a layer: keep two that differ
            value = [value[0], next((each for each in value if each != value[0]), value[0])]
        elif name == "rope_parameters" and is_narrow and value and "rope_type" in value:
            value = value | {"mrope_section": [2, 3, 3]}  # which some default to one for wide heads
        elif name.endswith(("token_id", "token_index")) and value is not None and sizes:
            value = 2 if isinstance(value, list) else value if value < 3 else VOCABULARY - 1 - value % 23
        elif name == "image_size" and type(value) is type(fields.get("patch_size")) is int and sizes:
            value = min(value, 8 * fields["patch_size"] if fields["patch_size"] > 4 else 64)
        elif (type(value) is int and value > 0) or (value is None and name in _UNSET):
            value = next((size for pattern, size in sizes.items() if re.fullmatch(pattern, name)), value)
        result[name] = value
    return result


def tiny_config(model_class, sizes):
    config = model_class.config_class()
    return type(config).from_dict(_shrunk(config.to_dict(), sizes))


def build(model_class, config, device, implementation):
    """Equal calls give equal weights. They are far from their initial values, under which attention is nearly flat."""
    with torch.device("meta"):
        skeleton = model_class._from_config(copy.deepcopy(config), attn_implementation="eager")
    if skeleton.num_parameters() > MOST_PARAMETERS:
        raise MemoryError(f"{skeleton.num_parameters()} parameters")
    torch.manual_seed(0)
    model = model_class._from_config(copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.add_(
                    torch.randn(parameter.shape)
                    * (0.1 if parameter.dim() < 2 else max(parameter.shape[1:].numel(), 1) ** -0.5)
                )
    return model.to(device).eval()


def _field(config, *names, default=None):
    holders = (config, *(getattr(config, name, None) for name in config.sub_configs))
    return next((value for holder in holders for name in names if (value := getattr(holder, name, None))), default)


def _images(config):
    vision = getattr(config, "vision_config", None) or config
    size = _field(vision, "image_size", default=64)
    size = tuple(size)[-2:] if isinstance(size, (list, tuple)) else (size, size)
    channels, frames = _field(vision, "num_channels", default=3), _field(vision, "num_frames", default=2)
    yield {"pixel_values": torch.randn(2, channels, *size)}
    yield {"pixel_values": torch.randn(2, frames, channels, *size)}
    if type(patch := _field(vision, "patch_size")) is int:  # patches in one row, as Qwen-VL takes them
        width = channels * _field(vision, "temporal_patch_size", default=1) * patch**2
        yield {"pixel_values": torch.randn(32, width), "image_grid_thw": torch.tensor([[1, 4, 4]] * 2)}


def _sounds(config):
    bins = _field(
        config, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "feature_size", default=80
    )
    yield {"input_values": torch.randn(2, 4000)}
    yield {"input_values": torch.randn(2, 1, 4000)}
    yield {"input_values": torch.randn(2, _field(config, "max_length", default=64), bins)}
    yield {"input_features": torch.randn(2, 64, bins)}
    yield {"input_features": torch.randn(2, bins, 2 * _field(config, "max_source_positions", default=32))}


def candidate_calls(model):
    """Methods and arguments that the model may take, in groups that are alternatives to each other."""
    torch.manual_seed(1)
    takes, config = inspect.signature(model.forward).parameters, model.config
    ids = {"input_ids": torch.randint(3, 100, (2, LENGTH))}
    targets = {"decoder_input_ids": torch.randint(3, 100, (2, 7))} if "decoder_input_ids" in takes else {}
    others = [each for each in (*_images(config), *_sounds(config)) if each.keys() <= takes.keys()]
    with_text = [ids, *(ids | each for each in others)] if "input_ids" in takes else []
    yield [("forward", each | targets) for each in (*with_text, *others)]
    for method, inputs in (("get_image_features", _images), ("get_audio_features", _sounds)):
        if hasattr(model, method):
            yield [(method, each) for each in inputs(config)]


def model_class_of(kind):
    return getattr(transformers, architectures()[kind])


def language_model_of(kind):
    tables = ("CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT")
    names = (getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES").get(kind) for table in tables)
    return getattr(transformers, next(filter(None, names)))

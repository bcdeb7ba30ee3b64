"""Move a model from torch.nn or transformers onto the kernels, in place."""

import logging
import warnings
from collections import Counter
from typing import Any, TypeVar

from torch import Tensor, nn

from ..nn.feed_forward import activation_name, dropout_rate, run_feed_forward
from ..nn.norm import LayerNorm, RMSNorm
from ..nn.tracing import Untraceable
from .huggingface import models as huggingface
from .huggingface.subclasses import change_class, runs_its_class
from .multihead import MultiheadAttention

AnyModule = TypeVar("AnyModule", bound=nn.Module)

logger = logging.getLogger("tritonformer")


def _feed_forward_of(layer: nn.TransformerEncoderLayer | nn.TransformerDecoderLayer, x: Tensor) -> Tensor:
    activation, dropout_p = activation_name(layer.activation), dropout_rate(layer.dropout)
    if activation is None or dropout_p is None:
        return layer.linear2(layer.dropout(layer.activation(layer.linear1(x))))
    return run_feed_forward(x, layer.linear1, layer.linear2, None, activation, dropout_p)


class TransformerEncoderLayer(Untraceable, nn.TransformerEncoderLayer):
    def forward(self, src: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.refuse_proxy(src)
        return super().forward(src, *args, **kwargs)

    def _ff_block(self, x: Tensor) -> Tensor:
        return self.dropout2(_feed_forward_of(self, x))


class TransformerDecoderLayer(Untraceable, nn.TransformerDecoderLayer):
    def _ff_block(self, x: Tensor) -> Tensor:
        return self.dropout3(_feed_forward_of(self, x))


_REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {
    nn.MultiheadAttention: MultiheadAttention,
    nn.LayerNorm: LayerNorm,
    nn.RMSNorm: RMSNorm,
    nn.TransformerEncoderLayer: TransformerEncoderLayer,
    nn.TransformerDecoderLayer: TransformerDecoderLayer,
}
_KINDS: dict[type[nn.Module], str] = {
    MultiheadAttention: "attention",
    **dict.fromkeys((LayerNorm, RMSNorm), "norms"),
    **dict.fromkeys((TransformerEncoderLayer, TransformerDecoderLayer), "feed-forward networks"),
}


def swap(model: AnyModule, *, fuse_loss: bool = False) -> AnyModule:
    """Move the attention, norms, feed-forward networks and rotary embeddings in `model` onto the kernels; return it.

    It takes torch.nn's modules and transformers' models, PEFT-wrapped or not. Parameters, hooks and the state_dict
    stay as they are. A module whose maths is not known to be ours is left alone, though its parts may move.

    With `fuse_loss`, a transformers model that is given labels in training returns its loss, and None for the logits,
    which it never holds.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"swap takes a torch.nn.Module, not {type(model).__name__}")
    models = huggingface.models_in(model)
    if fuse_loss:
        huggingface.fuse_loss(models)
    counts = huggingface.move_models(model, models) if models else Counter[str]()
    for module in model.modules():
        if type(module) in _REPLACEMENTS and runs_its_class(module):
            change_class(module, _REPLACEMENTS[type(module)])
        counts.update(kind for ours, kind in _KINDS.items() if isinstance(module, ours))
        # In eval mode, torch's fast path would bypass the swapped modules or hand them nested tensors.
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False

    moved = [kind if kind == "attention" else f"{kind} ({count})" for kind, count in (+counts).items()]
    if moved := moved + ["the loss"] * fuse_loss:
        logger.info("%s now runs on tritonformer: %s", type(model).__name__, ", ".join(moved))
    else:
        warnings.warn(
            f"swap found nothing to move in {type(model).__name__}. If it calls F.scaled_dot_product_attention "
            "itself, use tritonformer.patch_sdpa()",
            stacklevel=2,
        )
    return model

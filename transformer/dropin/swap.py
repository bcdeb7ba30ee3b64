"""Move a model built from torch.nn onto the kernels, in place."""

from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..nn.fusing import is_plain
from ..nn.norm import LayerNorm, RMSNorm
from ..nn.tracing import Untraceable
from ..ops.feed_forward import feed_forward
from .multihead import MultiheadAttention

AnyModule = TypeVar("AnyModule", bound=nn.Module)

_ACTIVATION_FUNCTIONS = ((F.relu, "relu"), (torch.relu, "relu"), (F.gelu, "gelu"), (F.silu, "silu"))
_ACTIVATION_MODULES = ((nn.ReLU, "relu"), (nn.GELU, "gelu"), (nn.SiLU, "silu"))


def _activation_name(activation: Any) -> str | None:
    if not isinstance(activation, nn.Module):
        return next((name for function, name in _ACTIVATION_FUNCTIONS if activation is function), None)
    name = next((name for kind, name in _ACTIVATION_MODULES if is_plain(activation, kind)), None)
    return "gelu_tanh" if name == "gelu" and activation.approximate == "tanh" else name


def _feed_forward_of(layer: nn.TransformerEncoderLayer | nn.TransformerDecoderLayer, x: Tensor) -> Tensor:
    """Decided at each call, since adapters and hooks may arrive after the swap."""
    up, down, dropout, activation = (layer.linear1, layer.linear2, layer.dropout, _activation_name(layer.activation))
    if activation is None or not (is_plain(up) and is_plain(down) and is_plain(dropout, nn.Dropout)):
        return down(dropout(layer.activation(up(x))))
    dropout_p = dropout.p if dropout.training else 0.0
    return feed_forward(x, up.weight, down.weight, up.bias, down.bias, activation=activation, dropout_p=dropout_p)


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


def swap(model: AnyModule) -> AnyModule:
    """Move torch.nn's attention, norms and transformer layers in `model` onto the kernels, and return it.

    Only each module's class changes, so parameters, hooks and the state_dict stay as they are. Subclasses are
    left alone, though the plain modules inside them are moved.
    """
    for module in model.modules():
        if type(module) in _REPLACEMENTS and "forward" not in vars(module):
            module.__class__ = _REPLACEMENTS[type(module)]
        # In eval mode, torch's fast path would bypass the swapped modules or hand them nested tensors.
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    return model

"""A model's own loss without its logits.

While the model runs, its head gives logits that are not yet computed. They follow it through scales, soft-caps and
reshaping, and its call of cross-entropy becomes ours. So its labels, weights and other terms are all its own doing.
"""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ... import reference
from ...nn.fusing import hooks_of, is_hooked, is_ordinary, is_plain
from ...ops.cross_entropy import linear_cross_entropy
from ...ops.launching import is_traced
from ...ops.tensors import may_read
from .deferred import Deferred

_CHUNKS = 8


def _fused_loss(head: Any, hidden: Tensor, target: Tensor, **options: Any) -> Tensor:
    if options["reduction"] != "none" and may_read(target) and not is_traced():
        counted = (target != options["ignore_index"]).nonzero()[:, 0]  # often a small part: answers, or masked tokens
        if len(counted) < 0.95 * len(target):
            hidden, target = hidden[counted], target[counted]
    return linear_cross_entropy(hidden, head.weight, target, bias=head.bias, **options)


def _sharded_loss(head: Any, hidden: Tensor, target: Tensor, **options: Any) -> Tensor:
    """FSDP gathers the weight only for a call of the module."""
    with patch.dict(vars(head), forward=partial(_fused_loss, head, target=target, **options)):
        return head(hidden)


def _chunked_loss(head: Any, hidden: Tensor, target: Tensor, reduction: str, **options: Any) -> Tensor:
    """An adapted or quantised head is called on a few tokens at a time, and again in the backward pass."""

    def losses_of(rows: Tensor, classes: Tensor) -> Tensor:
        return reference.cross_entropy(head(rows), classes, reduction="none", **options)

    chunks = zip(hidden.chunk(_CHUNKS), target.chunk(_CHUNKS), strict=True)
    losses = torch.cat([checkpoint(losses_of, *chunk, use_reentrant=False) for chunk in chunks])
    if reduction == "none":
        return losses
    return losses.sum() / (target != options["ignore_index"]).sum() if reduction == "mean" else losses.sum()


def _way_for(head: nn.Module) -> Callable[..., Tensor] | None:
    """None if a hook might want to see the logits."""
    if is_plain(head):
        return _fused_loss
    if not any(is_hooked(module) for module in head.modules()):
        return _chunked_loss
    is_linear = type(head).forward is nn.Linear.forward and "forward" not in vars(head)
    modules = [getattr(hook, "__module__", "") for hook in hooks_of(head)]
    return _sharded_loss if is_linear and all(name.startswith("torch.distributed.fsdp") for name in modules) else None


class _Head:
    """Stands in for the head during one pass."""

    def __init__(self, module: nn.Module, loss_of: Callable[..., Tensor]) -> None:
        self.module, self.loss_of, self.gave_loss = module, loss_of, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        compute = partial(self.module, *args, **kwargs)
        return Logits(compute, self, args[0]) if len(args) == 1 and not kwargs and is_ordinary(args[0]) else compute()


class Logits(Deferred):
    """scale × head(hidden) or, with a `softcap`, softcap × tanh(scale × head(hidden))."""

    def __init__(
        self, compute: Callable[[], Tensor], head: _Head, hidden: Tensor, scale: float = 1.0, softcap: Any = None
    ) -> None:
        super().__init__(compute, (*hidden.shape[:-1], head.out_features), hidden.device)
        self.head, self.hidden, self.scale, self.softcap = head, hidden, scale, softcap

    def _then(self, step: Callable[[Tensor], Tensor], holds: bool = True, **changes: Any) -> Any:
        """The result of `step`, still deferred if its description by `changes` holds."""
        if not holds or self.computed is not None:
            return step(self.value())
        fields = {"hidden": self.hidden, "scale": self.scale, "softcap": self.softcap} | changes
        return Logits(lambda: step(self.value()), self.head, **fields)

    def _scaled(self, step: Callable[[Tensor], Tensor], number: Any, power: int) -> Any:
        if not isinstance(number, (int, float)) or number <= 0:
            return step(self.value())
        name = "scale" if self.softcap is None else "softcap"
        return self._then(step, **{name: getattr(self, name) * number**power})

    def __mul__(self, factor: Any) -> Any:
        return self._scaled(lambda logits: logits * factor, factor, 1)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return self._scaled(lambda logits: logits / divisor, divisor, -1)

    def tanh(self) -> Any:
        return self._then(torch.tanh, self.softcap is None, softcap=1.0)

    def reshape(self, *shape: Any) -> Any:
        keeps_classes = len(shape) == 2 and shape[0] == -1 and shape[1] == self.shape[-1]
        return self._then(lambda logits: logits.reshape(*shape), keeps_classes, hidden=self.hidden.flatten(0, -2))

    view = reshape

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            keeps_classes = len(index) > 1 and isinstance(index[-1], slice) and index[-1] == slice(None)
        else:  # a mask of the tokens
            keeps_classes = isinstance(index, Tensor) and index.dim() < self.ndim and self.ndim > 1
        return self._then(lambda x: x[index], keeps_classes, hidden=self.hidden[index] if keeps_classes else None)

    def float(self) -> Any:
        return self._then(lambda logits: logits.float())

    def _cross_entropy(self, target: Tensor, ignore_index: int = -100, reduction: str = "mean", **options: Any) -> Any:
        label_smoothing = options.pop("label_smoothing", 0.0)
        is_usual = all(value is None for value in options.values()) and not target.is_floating_point()
        if not is_usual or self.shape[:-1] != target.shape or self.ndim != 2 or self.computed is not None:
            return None
        self.head.gave_loss = True
        options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
        options |= {"softcap": self.softcap, "logit_scale": self.scale * (self.softcap or 1)}
        return self.head.loss_of(self.head.module, self.hidden, target, **options)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tanh and len(args) == 1 and not kwargs:
            return args[0].tanh()
        is_loss = function is F.cross_entropy and len(args) == 2 and isinstance(args[0], Logits)
        loss = args[0]._cross_entropy(args[1], **kwargs or {}) if is_loss else None
        return Deferred.__torch_function__(function, types, args, kwargs) if loss is None else loss


def _settled(output: Any, head: _Head) -> Any:
    """With None for logits that served the loss, and real ones otherwise."""

    def settle(logits: Logits) -> Tensor | None:
        return logits.computed if head.gave_loss else logits.value()

    if isinstance(output, tuple):
        return tuple(settle(each) if isinstance(each, Logits) else each for each in output)
    if not isinstance(output, dict):
        return settle(output) if isinstance(output, Logits) else output
    changes = {name: settle(each) for name, each in output.items() if isinstance(each, Logits)}
    return type(output)(**dict(output.items()) | changes) if changes else output


def _is_watched(model: nn.Module, path: str) -> bool:
    """Whether a module between the model and its head has hooks, which would be handed the logits."""
    names = path.split(".") if path else []
    return any(is_hooked(model.get_submodule(".".join(names[: depth + 1]))) for depth in range(len(names)))


def fused_loss_forward(base: Any, head_path: str) -> Callable[..., Any]:
    place = list(inspect.signature(base.forward).parameters).index("labels") - 1
    parent_path, _, name = head_path.rpartition(".")
    # torch.compile has its own rule for nn.CrossEntropyLoss, which takes only real tensors.
    compiles = "CrossEntropyLoss" not in inspect.unwrap(base.forward).__code__.co_names

    @wraps(base.forward)  # Trainer and generate read its signature
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        labels = args[place] if place < len(args) else kwargs.get("labels")
        if labels is None or not self.training or (torch.compiler.is_compiling() and not compiles):
            return base.forward(self, *args, **kwargs)
        siblings: dict[str, Any] = self.get_submodule(parent_path)._modules
        module = siblings[name].module if isinstance(siblings[name], _Head) else siblings[name]  # by another thread
        loss_of = _way_for(module) if hasattr(module, "out_features") else None
        if loss_of is None or _is_watched(self, parent_path):
            return base.forward(self, *args, **kwargs)
        head = siblings[name] = _Head(module, loss_of)
        try:
            return _settled(base.forward(self, *args, **kwargs), head)
        finally:
            siblings[name] = module

    return forward


def path_of_head(model: Any) -> str | None:
    """Of a transformers model that takes labels for a language-model head."""
    head = model.get_output_embeddings()
    if head is None or "labels" not in inspect.signature(type(model).forward).parameters:
        return None
    return next((path for path, module in model.named_modules() if module is head), None)

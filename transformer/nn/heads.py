"""Task heads: from final hidden states to logits, a loss or an embedding."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import reference
from ..ops.checks import check_tensor
from ..ops.cross_entropy import linear_cross_entropy
from .block import make_norm
from .config import Config
from .fusing import is_plain
from .layout import Layout

IGNORED = -100
Results = dict[str, Tensor]


class VocabularyHead(nn.Module):
    """Predicts tokens. Given labels, it gives their loss instead of the logits, which it never holds."""

    def __init__(self, config: Config, masked: bool, shifts_labels: bool) -> None:
        super().__init__()
        self.config, self.shifts_labels = config, shifts_labels
        self.transform = nn.Linear(config.width, config.width) if masked else None
        self.norm = make_norm(config) if masked else None
        self.projection = nn.Linear(config.width, config.vocab_size or 0, bias=masked)

    def forward(self, hidden: Tensor, layout: Layout | None = None, labels: Tensor | None = None) -> Results:
        if self.transform is not None and self.norm is not None:
            hidden = self.norm(reference.ACTIVATIONS[self.config.activation](self.transform(hidden)))
        if self.config.logit_scale != 1:
            hidden = hidden * self.config.logit_scale
        if layout is None or labels is None:
            logits = self.projection(hidden)
            return {"logits": logits if layout is None else layout.unpack(logits)}

        check_tensor("labels", labels, hidden, "integer", layout.shape)
        labels = labels.long()
        targets = layout.next_tokens(labels, IGNORED) if self.shifts_labels else layout.pack(labels, IGNORED)
        if is_plain(self.projection):
            return {"loss": linear_cross_entropy(hidden, self.projection.weight, targets, bias=self.projection.bias)}
        return {"loss": reference.cross_entropy(self.projection(hidden), targets)}


class TokenClassifier(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.dropout, self.classifier = (nn.Dropout(config.head_dropout), nn.Linear(config.width, config.n_labels))

    def forward(self, hidden: Tensor, layout: Layout, labels: Tensor | None) -> Results:
        logits = self.classifier(self.dropout(hidden))
        results = {"logits": layout.unpack(logits)}
        if labels is not None:
            check_tensor("labels", labels, hidden, "integer", layout.shape)
            results["loss"] = reference.cross_entropy(logits, layout.pack(labels.long(), IGNORED))
        return results


class Pooling(nn.Module):
    """One vector for each row, from its real tokens."""

    def __init__(self, config: Config, causal: bool) -> None:
        super().__init__()
        self.mode = config.pooling_for(causal)
        self.normalize = config.normalize_embedding
        self.pooler = nn.Linear(config.width, config.width) if config.pooler else None
        self.activate = nn.Tanh() if config.pooler_activation == "tanh" else nn.ReLU()

    def forward(self, hidden: Tensor, layout: Layout, labels: Tensor | None = None) -> Results:
        if labels is not None:
            raise ValueError("the embedding head has no loss, so it takes no labels")
        hidden = layout.unpack(hidden)
        real = hidden.new_ones(layout.shape, dtype=torch.bool) if layout.mask is None else layout.mask
        if self.mode == "mean":
            total = hidden.sum(1, dtype=torch.promote_types(hidden.dtype, torch.float32))
            pooled = (total / real.sum(1, keepdim=True).clamp(min=1)).to(hidden.dtype)
        else:
            place = real.int().argmax(1) if self.mode == "first" else real.cumsum(1).argmax(1)
            pooled = hidden[torch.arange(len(hidden), device=hidden.device), place]
        if self.pooler is not None:
            pooled = self.activate(self.pooler(pooled))
        return {"embedding": F.normalize(pooled, dim=-1) if self.normalize else pooled}


class SequenceClassifier(nn.Module):
    """As in transformers, one label means regression, and float labels mean several yes-or-no answers."""

    def __init__(self, config: Config, causal: bool) -> None:
        super().__init__()
        self.pooling = Pooling(config, causal)
        self.dropout, self.classifier = (nn.Dropout(config.head_dropout), nn.Linear(config.width, config.n_labels))

    def forward(self, hidden: Tensor, layout: Layout, labels: Tensor | None) -> Results:
        results = self.pooling(hidden, layout)
        logits = results["logits"] = self.classifier(self.dropout(results["embedding"]))
        if labels is None:
            return results
        if logits.shape[1] == 1:
            results["loss"] = F.mse_loss(logits.flatten().float(), labels.flatten().float())
        elif labels.is_floating_point():
            results["loss"] = F.binary_cross_entropy_with_logits(logits.float(), labels.float())
        else:
            results["loss"] = reference.cross_entropy(logits, labels)
        return results


def make_head(kind: str, config: Config, causal: bool, shifts_labels: bool) -> nn.Module | None:
    if kind in ("next_token", "masked_token"):
        return VocabularyHead(config, kind == "masked_token", shifts_labels and kind == "next_token")
    if kind == "token_classification":
        return TokenClassifier(config)
    if kind == "sequence_classification":
        return SequenceClassifier(config, causal)
    return Pooling(config, causal) if kind == "embedding" else None

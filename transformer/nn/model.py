"""What the three stacks share: token embeddings, a head, initialisation, and their output."""

from os import PathLike
from typing import NamedTuple

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from ..families.origin import Origin
from ..ops.attention import attends_on_kernels
from ..ops.checks import check_tensor, check_values
from .block import Block
from .config import Config
from .exporting.folder import save_pretrained
from .heads import Results, VocabularyHead, make_head
from .layout import Layout
from .saving import save
from .trunk import Trunk


class Output(NamedTuple):
    """As in transformers. For an encoder-decoder, `hidden_states` and `attentions` are the decoder's."""

    last_hidden_state: Tensor
    logits: Tensor | None = None
    loss: Tensor | None = None
    embedding: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None
    cross_attentions: tuple[Tensor, ...] | None = None
    encoder_last_hidden_state: Tensor | None = None
    encoder_hidden_states: tuple[Tensor, ...] | None = None
    encoder_attentions: tuple[Tensor, ...] | None = None


class Model(nn.Module):
    origin = Origin({}, {})  # `load` gives a model its own

    def __init__(self, config: Config, trunks: dict[str, Trunk], causal: bool) -> None:
        super().__init__()
        self.config = config
        self.embedding = None if config.vocab_size is None else nn.Embedding(config.vocab_size, config.width)
        self.token_types = None if config.n_token_types is None else nn.Embedding(config.n_token_types, config.width)
        for name, trunk in trunks.items():
            self.add_module(name, trunk)
        kind = config.head_for(causal)
        if kind == "next_token" and not causal:
            raise ValueError("an Encoder sees the next token, so it cannot have the next_token head")
        # An encoder-decoder's labels already line up with its decoder's inputs.
        self.head = make_head(kind, config, causal, shifts_labels=len(trunks) == 1)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Normal weights of variance 0.4 / width, shrunk by depth where they write to the residual stream.

        Also ties the head to the embedding again, as a model needs after `to_empty`.
        """
        if self.config.tie_embeddings and isinstance(self.head, VocabularyHead) and self.embedding is not None:
            self.head.projection.weight = self.embedding.weight
        deviation = (0.4 / self.config.width) ** 0.5
        for module in self.modules():
            if isinstance(module, (nn.LayerNorm, nn.RMSNorm)):
                module.reset_parameters()
            elif isinstance(module, (nn.Linear, nn.Embedding)):
                module.weight.normal_(0, deviation)
            if isinstance(module, nn.Linear) and module.bias is not None:
                module.bias.zero_()
        for block in self.modules():
            if isinstance(block, Block):
                attentions = [attention.out for attention in (block.attention, block.cross_attention) if attention]
                for projection in (*attentions, block.ffn.down):
                    projection.weight.mul_((2 * self.config.n_layers) ** -0.5)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def gradient_checkpointing_enable(self, enabled: bool = True) -> None:
        """Run each block again in the backward pass instead of keeping its activations."""
        for trunk in self.children():
            if isinstance(trunk, Trunk):
                trunk.recompute_blocks = enabled

    def save(self, folder: str | PathLike[str], tokenizer: Tokenizer | None = None) -> None:
        """Write the model, and `tokenizer` if given, for `load`. An earlier save stays whole until this one is."""
        save(self, self._stack(), folder, tokenizer)

    def save_pretrained(self, folder: str | PathLike[str], tokenizer: Tokenizer | None = None) -> None:
        """Write the model in transformers' format, with `tokenizer` or else that of the checkpoint that it came from.

        A model that no family can express is refused. An earlier model in the folder stays whole until this one is.
        """
        save_pretrained(self, self._stack(), folder, tokenizer)

    def _stack(self) -> type:
        """Ours, of which the model's class may be a subclass."""
        return next(kind for kind in type(self).__mro__ if kind.__module__ == f"{__package__}.stacks")

    def attends_on_kernels(self) -> bool:
        return attends_on_kernels(next(self.parameters()), self.config.size_of_head)

    def lay_out(
        self,
        input_ids: Tensor | None,
        inputs_embeds: Tensor | None,
        mask: Tensor | None,
        segment_ids: Tensor | None = None,
        keep_rows: bool = False,
        prefix: str = "",
    ) -> Layout:
        """Check one stack's inputs, whose names in errors start with `prefix`."""
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError(f"give exactly one of {prefix}input_ids and {prefix}inputs_embeds")
        weight = next(self.parameters())
        check_tensor(f"{prefix}input_ids", input_ids, weight, "integer")
        check_tensor(f"{prefix}inputs_embeds", inputs_embeds, weight, "float")
        inputs = inputs_embeds if input_ids is None else input_ids
        assert inputs is not None
        if inputs.dim() < 2 or inputs.shape[2:] != (() if inputs_embeds is None else (self.config.width,)):
            wanted = (
                "input_ids must be [batch, length]"
                if inputs_embeds is None
                else f"inputs_embeds must be [batch, length, {self.config.width}]"
            )
            raise ValueError(f"{prefix}{wanted}, not {tuple(inputs.shape)}")
        shape = inputs.shape[0], inputs.shape[1]
        if shape[1] == 0:
            raise ValueError(f"the {prefix}input is empty: it needs at least one token")
        check_tensor(f"{prefix}attention_mask", mask, weight, "any", shape)
        check_tensor("segment_ids", segment_ids, weight, "integer", shape)
        # The reference would take a ragged batch one sequence at a time.
        keep_rows = keep_rows or (not (mask is segment_ids is None) and not self.attends_on_kernels())
        return Layout(shape, inputs.device, mask, segment_ids, keep_rows)

    def embed_tokens(self, ids: Tensor) -> Tensor:
        assert self.embedding is not None
        vectors = self.embedding(ids)
        # Sinusoids have unit size, and would otherwise drown the tokens.
        return vectors * self.config.width**0.5 if self.config.positions == "sinusoidal" else vectors

    def embed(
        self,
        layout: Layout,
        input_ids: Tensor | None,
        inputs_embeds: Tensor | None = None,
        token_type_ids: Tensor | None = None,
    ) -> Tensor:
        """The inputs as vectors in `layout`."""
        if input_ids is None:
            assert inputs_embeds is not None
            x = layout.pack(inputs_embeds)
        elif self.config.vocab_size is None:
            raise ValueError("this model has no vocab_size, so it takes inputs_embeds, not input_ids")
        else:
            x = self.embed_tokens(_in_range("token id", layout.pack(input_ids), self.config.vocab_size))
        check_tensor("token_type_ids", token_type_ids, x, "integer", layout.shape)
        return self.add_token_types(x, None if token_type_ids is None else layout.pack(token_type_ids))

    def add_token_types(self, x: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        if self.token_types is None:
            if token_type_ids is not None:
                raise ValueError("this model has no token types, so it takes no token_type_ids")
            return x
        if token_type_ids is None:
            return x + self.token_types(x.new_zeros(1, dtype=torch.long))
        return x + self.token_types(_in_range("token type", token_type_ids, self.config.n_token_types or 0))

    def apply_head(self, hidden: Tensor, layout: Layout, labels: Tensor | None) -> Results:
        if self.head is None and labels is not None:
            raise ValueError("this model has no head, so it takes no labels")
        return {} if self.head is None else self.head(hidden, layout, labels)


def _in_range(name: str, ids: Tensor, count: int) -> Tensor:
    ids = ids.long()
    check_values((ids >= 0) & (ids < count), f"a {name} is out of range: the model's vocabulary has 0 to {count - 1}")
    return ids

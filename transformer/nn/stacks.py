"""The encoder, the decoder and the encoder-decoder."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.checks import check_tensor
from .attention import CrossAttention
from .cache import KVCache
from .config import Config
from .generative import Generative, Step
from .heads import IGNORED
from .layout import Layout, documents_of, unpack_weights
from .model import Model, Output
from .trunk import Trunk


def _unpacked(states: Sequence[Tensor] | None, layout: Layout) -> tuple[Tensor, ...] | None:
    return None if states is None else tuple(layout.unpack(state) for state in states)


def _unpacked_weights(weights: Sequence[Tensor] | None, queries: Layout, keys: Layout) -> tuple[Tensor, ...] | None:
    return None if weights is None else tuple(unpack_weights(layer, queries, keys) for layer in weights)


class _SingleStack(Model):
    trunk: Trunk

    def __init__(self, config: Config, causal: bool) -> None:
        super().__init__(config, {"trunk": Trunk(config, config.n_layers, causal)}, causal)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        segment_ids: Tensor | None = None,
        labels: Tensor | None = None,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
    ) -> Output:
        """Arguments mean what they do in transformers. Each run of equal `segment_ids` is a document of its own.
        Without those or a mask, so is each run of consecutive `position_ids`.

        Padding costs no work and comes back as zeros, and a row's positions count its real tokens alone.
        """
        if position_ids is not None and segment_ids is None and attention_mask is None:
            segment_ids = documents_of(position_ids, inputs_embeds if input_ids is None else input_ids)
        layout = self.lay_out(input_ids, inputs_embeds, attention_mask, segment_ids, keep_rows=output_attentions)
        positions = self.trunk.positions_of(layout, position_ids)
        context = self.trunk.context_for(layout, positions, output_attentions)
        x = self.embed(layout, input_ids, inputs_embeds, token_type_ids)
        last, every = self.trunk(x, positions, context, output_hidden_states)
        results: dict[str, Any] = self.apply_head(last, layout, labels)
        attentions = _unpacked_weights(context.attentions, layout, layout)
        return Output(layout.unpack(last), hidden_states=_unpacked(every, layout), attentions=attentions, **results)


class Encoder(_SingleStack):
    """Every token sees every other, as in BERT."""

    def __init__(self, config: Config) -> None:
        super().__init__(config, causal=False)


class Decoder(_SingleStack, Generative):
    """Every token sees those before it, as in GPT-2 and Llama."""

    def __init__(self, config: Config) -> None:
        super().__init__(config, causal=True)

    def start_decoding(
        self, input_ids: Tensor, layout: Layout, lengths: Tensor, longest: int, n_new: int
    ) -> tuple[Tensor, Step]:
        cache = KVCache(lengths, self.slots_for(longest, n_new))
        return self.read_prompt(input_ids, layout, cache), self.step_of(self.trunk, cache, longest)

    def read_prompt(self, input_ids: Tensor, layout: Layout, cache: KVCache) -> Tensor:
        """Into a new cache, which has the prompts' lengths. Returns the next token's logits."""
        context = self.trunk.context_for(layout, layout.positions)
        context.may_drop, context.cache, (context.rows, context.slots) = False, cache, layout.places()
        hidden = self.trunk(self.embed(layout, input_ids), layout.positions, context).last
        return self._logits(layout.last_tokens(hidden, cache.lengths))


class EncoderDecoder(Generative):
    """A decoder that also attends to an encoder's output, as in T5. The two share their token embeddings."""

    encoder: Trunk
    decoder: Trunk

    def __init__(self, config: Config) -> None:
        encoder = Trunk(config, config.n_layers, causal=False)
        decoder = Trunk(config, config.n_decoder_layers or config.n_layers, causal=True, reads_memory=True)
        super().__init__(config, {"encoder": encoder, "decoder": decoder}, causal=True)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        decoder_inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
    ) -> Output:
        """Arguments mean what they do in transformers: `labels` alone also make the decoder's inputs."""
        if labels is not None and decoder_input_ids is None and decoder_inputs_embeds is None:
            check_tensor("labels", labels, labels, "integer")
            shifted = F.pad(labels[..., :-1], (1, 0), value=self.config.decoder_start_token_id)
            decoder_input_ids = shifted.masked_fill(shifted == IGNORED, self.config.pad_token_id or 0)
        source = self.lay_out(input_ids, inputs_embeds, attention_mask, keep_rows=output_attentions)
        target = self.lay_out(
            decoder_input_ids, decoder_inputs_embeds, decoder_attention_mask, None, output_attentions, "decoder_"
        )
        if source.shape[0] != target.shape[0]:
            raise ValueError(f"the encoder has a batch of {source.shape[0]}, but the decoder one of {target.shape[0]}")

        positions = self.encoder.positions_of(source, None)
        encoding = self.encoder.context_for(source, positions, output_attentions)
        memory, encoder_states = self.encoder(
            self.embed(source, input_ids, inputs_embeds), positions, encoding, output_hidden_states
        )

        positions = self.decoder.positions_of(target, None)
        context = self.decoder.context_for(target, positions, output_attentions)
        context.memory = memory
        if source.real is not None or target.real is not None:
            context.memory_ids = target.rows(), source.rows(padding=-2)
        elif source.index is not None or target.index is not None:
            context.memory_cu_seqlens = target.row_offsets(), source.row_offsets()
        x = self.embed(target, decoder_input_ids, decoder_inputs_embeds)
        last, every = self.decoder(x, positions, context, output_hidden_states)

        weights = context.attentions
        results: dict[str, Any] = self.apply_head(last, target, labels)
        return Output(
            target.unpack(last),
            hidden_states=_unpacked(every, target),
            attentions=_unpacked_weights(weights and weights[::2], target, target),
            cross_attentions=_unpacked_weights(weights and weights[1::2], target, source),
            encoder_last_hidden_state=source.unpack(memory),
            encoder_hidden_states=_unpacked(encoder_states, source),
            encoder_attentions=_unpacked_weights(encoding.attentions, source, source),
            **results,
        )

    def start_decoding(
        self, input_ids: Tensor, layout: Layout, lengths: Tensor, longest: int, n_new: int
    ) -> tuple[Tensor, Step]:
        cache = KVCache(torch.zeros_like(lengths), self.slots_for(1, n_new))
        positions = self.encoder.positions_of(layout, None)
        context = self.encoder.context_for(layout, positions)
        context.may_drop = False
        memory = self.encoder(self.embed(layout, input_ids), positions, context).last
        memory_cache, (rows, slots) = KVCache(lengths, longest), layout.places()
        for module in self.decoder.modules():
            if isinstance(module, CrossAttention):
                memory_cache.write(module, rows, slots, *module.keys_values(memory).transpose(1, 2).chunk(2, dim=1))
        step = self.step_of(self.decoder, cache, 0, memory_cache)
        return step(torch.full_like(lengths, self.config.decoder_start_token_id)[:, None]), step

    def given_tokens(self, input_ids: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        return torch.full_like(input_ids[:, :1], self.config.decoder_start_token_id), torch.ones_like(real[:, :1])

"""From token vectors to final hidden states: positions, blocks and the last norm."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..ops.checks import check_values
from .block import Block, add_and_norm, make_norm
from .config import Config
from .context import Context
from .layout import Layout
from .positions import Positions


class States(NamedTuple):
    """In the layout that the trunk ran in."""

    last: Tensor
    every: list[Tensor] | None


class Trunk(nn.Module):
    def __init__(self, config: Config, n_layers: int, causal: bool, reads_memory: bool = False) -> None:
        super().__init__()
        self.config = config
        self.positions = Positions(config, causal)
        self.embedding_norm = make_norm(config) if config.embedding_norm else None
        self.blocks = nn.ModuleList(Block(config, causal, reads_memory, config.window_of(n)) for n in range(n_layers))
        self.final_norm = make_norm(config) if config.pre_norm else None
        self.recompute_blocks = False

    def positions_of(self, layout: Layout, position_ids: Tensor | None) -> Tensor:
        """Counted from 0, though `position_ids` include the model's offset, as in transformers."""
        length, limit, offset = layout.shape[1], self.config.context, self.config.position_offset
        positions = layout.positions
        if position_ids is not None:
            positions = layout.pack((position_ids - offset if offset else position_ids).expand(layout.shape))
        if limit is None:
            return positions
        if length > limit and position_ids is None and layout.segment_ids is None:
            raise ValueError(f"the input has {length} tokens, but the model's context is {limit}")
        if length > limit or position_ids is not None:
            check_values(
                (positions >= -offset) & (positions < limit), f"a position lies outside the model's context of {limit}"
            )
        return positions

    def context_for(self, layout: Layout, positions: Tensor, output_attentions: bool = False) -> Context:
        context = Context()
        context.cu_seqlens = layout.cu_seqlens
        context.segment_ids = layout.segment_ids if layout.cu_seqlens is None else None
        context.cos_sin = self.positions.cos_sin(positions)
        if self.positions.are_relative:
            longest = layout.longest()
            context.relative_bias = self.positions.relative_bias(longest, longest, positions.device)
        context.attentions = [] if output_attentions else None
        return context

    def forward(self, x: Tensor, positions: Tensor, context: Context, output_hidden_states: bool = False) -> States:
        dtype = x.dtype
        absolute = self.positions.absolute(positions)
        if absolute is not None:
            x = (x + absolute).to(dtype)
        if self.embedding_norm is not None:
            x = self.embedding_norm(x, None, dtype)
        if self.training and self.config.embedding_dropout:
            x = F.dropout(x, self.config.embedding_dropout)

        # Running a block again would collect its attention weights again.
        recompute = self.recompute_blocks and torch.is_grad_enabled() and context.attentions is None
        every: list[Tensor] = []
        residual = None
        for block in self.blocks:
            if output_hidden_states:
                every.append(x if residual is None else x + residual)
            x, residual = (
                checkpoint(block, x, residual, context, use_reentrant=False)
                if recompute
                else block(x, residual, context)
            )
        if self.final_norm is not None:
            x, _ = add_and_norm(self.final_norm, x, residual, dtype)
        return States(x, [*every, x] if output_hidden_states else None)

"""What the backward passes after delta share, whichever implementation runs them."""

from typing import NamedTuple

import torch
import triton.language as tl

from .block_lists import HEADS, QUERIES, list_blocks
from .block_mask import BlockMask, ListShape, empty_lists, list_shape
from .call import AttentionCall
from .params import AttentionParams


class Backward(NamedTuple):
    call: AttentionCall
    attn: AttentionParams
    block_mask: BlockMask
    d_out: torch.Tensor
    row_stats: torch.Tensor
    lowest_max: torch.Tensor | None

    def lists_along(self, along: tl.constexpr, shape: ListShape) -> torch.Tensor | None:
        if self.block_mask.by_query is None:
            return None
        if self.lowest_max is not None and along is not HEADS:
            shape = shape._replace(n_batch=self.call.q.shape[0])
        return list_blocks(empty_lists(self.d_out, shape), self.call, self.block_mask, shape, along, self.lowest_max)

    def lists_by_key(self) -> torch.Tensor | None:
        call, block_mask = self.call, self.block_mask
        if block_mask.by_query is None or block_mask.by_key is not None:
            return block_mask.by_key
        return self.lists_along(QUERIES, list_shape(call, block_mask, by_key=True))

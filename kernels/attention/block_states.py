"""Sort a mask or bias, block by block and at its own broadcast shape, by how much of each block is visible."""

import torch
import triton
import triton.language as tl

from ..configs import entry_point, options
from ..tiles import INF, Matrix, addresses
from .block_mask import count_blocks
from .params import BroadcastTensor, broadcast_tensor, load_broadcast, soft_mask_level
from .seqlen import BLOCK, unravel

# A FULL block needs no masking. A SOFT_MASKED one holds nothing but a bias like finfo.min, and matters only to a row
# with no ordinary key. Under several masks, a block's state is the greatest of theirs.
FULL, PARTIAL, SOFT_MASKED, HIDDEN = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)


@triton.jit
def state_of_union(least: tl.tensor, greatest: tl.tensor) -> tl.tensor:
    """Of several parts taken together, from the least and the greatest of their states."""
    return tl.where(greatest == FULL, FULL, tl.maximum(least, PARTIAL))


@triton.jit
def _state_of(
    tensor: BroadcastTensor, level: tl.tensor, batch: tl.tensor, head: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    n_queries: tl.tensor, ADDITIVE: tl.constexpr,
) -> tl.tensor:
    values = load_broadcast(tensor, batch, head, queries, keys, n_queries)
    if ADDITIVE:
        values = values.to(tl.float32)
        low = tl.where(values == -INF, HIDDEN, SOFT_MASKED)
        states = tl.where(values <= level, low, tl.where(values == 0, FULL, PARTIAL))
    else:
        states = tl.where(values != 0, FULL, HIDDEN)
    inside = (queries < n_queries) & (keys < tensor.n_keys)
    return state_of_union(tl.min(tl.where(inside, states, HIDDEN)), tl.max(tl.where(inside, states, FULL)))


@entry_point
@triton.jit(do_not_specialize=["n_heads", "n_queries"])
def attention_block_states(
    states: tl.tensor, strides: tl.tuple, tensor: BroadcastTensor, level: tl.tensor, n_heads: tl.tensor,
    n_queries: tl.tensor,
    ADDITIVE: tl.constexpr,
) -> None:
    n_cols = tl.cdiv(tensor.n_keys, BLOCK)
    batch, head, block = unravel(tl.program_id(0), n_heads, tl.cdiv(n_queries, BLOCK) * n_cols)
    query, keys = block // n_cols * BLOCK, block % n_cols * BLOCK + tl.arange(0, BLOCK)[None, :]

    # The first row settles a block of a learned bias, which is then not read a second time in full.
    state = _state_of(tensor, level, batch, head, query + tl.arange(0, 1)[:, None], keys, n_queries, ADDITIVE)
    if tensor.per_query:
        if state != PARTIAL:
            queries = query + tl.arange(0, BLOCK)[:, None]
            state = _state_of(tensor, level, batch, head, queries, keys, n_queries, ADDITIVE)
    place = addresses(Matrix(states, strides, batch, head, None, None), block // n_cols, block % n_cols)
    tl.store(place, state.to(tl.int8))


def sort_blocks(states: torch.Tensor, tensor: torch.Tensor) -> None:
    n_batch, n_heads, n_queries, n_keys = tensor.shape
    additive = tensor.is_floating_point()
    if states.numel():
        attention_block_states[(n_batch * n_heads * count_blocks(n_queries) * count_blocks(n_keys),)](
            states, states.stride(), broadcast_tensor(tensor, n_keys),
            soft_mask_level(tensor.dtype) if additive else None, n_heads, n_queries, additive, **options(warps=8),
        )

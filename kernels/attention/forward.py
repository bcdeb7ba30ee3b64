"""Attention forward: a program for each tile of queries."""

import torch
import triton
import triton.language as tl

from ..configs import entry_point
from .block_iterator import BlockIterator, BlockLists, block_lists
from .block_mask import BlockMask
from .call import AttentionCall
from .decode import MAX_QUERIES, decode
from .key_loop import attend
from .masking import key_band
from .params import AttentionParams, params_of
from .selection import config_for, forward_kernels, hopper_config, key_sources
from .seqlen import (
    BLOCK,
    SIZES,
    Heads,
    Sequences,
    count_work_tiles,
    from_the_end,
    load_queries,
    seqlen_info,
    sequence_arguments,
    store_queries,
    work_tile,
)
from .softmax import finish_softmax


@entry_point
@triton.jit(do_not_specialize=SIZES)
def attention_forward(
    out: tl.tensor, out_strides: tl.tuple, stats: tl.tensor, lse: tl.tensor, q: tl.tensor, q_strides: tl.tuple,
    k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple, attn: AttentionParams, lists: BlockLists,
    sequences: Sequences, n_sequences: tl.tensor, n_heads: tl.tensor, n_queries: tl.tensor, n_slots: tl.tensor,
    group: tl.tensor,
    LONG_ONLY: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr, PRECISION: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    sequence, head, query = work_tile(program, sequences.cu_seqlens_q, n_sequences, n_heads, n_queries, BLOCK_Q)
    seq = seqlen_info(sequences, sequence, n_sequences, n_heads, n_queries, n_slots)
    if sequences.cu_seqlens_q is not None:
        if (query >= seq.n_queries) | (seq.n_queries <= (MAX_QUERIES if LONG_ONLY else 0)):
            return
    query = from_the_end(seq, query, BLOCK_Q)
    queries = query + tl.arange(0, BLOCK_Q)

    band = key_band(attn, seq, query, BLOCK_Q, BLOCK_K)
    softmax, acc = attend(
        load_queries(Heads(q, q_strides, sequences, DIM), seq, head, query, BLOCK_Q, BLOCK_D),
        Heads(k, k_strides, sequences, DIM), Heads(v, v_strides, sequences, V_DIM), attn, seq,
        BlockIterator(lists, sequence, head, query // BLOCK, BLOCK // BLOCK_K, band), head, head // group, query,
        queries, 0, 1, BLOCK_K, BLOCK_V, PRECISION,
    )
    rows = acc * finish_softmax(attn, seq, softmax, head, queries, stats, lse)[:, None]
    store_queries(Heads(out, out_strides, sequences, V_DIM), seq, head, query, rows)


def forward(
    results: tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None], call: AttentionCall, block_mask: BlockMask,
    keep_stats: bool,
) -> None:
    (out, stats, lse), q = results, call.q
    n_batch, n_heads, n_queries, _ = q.shape
    if n_batch * n_heads * n_queries == 0:
        return
    attn = params_of(call)
    lists = None if block_mask.by_query is None else block_lists(block_mask.for_launch(call).by_query, n_heads)
    decodes, is_tiled = forward_kernels(call)
    if decodes:
        decode(out, stats, lse, call, attn, lists, takes_all=not is_tiled)
    if is_tiled and (hopper := hopper_config("attention_hopper_forward", call)):
        from .hopper.forward import hopper_forward  # only where this release's Gluon is known

        hopper_forward(results, call, attn, lists, hopper, long_only=decodes)
    elif is_tiled:
        config = config_for("attention_forward", call)
        attention_forward[(n_heads * count_work_tiles(call.cu_seqlens_q, n_batch, n_queries, config.block_q),)](
            out, out.stride(), stats, lse, q, q.stride(), *key_sources(call, config), attn, lists,
            *sequence_arguments(call), n_heads // call.k.shape[1], decodes, config.block_q, **config.constants,
        )

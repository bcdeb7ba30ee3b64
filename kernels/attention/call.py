"""Every argument of an attention call, and of a cache update, by name. This module does not import Triton."""

from typing import Annotated, NamedTuple

from torch import Tensor


def count_slots(k: Tensor, block_table: Tensor | None) -> int:
    """The length of the scores' key axis."""
    return k.shape[2] if block_table is None else k.shape[2] * block_table.shape[1]


class AttentionCall(NamedTuple):
    """`mask` and `bias` are 4-D. Key j is in the band if p − left ≤ j ≤ p + right."""

    q: Tensor
    k: Tensor
    v: Tensor
    qkv: Tensor | None  # [B, H + 2·Hkv, L, D], if the three were split from it. It then takes their gradients.
    mask: Tensor | None
    bias: Tensor | None
    relative_bias: Tensor | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    query_ids: Tensor | None
    key_ids: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    cache_lengths: Tensor | None
    cache_starts: Tensor | None
    cache_rows: Tensor | None
    block_table: Tensor | None
    seed: Tensor | None
    left: int | None
    right: int | None
    top_left: bool
    max_seqlen_q: int | None  # a hint, which chooses kernels and changes no result
    num_splits: int | None  # of the keys in decoding; chosen for the GPU if None
    scale: float
    softcap: float | None
    dropout_p: float
    return_lse: bool
    deterministic: bool

    @property
    def n_sequences(self) -> int:
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def n_slots(self) -> int:
        return count_slots(self.k, self.block_table)

    @property
    def is_masked(self) -> bool:
        """Whether it takes more than the band to tell which scores are hidden."""
        return self.mask is not None or self.bias is not None or self.key_ids is not None

    @property
    def changes_scores(self) -> bool:
        return not (self.bias is self.relative_bias is self.alibi_slopes is self.softcap is None)


Mutated = Annotated[Tensor, "written in place"]


class CacheUpdate(NamedTuple):
    """New q, k and v, [B, heads, tokens, size], and the cache that k and v join after its `cache_lengths` slots."""

    q: Tensor
    k: Tensor
    v: Tensor
    k_cache: Mutated
    v_cache: Mutated
    cos: Tensor | None  # [position, half the rotated size]
    sin: Tensor | None
    cache_lengths: Tensor
    cache_rows: Tensor | None
    block_table: Tensor | None
    interleaved: bool  # neighbours rotate together, not elements half the rotated size apart
    queries_advance: bool  # each query has its own position, not that of the first
    q_gain: Tensor | None = None  # [size], dense. With these, each head is first RMS-normalised; they need `cos`.
    k_gain: Tensor | None = None
    eps: float = 0.0

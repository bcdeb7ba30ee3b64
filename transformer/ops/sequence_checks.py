"""Checks of offsets, lengths and page numbers. Their values are checked only on the CPU, where reading them is free."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..kernels.attention.call import count_slots
from ..reference import CuSeqlens
from .checks import check_tensor
from .launching import is_traced
from .tensors import may_read

LEAST_PAGE = 16


class Sequences(NamedTuple):
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    cache_lengths: Tensor | None = None
    cache_starts: Tensor | None = None
    cache_rows: Tensor | None = None
    block_table: Tensor | None = None


def is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu and not is_traced() and may_read(tensor)


def offsets_of(cu_seqlens: CuSeqlens | None, is_paged: bool) -> tuple[Tensor | None, Tensor | None]:
    if cu_seqlens is None or isinstance(cu_seqlens, Tensor):
        return cu_seqlens, None if is_paged else cu_seqlens
    if not isinstance(cu_seqlens, (tuple, list)) or len(cu_seqlens) != 2 or not isinstance(cu_seqlens[0], Tensor):
        raise TypeError("cu_seqlens must be one tensor or a pair: (the queries' offsets, the keys' or None)")
    if is_paged and cu_seqlens[1] is not None:
        raise ValueError("with a block_table, give the keys' cache_lengths, and cu_seqlens for the queries alone")
    return cu_seqlens[0], cu_seqlens[1]


def check_range(name: str, values: np.ndarray, low: int, high: int | np.ndarray, meaning: str) -> None:
    outside = (values < low) | (values > high)
    if outside.any():
        raise ValueError(f"{name} holds {values[outside][0]}, but {meaning}")


def _check_offsets(name: str, offsets: Tensor, ragged: Tensor, q: Tensor, count: int | None) -> None:
    check_tensor(name, offsets, q, "integer", None if count is None else (count,))
    if offsets.dim() != 1 or offsets.shape[0] < (2 if q.shape[2] else 1):
        raise ValueError(f"{name} must have shape (sequences + 1,), not {tuple(offsets.shape)}")
    if ragged.shape[0] != 1:
        raise ValueError(f"with {name}, the sequences must lie in a batch of one row, not of {ragged.shape[0]}")
    if is_on_host(offsets):
        values = offsets.numpy().astype(np.int64)
        check_range(name, values, 0, ragged.shape[2], f"there are {ragged.shape[2]} tokens")
        check_range(name, values[:-1], 0, values[1:], "the next offset is smaller")


def is_page_size(size: int) -> bool:
    return size >= LEAST_PAGE and size & (size - 1) == 0


def _check_pages(table: Tensor, k: Tensor, q: Tensor, n_sequences: int, lengths: Tensor | None) -> None:
    check_tensor("block_table", table, q, "integer")
    if table.dim() != 2 or table.shape[0] != n_sequences:
        raise ValueError(f"block_table must have shape ({n_sequences}, pages), not {tuple(table.shape)}")
    n_pages, _, page_size, _ = k.shape
    if not is_page_size(page_size):
        raise ValueError(f"a page must hold a power of two of at least {LEAST_PAGE} tokens, not {page_size}")
    if is_on_host(table):
        pages = table.numpy()
        if lengths is not None:
            pages = pages[np.arange(pages.shape[1]) * page_size < lengths.numpy()[:, None]]
        check_range("block_table", pages, 0, n_pages - 1, f"the cache has {n_pages} pages")


def check_sequences(q: Tensor, k: Tensor, sequences: Sequences) -> tuple[int, int]:
    """Returns the number of sequences, and the length of the scores' key axis."""
    cu_seqlens_q, cu_seqlens_k, lengths, starts, rows, table = sequences
    n_sequences = q.shape[0]
    if cu_seqlens_q is not None:
        _check_offsets("cu_seqlens" if cu_seqlens_q is cu_seqlens_k else "cu_seqlens_q", cu_seqlens_q, q, q, None)
        n_sequences = cu_seqlens_q.shape[0] - 1
    if cu_seqlens_k is not None:
        _check_offsets("cu_seqlens_k", cu_seqlens_k, k, q, n_sequences + 1)
    for name, tensor in (("cache_lengths", lengths), ("cache_starts", starts), ("cache_rows", rows)):
        check_tensor(name, tensor, q, "integer", (n_sequences,))
    if table is not None:
        _check_pages(table, k, q, n_sequences, lengths)
    elif cu_seqlens_k is rows is None and k.shape[0] != n_sequences:
        raise ValueError(f"k and v must have a row for each of the {n_sequences} sequences, not {k.shape[0]} rows")
    return n_sequences, count_slots(k, table)

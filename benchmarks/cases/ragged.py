"""Ragged batches and paged caches, through flash-attn's interface."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tritonformer as tf
from tritonformer import reference

from ..timing import DEVICE
from .case import OURS, Case, Peer, Problem, Run, error_from, installed, peers_of, random, with_backward


def _lengths(count: int, longest: int) -> Tensor:
    """Many are short and a few are long, as documents are."""
    draws = torch.rand(count, generator=torch.Generator().manual_seed(count))
    return (draws**2 * longest).int().clamp(min=1).to(DEVICE)


def _offsets(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0), (1, 0)).int()


def torchs_varlen(*arguments: Any, **options: Any) -> Callable[..., Tensor]:
    """As a function of q, k and v. Its later releases have more options, and insist on `enable_gqa`."""
    function = installed("torch.nn.attention.varlen", "varlen_attn")
    known = inspect.signature(function).parameters
    if lacking := set(options) - set(known):
        raise NotImplementedError(f"there is no option {lacking.pop()} in this torch")
    options |= {"enable_gqa": True} if "enable_gqa" in known else {}
    return lambda *inputs: function(*inputs, *arguments, **options)


def flash_varlen(module: str, *arguments: Any, **options: Any) -> Callable[..., Tensor]:
    function = installed(module, "flash_attn_varlen_func")
    return lambda *inputs: function(*inputs, *arguments, **options)


def _peers(functions: dict[str, Callable[[], Callable[..., Any]]], inputs: list[Tensor]) -> dict[str, Peer]:
    """Of functions that may be absent."""

    def peer(load: Callable[[], Callable[..., Any]]) -> Run:
        return with_backward(partial(load(), *inputs), inputs)

    return {name: partial(peer, load) for name, load in functions.items()}


def _ragged(count: int, longest: int, size: int, causal: bool, toy: bool, jagged: bool = False) -> Problem:
    lengths, n_heads = _lengths(count, longest), 1 if toy else 2048 // size
    offsets, longest = _offsets(lengths), int(lengths.max())
    inputs = [random(int(offsets[-1]), n_heads, size) for _ in "qkv"]
    arguments = (offsets, offsets, longest, longest)

    def flash(module: str) -> Callable[..., Any]:
        return flash_varlen(module, *arguments, causal=causal)

    def nested(sdpa: Callable[..., Any]) -> Callable[..., Tensor]:
        nest = partial(torch.nested.nested_tensor_from_jagged, offsets=offsets.long(), min_seqlen=1, max_seqlen=longest)
        return lambda *inputs: sdpa(*(nest(x).transpose(1, 2) for x in inputs)).transpose(1, 2).values()

    def naive(*inputs: Tensor) -> Tensor:
        rows = (x.transpose(0, 1)[None] for x in inputs)
        return reference.general_attention(*rows, cu_seqlens=offsets, causal=causal)[0].transpose(0, 1)

    functions: dict[str, Callable[[], Callable[..., Any]]] = {
        OURS: partial(nested, tf.scaled_dot_product_attention) if jagged else partial(flash, "tritonformer.flash_attn"),
        "naive": lambda: naive,
        "torch's varlen": partial(torchs_varlen, *arguments, window_size=(-1, 0 if causal else -1)),
        "FlashAttention-2": partial(flash, "flash_attn"),
        "FlashAttention-3": partial(flash, "flash_attn_interface"),
    }
    if jagged:  # beside torch's same interface alone
        functions = {OURS: functions[OURS], "SDPA": partial(nested, F.scaled_dot_product_attention)}
    scores = lengths.double().square().sum().item() / (2 if causal else 1)
    error = error_from(lambda: naive(*(x[:, :1].float() for x in inputs)), (slice(None), slice(1)))
    return Problem(_peers(functions, inputs), error, 7 * 2 * n_heads * size * scores)


def _paged(count: int, longest: int, n_queries: int, page_size: int, toy: bool) -> Problem:
    """Llama 8B's heads. Every sequence has as many queries, and between half of `longest` keys and all."""
    kv_heads, n_pages = 1 if toy else 8, longest // page_size
    lengths = longest - _lengths(count, longest // 2)
    table = torch.randperm(count * n_pages, device=DEVICE).view(count, n_pages).int()
    q = random(count, n_queries, 4 * kv_heads, 128, trained=False)
    k, v = (random(count * n_pages, page_size, kv_heads, 128, trained=False) for _ in "kv")

    def require_large_pages() -> None:
        if page_size % 256:
            raise NotImplementedError("there is no page size but a multiple of 256 in FlashAttention-2's kernels")

    def flash(module: str, table_name: str = "block_table") -> Callable[..., Any]:
        function = installed(module, "flash_attn_with_kvcache")
        if module == "flash_attn":
            require_large_pages()
        return partial(function, cache_seqlens=lengths, causal=True, **{table_name: table})

    def torchs() -> Callable[..., Tensor]:
        require_large_pages()
        offsets = torch.arange(count + 1, device=DEVICE).int() * n_queries, _offsets(lengths)
        attend = torchs_varlen(*offsets, n_queries, longest, window_size=(-1, 0), seqused_k=lengths, block_table=table)
        return lambda q, k, v: attend(q.flatten(0, 1), k, v).view_as(q)

    def naive(*inputs: Tensor, rows: slice = slice(None)) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in inputs)
        paging = {"block_table": table[rows], "cache_lengths": lengths[rows]}
        return reference.general_attention(q[rows], k, v, causal=True, **paging).transpose(1, 2)

    functions: dict[str, Callable[[], Callable[..., Any]]] = {
        OURS: partial(flash, "tritonformer.flash_attn"),
        "torch's varlen": torchs,
        "FlashAttention-2": partial(flash, "flash_attn"),
        "FlashAttention-3": partial(flash, "flash_attn_interface", "page_table"),
    }
    peers = _peers(functions, [q, k, v]) | peers_of({"naive": naive}, q, k, v)
    error, n_keys = error_from(lambda: naive(q, k, v, rows=slice(1)), slice(1)), int(lengths.sum())
    if n_queries == 1:
        return Problem(peers, error, bytes_moved=2 * n_keys * k[0, 0].nbytes)
    return Problem(peers, error, 2 * 2 * q[0].numel() * (n_keys - count * n_queries / 2))


def ragged_cases(toy: bool) -> Iterator[Case]:
    shapes = [(3, 48, 64, True)] if toy else [(16, 4096, 128, True), (128, 512, 64, False), (1000, 40, 64, False)]
    for count, longest, size, causal in shapes:
        name = f"ragged, {count} {'causal' if causal else 'dense'} sequences, head {size}"
        yield Case(name, partial(_ragged, count, longest, size, causal, toy), "ragged", longest)
    count, longest = (3, 48) if toy else (50, 1000)
    yield Case("SDPA signature, jagged", partial(_ragged, count, longest, 64, False, toy, jagged=True), length=longest)
    for count, longest, page_size in [(2, 64, 16)] if toy else [(64, 4096, 256), (64, 4096, 16), (1, 32768, 256)]:
        name = f"paged decoding, batch {count}, pages of {page_size}"
        yield Case(name, partial(_paged, count, longest, 1, page_size, toy), "ragged", longest, graphed=True)
    chunk, longest, page_size = (20, 64, 16) if toy else (1000, 8192, 256)
    yield Case("paged prefill of a chunk", partial(_paged, 2, longest, chunk, page_size, toy), length=longest)

"""Attention, through the op, the SDPA signature and the module."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import tritonformer as tf
from tritonformer import reference

from ..timing import DEVICE
from .case import (
    DTYPE,
    OURS,
    Case,
    Peer,
    Problem,
    Run,
    compiled,
    error_from,
    installed,
    peers_of,
    random,
    with_backward,
)
from .ragged import flash_varlen, torchs_varlen

SDPA_BACKENDS = {
    "SDPA cuDNN": SDPBackend.CUDNN_ATTENTION,
    "SDPA flash": SDPBackend.FLASH_ATTENTION,
    "SDPA efficient": SDPBackend.EFFICIENT_ATTENTION,
}
FLASH_MODULES = {
    "FlashAttention-2": "flash_attn",
    "FlashAttention-3": "flash_attn_interface",
    "FlashAttention-4": "flash_attn.cute",
}
FIRST_HEAD = (slice(1), slice(1))
Rule = Callable[[Tensor, Tensor], Tensor]  # query and key indices → visible


def _forcing(backend: SDPBackend, function: Callable[..., Any]) -> Callable[..., Any]:
    def forced(*args: Any) -> Any:
        with sdpa_kernel(backend):
            return function(*args)

    return forced


def _on_each_sdpa_backend(function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {name: _forcing(backend, function) for name, backend in SDPA_BACKENDS.items()}


def _qkv(length: int, size: int, toy: bool, group: int = 1, trained: bool = True) -> list[Tensor]:
    """16k tokens of width 2048, as FlashAttention's benchmarks have."""
    batch, heads = (1, group) if toy else (max(16384 // length, 1), 2048 // size)
    return [random(batch, count, length, size, trained=trained) for count in (heads, heads // group, heads // group)]


def _flops(q: Tensor, visible_scores: float) -> float:
    """Two products forward and five backward."""
    return (7 if q.requires_grad else 2) * 2 * q.shape[0] * q.shape[1] * q.shape[3] * visible_scores


def _error(inputs: list[Tensor], **options: Any) -> Callable[[Tensor], float]:
    return error_from(lambda: reference.attention(*(x[FIRST_HEAD].float() for x in inputs), **options), FIRST_HEAD)  # type: ignore[arg-type, return-value]


def _flex(inputs: list[Tensor], rule: Rule | None, rebuild_mask: bool = False) -> Run:
    attend, length = compiled(flex_attention, autotuned=True), inputs[0].shape[2]
    make_mask = compiled(create_block_mask) if rebuild_mask else create_block_mask

    def mask_mod(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        assert rule is not None
        return rule(query, key)

    def build() -> Any:
        return rule and make_mask(mask_mod, None, None, length, length, device=DEVICE)

    built = build()
    attend = partial(attend, *inputs, enable_gqa=inputs[0].shape[1] != inputs[1].shape[1])
    return with_backward(lambda: attend(block_mask=build() if rebuild_mask else built), inputs)


def _tokens_first(attend: Callable[..., Any], inputs: list[Tensor]) -> Run:
    """Runs `attend` on [B, L, H, D], which these packages take. Laying the inputs out so is not timed."""
    laid_out = [x.detach().transpose(1, 2).contiguous().requires_grad_(x.requires_grad) for x in inputs]

    def forward() -> Tensor:
        result = attend(*laid_out)
        return (result[0] if isinstance(result, tuple) else result).transpose(1, 2)

    return with_backward(forward, laid_out)


def _flash_peers(inputs: list[Tensor], **options: Any) -> dict[str, Peer]:
    def peer(module: str) -> Run:
        if "dropout_p" in options and module != "flash_attn":
            raise NotImplementedError("it has no dropout")
        return _tokens_first(partial(installed(module, "flash_attn_func"), **options), inputs)

    return {name: partial(peer, module) for name, module in FLASH_MODULES.items()}


def _varlen_peers(inputs: list[Tensor], lengths: list[int], window: tuple[int, int] = (-1, -1)) -> dict[str, Peer]:
    """Each row of the batch holds documents of `lengths`."""
    offsets = torch.tensor([0, *lengths * len(inputs[0])], device=DEVICE).cumsum(0).int()

    arguments = (offsets, offsets, max(lengths), max(lengths))

    def peer(load: Callable[..., Callable[..., Tensor]]) -> Run:
        function = load(*arguments, window_size=window)
        return _tokens_first(lambda *heads: function(*(x.flatten(0, 1) for x in heads)).view_as(heads[0]), inputs)

    return {
        "torch's varlen": partial(peer, torchs_varlen),
        "FlashAttention-2 varlen": partial(peer, partial(flash_varlen, "flash_attn")),
    }


def _dense(
    length: int,
    size: int,
    causal: bool,
    toy: bool,
    ours: Callable[..., Any] | None = None,
    dropout_p: float = 0.0,
    group: int = 1,
    trained: bool = True,
) -> Problem:
    inputs = _qkv(length, size, toy, group, trained)
    options: dict[str, Any] = {"causal": causal} | ({"dropout_p": dropout_p} if dropout_p else {})
    sdpa = partial(F.scaled_dot_product_attention, is_causal=causal, dropout_p=dropout_p, enable_gqa=group > 1)
    functions: dict[str, Callable[..., Any]] = {
        OURS: ours or partial(tf.attention, **options),
        "naive": partial(reference.attention, **options),
        **_on_each_sdpa_backend(sdpa),
    }
    peers = peers_of(functions, *inputs) | _flash_peers(inputs, **options)
    error = _error(inputs, causal=causal)
    if dropout_p:
        # Masks differ between peers, but not how far they move the result.
        distance = error(reference.attention(*(x[FIRST_HEAD] for x in inputs), **options))  # type: ignore[arg-type]
        return Problem(
            peers, lambda result: max(abs(error(result) / distance - 1) - 0.25, 0), _flops(inputs[0], length**2)
        )
    if not ours and (toy or length == 4096):  # autotuning it at every length would take minutes more
        peers["FlexAttention"] = partial(_flex, inputs, torch.ge if causal else None)
    return Problem(peers, error, _flops(inputs[0], length**2 / (2 if causal else 1)))


def _module(length: int, toy: bool, rule: Rule | None = None) -> Problem:
    batch, width = (1, 64) if toy else (16384 // length, 1024)
    x, positions = random(batch, length, width), torch.arange(length, device=DEVICE)
    blocked = None if rule is None else ~rule(positions[:, None], positions)
    torchs = nn.MultiheadAttention(width, width // 64, batch_first=True, device=DEVICE, dtype=DTYPE)
    ours = tf.MultiheadAttention(width, width // 64, batch_first=True, device=DEVICE, dtype=DTYPE)
    ours.load_state_dict(torchs.state_dict())

    def call(module: nn.Module, x: Tensor, need_weights: bool = False) -> Tensor:
        return module(x, x, x, attn_mask=blocked, need_weights=need_weights)[0]

    def peer(module: nn.Module, function: Callable[..., Tensor]) -> Peer:
        return lambda: with_backward(lambda: function(module, x), [x, *module.parameters()])

    peers = {OURS: peer(ours, call), "naive": peer(torchs, partial(call, need_weights=True))}
    peers |= {name: peer(torchs, function) for name, function in _on_each_sdpa_backend(call).items()}
    return Problem(peers, error_from(lambda: call(torchs, x[:1], need_weights=True), slice(1)))


def dense_cases(toy: bool) -> Iterator[Case]:
    for size in (64,) if toy else (64, 128):
        for causal in (True,) if toy else (False, True):
            for length in (32, 64) if toy else (1024, 4096, 16384):
                series = f"attention, {'causal' if causal else 'dense'}, head {size}"
                headline = length == 4096 and causal == (size == 128)
                yield Case(series, partial(_dense, length, size, causal, toy), "dense", length, headline=headline)
    for length, size in () if toy else ((1000, 80), (4097, 96), (128, 64), (2048, 512)):
        yield Case(f"attention, causal, head {size}, untuned", partial(_dense, length, size, True, toy), length=length)
    length = 32 if toy else 4096
    causal_128 = partial(_dense, length, 128, True, toy)
    yield Case("attention, causal, head 128, forward alone", partial(causal_128, trained=False), length=length)
    yield Case("attention, causal, head 128, groups of 4", partial(causal_128, group=4), "dense", length)
    repeatable = partial(tf.attention, causal=True, deterministic=True)
    yield Case("attention, causal, head 128, deterministic", partial(causal_128, ours=repeatable), length=length)
    through_sdpa = partial(tf.scaled_dot_product_attention, is_causal=True)
    yield Case("SDPA signature, causal", partial(_dense, length, 64, True, toy, through_sdpa), "dense", length)
    dropped = max(length, 256)  # with fewer rows, masks differ too much in how far they move the result
    yield Case("attention, dropout", partial(_dense, dropped, 64, False, toy, dropout_p=0.1), length=dropped)
    yield Case("MultiheadAttention", partial(_module, length, toy), length=length)


def _masked(length: int, toy: bool, rule: Rule, how: str) -> Problem:
    inputs, positions = _qkv(length, 64, toy), torch.arange(length, device=DEVICE)
    mask = rule(positions[:, None], positions)
    given = torch.where(mask, 0.0, torch.finfo(DTYPE).min).to(DTYPE) if how == "finfo.min" else mask
    ours: Callable[..., Any] = partial(tf.scaled_dot_product_attention, attn_mask=given)
    structured: dict[str, Peer] = {}  # those that take a window or documents, but no mask
    if how == "prepared":
        ours = partial(tf.scaled_dot_product_attention, attn_mask=tf.prepare_mask(mask.clone()))
    elif how == "window":
        window = (int(mask[-1].sum()) - 1, 0)
        ours = partial(tf.attention, window=window)
        structured = _flash_peers(inputs, window_size=window) | _varlen_peers(inputs, [length], window)
    elif how == "segment_ids":
        documents = mask.int().argmax(1).int()
        ours = partial(tf.attention, segment_ids=documents.expand(len(inputs[0]), -1))
        structured = _varlen_peers(inputs, documents.unique(return_counts=True)[1].tolist())
    functions: dict[str, Callable[..., Any]] = {
        OURS: ours,
        "naive": partial(reference.attention, mask=mask),
        **_on_each_sdpa_backend(partial(F.scaled_dot_product_attention, attn_mask=given)),
    }
    flex = {
        "FlexAttention": partial(_flex, inputs, rule),
        "FlexAttention with its mask build": partial(_flex, inputs, rule, rebuild_mask=True),
    }
    peers = peers_of(functions, *inputs) | structured | flex
    return Problem(peers, _error(inputs, mask=mask), _flops(inputs[0], mask.sum().item()))


def mask_cases(toy: bool) -> Iterator[Case]:
    def documents_of(size: int) -> Rule:
        return lambda query, key: query // size == key // size

    for length in (32,) if toy else (4096, 1024, 8192):
        problem = partial(_masked, length, toy, documents_of(length // 4), "bool")
        target = "mask" if toy or length == 4096 else None
        yield Case("SDPA signature, bool mask, 1/4 visible", problem, target, length, headline=length == 4096)
    length = 32 if toy else 4096
    quarter, reach = documents_of(length // 4), length // 16
    yield Case(
        "SDPA signature, finfo.min mask, 1/4 visible",
        partial(_masked, length, toy, quarter, "finfo.min"),
        length=length,
    )
    yield Case(
        "SDPA signature, prepared mask, 1/4 visible", partial(_masked, length, toy, quarter, "prepared"), length=length
    )
    yield Case("MultiheadAttention, bool mask, 1/4 visible", partial(_module, length, toy, quarter), length=length)
    window = partial(_masked, length, toy, lambda query, key: (key <= query) & (key > query - reach), "window")
    yield Case("attention, window of 1/16", window, length=length)
    documents = partial(_masked, length + 1, toy, documents_of(length // 6), "segment_ids")
    yield Case("attention, segment_ids of 6 documents", documents, length=length + 1)


def _relative_bias(length: int, toy: bool) -> Problem:
    inputs = _qkv(length, 64, toy)
    table, positions = random(inputs[0].shape[1], 2 * length - 1), torch.arange(length, device=DEVICE)
    entries = positions - positions[:, None] + length - 1
    # Compiled, the look-up and its gradient are a kernel each.
    spread = compiled(lambda table: table[:, entries])

    def flex() -> Run:
        attend = compiled(flex_attention, autotuned=True)

        def score_mod(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return score + table[head, key - query + length - 1]

        return with_backward(lambda: attend(*inputs, score_mod=score_mod), [*inputs, table])

    functions: dict[str, Callable[..., Any]] = {
        OURS: lambda q, k, v, table: tf.attention(q, k, v, relative_bias=table),
        "naive": lambda q, k, v, table: reference.attention(q, k, v, relative_bias=table),
        **_on_each_sdpa_backend(lambda q, k, v, table: F.scaled_dot_product_attention(q, k, v, spread(table)[None])),
    }
    peers = peers_of(functions, *inputs, table) | {"FlexAttention": flex}
    return Problem(peers, _error(inputs, relative_bias=table[:1]), _flops(inputs[0], length**2))


def _dense_bias(length: int, toy: bool) -> Problem:
    inputs = _qkv(length, 64, toy)
    bias = random(1, inputs[0].shape[1], length, length)
    functions: dict[str, Callable[..., Any]] = {
        OURS: tf.scaled_dot_product_attention,
        "naive": lambda q, k, v, bias: reference.attention(q, k, v, bias=bias),
        **_on_each_sdpa_backend(F.scaled_dot_product_attention),
    }
    return Problem(
        peers_of(functions, *inputs, bias), _error(inputs, bias=bias[FIRST_HEAD]), _flops(inputs[0], length**2)
    )


def bias_cases(toy: bool) -> Iterator[Case]:
    for length in (32,) if toy else (2048, 4096, 8192):
        problem = partial(_relative_bias, length, toy)
        yield Case("attention, learned relative bias", problem, "relative bias", length, headline=length == 4096)
    length = 32 if toy else 2048
    yield Case("SDPA signature, learned dense bias", partial(_dense_bias, length, toy), length=length)


def _inference(batch: int, n_queries: int, n_keys: int, kv_heads: int, group: int, ours: Callable[..., Any]) -> Problem:
    q = random(batch, kv_heads * group, n_queries, 128, trained=False)
    k, v = (random(batch, kv_heads, n_keys, 128, trained=False) for _ in "kv")
    sdpa = partial(F.scaled_dot_product_attention, enable_gqa=group > 1)
    functions: dict[str, Callable[..., Any]] = {
        OURS: ours,
        "naive": reference.attention,
        "eager": sdpa,
        **_on_each_sdpa_backend(sdpa),
    }
    if n_queries == 1:
        functions["FlexAttention"] = partial(compiled(flex_attention, autotuned=True), enable_gqa=True)
    peers = peers_of(functions, q, k, v) | _flash_peers([q, k, v])
    return Problem(peers, _error([q, k, v]), bytes_moved=k.nbytes + v.nbytes)


def decode_cases(toy: bool) -> Iterator[Case]:
    for batch, length in ((1, 64),) if toy else ((1, 32768), (8, 32768), (8, 4097), (8, 1000)):
        problem = partial(_inference, batch, 1, length, 1 if toy else 8, 4, tf.attention)
        yield Case(
            f"decode attention, batch {batch}",
            problem,
            "decode" if toy or length == 32768 else None,
            length,
            graphed=True,
            headline=(batch, length) == (8, 32768),
        )
    for name, ours in (("attention", tf.attention), ("SDPA signature", tf.scaled_dot_product_attention)):
        yield Case(f"small call, {name}", partial(_inference, 1, 64, 64, 2, 1, ours), "host")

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
from .case import DTYPE, OURS, Case, Peer, Problem, Run, compiled, error_from, peers_of, random, with_backward

SDPA_BACKENDS = {
    "SDPA cuDNN": SDPBackend.CUDNN_ATTENTION,
    "SDPA flash": SDPBackend.FLASH_ATTENTION,
    "SDPA efficient": SDPBackend.EFFICIENT_ATTENTION,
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


def _qkv(length: int, size: int, toy: bool) -> list[Tensor]:
    """16k tokens of width 2048, as FlashAttention's benchmarks have."""
    return [random(*((1, 1) if toy else (max(16384 // length, 1), 2048 // size)), length, size) for _ in "qkv"]


def _flops(q: Tensor, visible_scores: float) -> float:
    """Two products forward and five backward."""
    return 7 * 2 * q.shape[0] * q.shape[1] * q.shape[3] * visible_scores


def _error(inputs: list[Tensor], **options: Any) -> Callable[[Tensor], float]:
    return error_from(lambda: reference.attention(*(x[FIRST_HEAD].float() for x in inputs), **options), FIRST_HEAD)  # type: ignore[arg-type, return-value]


def _flex(inputs: list[Tensor], rule: Rule | None, rebuild_mask: bool = False) -> Run:
    attend, length = compiled(flex_attention), inputs[0].shape[2]
    make_mask = compiled(create_block_mask) if rebuild_mask else create_block_mask

    def mask_mod(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        assert rule is not None
        return rule(query, key)

    def build() -> Any:
        return rule and make_mask(mask_mod, None, None, length, length, device=DEVICE)

    built = build()
    return with_backward(lambda: attend(*inputs, block_mask=build() if rebuild_mask else built), inputs)


def _flash_attn(inputs: list[Tensor], **options: Any) -> Run:
    from flash_attn import flash_attn_func

    laid_out = [x.detach().transpose(1, 2).contiguous().requires_grad_() for x in inputs]
    return with_backward(lambda: flash_attn_func(*laid_out, **options).transpose(1, 2), laid_out)


def _dense(
    length: int, size: int, causal: bool, toy: bool, ours: Callable[..., Any] | None = None, dropout_p: float = 0.0
) -> Problem:
    inputs = _qkv(length, size, toy)
    options: dict[str, Any] = {"causal": causal, "dropout_p": dropout_p}
    functions: dict[str, Callable[..., Any]] = {
        OURS: ours or partial(tf.attention, **options),
        "naive": partial(reference.attention, **options),
        **_on_each_sdpa_backend(partial(F.scaled_dot_product_attention, is_causal=causal, dropout_p=dropout_p)),
    }
    peers = peers_of(functions, *inputs) | {"flash-attn": partial(_flash_attn, inputs, **options)}
    error = _error(inputs, causal=causal)
    if dropout_p:
        # Masks differ between peers, but not how far they move the result.
        distance = error(reference.attention(*(x[FIRST_HEAD] for x in inputs), **options))  # type: ignore[arg-type]
        return Problem(
            peers, lambda result: max(abs(error(result) / distance - 1) - 0.25, 0), _flops(inputs[0], length**2)
        )
    if not ours:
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
                yield Case(series, partial(_dense, length, size, causal, toy), "dense", length)
    for length, size in () if toy else ((1000, 80), (4097, 96), (128, 64)):
        yield Case(f"attention, causal, head {size}, untuned", partial(_dense, length, size, True, toy), length=length)
    length = 32 if toy else 4096
    through_sdpa = partial(tf.scaled_dot_product_attention, is_causal=True)
    yield Case("SDPA signature, causal", partial(_dense, length, 64, True, toy, through_sdpa), "dense", length)
    yield Case("attention, dropout", partial(_dense, length, 64, False, toy, dropout_p=0.1), length=length)
    yield Case("MultiheadAttention", partial(_module, length, toy), length=length)


def _masked(length: int, toy: bool, rule: Rule, how: str) -> Problem:
    inputs, positions = _qkv(length, 64, toy), torch.arange(length, device=DEVICE)
    mask = rule(positions[:, None], positions)
    given = torch.where(mask, 0.0, torch.finfo(DTYPE).min).to(DTYPE) if how == "finfo.min" else mask
    ours: Callable[..., Any] = partial(tf.scaled_dot_product_attention, attn_mask=given)
    if how == "window":
        ours = partial(tf.attention, window=(int(mask[-1].sum()) - 1, 0))
    elif how == "segment_ids":
        ours = partial(tf.attention, segment_ids=mask.int().argmax(1).int().expand(len(inputs[0]), -1))
    functions: dict[str, Callable[..., Any]] = {
        OURS: ours,
        "naive": partial(reference.attention, mask=mask),
        **_on_each_sdpa_backend(partial(F.scaled_dot_product_attention, attn_mask=given)),
    }
    flex = {
        "FlexAttention": partial(_flex, inputs, rule),
        "FlexAttention with its mask build": partial(_flex, inputs, rule, rebuild_mask=True),
    }
    return Problem(peers_of(functions, *inputs) | flex, _error(inputs, mask=mask), _flops(inputs[0], mask.sum().item()))


def mask_cases(toy: bool) -> Iterator[Case]:
    def documents_of(size: int) -> Rule:
        return lambda query, key: query // size == key // size

    for length in (32,) if toy else (4096, 1024, 8192):
        problem = partial(_masked, length, toy, documents_of(length // 4), "bool")
        yield Case("SDPA signature, bool mask, 1/4 visible", problem, "mask" if toy or length == 4096 else None, length)
    length = 32 if toy else 4096
    quarter, reach = documents_of(length // 4), length // 16
    yield Case(
        "SDPA signature, finfo.min mask, 1/4 visible",
        partial(_masked, length, toy, quarter, "finfo.min"),
        length=length,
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
        attend = compiled(flex_attention)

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
        yield Case("attention, learned relative bias", partial(_relative_bias, length, toy), "relative bias", length)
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
        functions["FlexAttention"] = partial(compiled(flex_attention), enable_gqa=True)
    return Problem(peers_of(functions, q, k, v), _error([q, k, v]), bytes_moved=k.nbytes + v.nbytes)


def decode_cases(toy: bool) -> Iterator[Case]:
    for batch, length in ((1, 64),) if toy else ((1, 32768), (8, 32768), (8, 4097), (8, 1000)):
        problem = partial(_inference, batch, 1, length, 1 if toy else 8, 4, tf.attention)
        yield Case(
            f"decode attention, batch {batch}",
            problem,
            "decode" if toy or length == 32768 else None,
            length,
            graphed=True,
        )
    for name, ours in (("attention", tf.attention), ("SDPA signature", tf.scaled_dot_product_attention)):
        yield Case(f"small call, {name}", partial(_inference, 1, 64, 64, 2, 1, ours), "host")

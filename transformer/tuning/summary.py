"""Our speed beside that of torch's SDPA, on a few common calls."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..dropin.sdpa import scaled_dot_product_attention
from ..kernels.configs import tiles_overridden
from ..ops.backends import backend
from . import search


class Case(NamedTuple):
    """In bfloat16. All but a single query run both passes."""

    batch: int
    n_queries: int
    n_keys: int
    size: int
    causal: bool = False
    documents: int = 1
    group: int = 1


N_HEADS = 16
CASES = {
    "causal, length 4096, head 128": Case(4, 4096, 4096, 128, causal=True),
    "dense, length 1024, head 64": Case(16, 1024, 1024, 64),
    "a mask of four documents, length 4096": Case(4, 4096, 4096, 64, documents=4),
    "decoding, 32768 keys": Case(8, 1, 32768, 128, group=4),
}


def seconds_beside_sdpa(case: Case, table: search.Table, device: torch.device) -> tuple[float, float]:
    """Ours, and torch's with its own choice of back end."""
    trains, keys = case.n_queries > 1, (N_HEADS // case.group, case.n_keys)
    inputs = [
        torch.randn(case.batch, *shape, case.size, device=device, dtype=torch.bfloat16, requires_grad=trains)
        for shape in ((N_HEADS, case.n_queries), keys, keys)
    ]
    document = torch.arange(case.n_keys, device=device) * case.documents // case.n_keys
    mask = document[:, None] == document if case.documents > 1 else None

    def run(sdpa: Callable[..., Any]) -> None:
        out = sdpa(*inputs, mask, is_causal=case.causal, enable_gqa=case.group > 1)
        if trains:
            torch.autograd.grad(out, inputs, out)

    with tiles_overridden(table), backend("triton"):
        ours = search.seconds_of(lambda: run(scaled_dot_product_attention))
    return ours, search.seconds_of(lambda: run(F.scaled_dot_product_attention))

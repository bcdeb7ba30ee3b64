"""tritonformer check"""

import platform
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

import torch
import typer
from rich.console import Console
from rich.table import Table

from .. import reference
from ..accuracy import Verdict, attention_terms, compare, norm_terms
from ..ops.attention import attention
from ..ops.backends import KERNEL_DTYPES, backend
from ..ops.cross_entropy import linear_cross_entropy
from ..ops.feed_forward import feed_forward
from ..ops.norm import layer_norm, rms_norm
from ..ops.rotary import rotary
from .runtime import Backend, prepare_device, what_runs


def _verdicts(device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, dict[str, Verdict]]]:
    def random(**shapes: tuple[int, ...]) -> dict[str, torch.Tensor]:
        return {name: torch.randn(shape, device=device, dtype=dtype) for name, shape in shapes.items()}

    def judged(op: Any, inputs: dict[str, torch.Tensor], terms: Any = None, **options: Any) -> dict[str, Verdict]:
        return compare(op, getattr(reference, op.__name__), inputs, options, terms)

    keys = {"k": (1, 1, 300, 64), "v": (1, 1, 300, 64)}
    documents = torch.arange(300, device=device) // 128
    same_document = documents[:, None] == documents
    yield ("attention, causal", judged(attention, random(q=(1, 2, 300, 64), **keys), attention_terms, causal=True))
    inputs = random(q=(1, 1, 300, 64), relative_bias=(1, 599), **keys)
    yield "attention, mask and bias", judged(attention, inputs, attention_terms, mask=same_document)
    lengths = torch.tensor([271], device=device)
    yield (
        "attention, decoding",
        judged(attention, random(q=(1, 2, 1, 64), **keys), attention_terms, cache_lengths=lengths),
    )
    rows = {"x": (9, 200), "residual": (9, 200), "weight": (200,)}
    yield "layer_norm", judged(layer_norm, random(**rows, bias=(200,)), norm_terms)
    yield "rms_norm", judged(rms_norm, random(**rows), norm_terms)
    network = random(x=(270, 48), w_up=(96, 48), w_gate=(96, 48), w_down=(48, 96), b_up=(96,), b_down=(48,))
    yield "feed_forward", judged(feed_forward, {name: tensor / 4 for name, tensor in network.items()})
    yield ("rotary", judged(rotary, random(x=(1, 5, 6, 32)), turns=torch.rand(1, 5, 2, 16, device=device), n_rotated=4))
    target = torch.randint(203, (20,), device=device)
    yield (
        "linear_cross_entropy",
        judged(linear_cross_entropy, random(hidden=(20, 16), weight=(203, 16)), target=target),
    )


def check() -> None:
    """Compare each kernel's outputs and gradients with the naive reference. Downloads nothing."""
    device, console = prepare_device(Backend.triton), Console()
    versions = ", ".join(f"{name} {version(name)}" for name in ("tritonformer", "torch", "triton"))
    console.print(f"{versions}, Python {platform.python_version()}\nRunning {what_runs(device)}", highlight=False)
    caption = "Of each op's outputs and gradients, the one nearest its limit."
    table = Table("op", "dtype", "error", "allowed", "result", caption=caption)
    failed = False
    torch.manual_seed(0)
    with backend("triton"), console.status("Checking"):
        for dtype in KERNEL_DTYPES:
            for name, verdicts in _verdicts(device, dtype):
                worst = max(
                    verdicts.values(), key=lambda verdict: (not verdict.passed, verdict.error / (verdict.allowed or 1))
                )
                result = "[green]ok" if worst.passed else "[red]MISMATCH"
                table.add_row(
                    name, str(dtype).removeprefix("torch."), f"{worst.error:.1e}", f"{worst.allowed:.1e}", result
                )
                failed |= not worst.passed
    console.print(table)
    if failed:
        raise typer.Exit(1)

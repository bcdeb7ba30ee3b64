"""What holds on any machine: counted FLOPs, bytes, launches and memory, and each kernel's use of a GPU.

python -m benchmarks.counts [--write] [--target sm_90 ...]
"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Annotated, Any, NamedTuple
from unittest.mock import patch

if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

import torch
import triton
import typer
from torch import Tensor
from torch._subclasses import FakeTensor, FakeTensorMode
from triton.runtime.jit import KernelInterface

import tritonformer as tf
from tritonformer.nn.generation import Generation, Sampling

from .cases import fine_tuning
from .markdown import publish, table
from .offline import efficiency, python_time
from .offline.compilers import Compilers, compile_workload
from .offline.torch_work import TorchWork
from .offline.work import watch


class Counts(NamedTuple):
    flops: int
    bytes_moved: int
    launches: int


def measure(call: Callable[[], Any]) -> Counts:
    """Our kernels and torch's ops together."""
    with watch() as ours, TorchWork() as torchs:
        call()
    moved = ours.bytes_loaded + ours.bytes_stored + torchs.bytes_moved
    return Counts(ours.flops + torchs.flops, moved, ours.launches.total() + torchs.launches.total())


def peak_bytes(call: Callable[[], Any]) -> int:
    """The most that `call` allocates at once. Kernels and in-place products are skipped, so sizes may be real."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(KernelInterface, "__getitem__", lambda *_: lambda *args, **options: None))
        stack.enter_context(patch.object(torch, "mm", lambda *operands, out: out))
        stack.enter_context(patch.object(Tensor, "addmm_", lambda total, *operands, **factors: total))
        work = stack.enter_context(TorchWork())
        call()
    return work.peak_bytes


def _leaves(*shapes: tuple[int, ...], device: str = "cpu") -> list[Tensor]:
    return [(torch.randn(shape, device=device) / 8).half().requires_grad_() for shape in shapes]


def _both_passes(op: Callable[..., Any], inputs: list[Tensor], **options: Any) -> None:
    outputs = op(*inputs, **options)
    torch.autograd.grad(outputs, inputs, outputs)


def attention_flops(length: int, **options: Any) -> int:
    return measure(partial(_both_passes, tf.attention, _leaves(*[(1, 1, length, 128)] * 3), **options)).flops


def dense_flops(length: int) -> int:
    """Nine products: two forward, three for dQ, and four for dK and dV."""
    return 9 * 2 * length * length * 128


def _documents(*lengths: int) -> Tensor:
    return torch.repeat_interleave(torch.tensor(lengths))


def _four_documents(length: int) -> Tensor:
    ids = _documents(*[length // 4] * 4)
    return ids[:, None] == ids


def _additive(value: float) -> Callable[[int], dict[str, Any]]:
    return lambda length: {"bias": torch.where(_four_documents(length), 0.0, value).half()}


# The length, the options, and the bound on FLOPs over those of the dense call.
SPARSE_ATTENTION: dict[str, tuple[int, Callable[[int], dict[str, Any]], float]] = {
    "causal": (1024, lambda _: {"causal": True}, 0.58),
    "causal, window of 128": (2048, lambda _: {"causal": True, "window": (128, 0)}, 0.16),
    "four documents as segment_ids": (1024, lambda _: {"segment_ids": _documents(256, 256, 256, 256)[None]}, 0.30),
    "four documents as a bool mask": (1024, lambda length: {"mask": _four_documents(length)}, 0.30),
    "four documents as a mask of -inf": (1024, _additive(-torch.inf), 0.30),
    "four documents as a mask of finfo.min": (1024, _additive(torch.finfo(torch.float16).min), 0.30),
    "documents of 300, 700, 548 and 500": (2048, lambda _: {"segment_ids": _documents(300, 700, 548, 500)[None]}, 0.40),
}


def _per_block(launches: Callable[[Any, Tensor], int], device: str) -> int:
    """What one more block adds, in a Llama-like decoder."""
    counts = []
    for n_layers in (1, 2):
        config = tf.Config(
            vocab_size=32,
            width=32,
            n_layers=n_layers,
            n_heads=2,
            n_kv_heads=1,
            positions="rotary",
            norm="rms",
            gated=True,
            activation="silu",
            attention_bias=False,
            ffn_bias=False,
        )
        counts.append(
            launches(tf.Decoder(config).to(device).eval(), torch.zeros(1, 20, dtype=torch.long, device=device))
        )
    return counts[1] - counts[0]


def _backward_launches(model: Any, ids: Tensor) -> int:
    loss = model(ids, labels=ids).loss
    return measure(lambda: torch.autograd.grad(loss, list(model.parameters()))).launches


def _step_launches(model: Any, ids: Tensor) -> int:
    return measure(Generation(model, ids, None, 2, Sampling(), None, None).step).launches


# How to count them on a device, and the bound.
BLOCK_LAUNCHES: dict[str, tuple[Callable[[str], int], int]] = {
    "forward": (partial(_per_block, lambda model, ids: measure(lambda: model(ids)).launches), 8),
    "backward": (partial(_per_block, _backward_launches), 18),
    "decoding step": (partial(_per_block, _step_launches), 6),
}


def _op_rows() -> Iterator[list[str]]:
    target = torch.randint(4096, (768,))
    calls: dict[str, Callable[[], None]] = {
        "attention, causal, 1024 × 128": partial(
            _both_passes, tf.attention, _leaves(*[(1, 1, 1024, 128)] * 3), causal=True
        ),
        "residual + layer_norm, 64 × 768": partial(
            _both_passes,
            lambda x, residual, *rest: tf.layer_norm(x, *rest, residual=residual),
            _leaves((64, 768), (64, 768), (768,), (768,)),
        ),
        "feed_forward, 512 × 256 × 1024": partial(
            _both_passes, tf.feed_forward, _leaves((512, 256), (1024, 256), (256, 1024), (1024,), (256,))
        ),
        "linear_cross_entropy, 768 × 128 × 4096": partial(
            _both_passes, tf.linear_cross_entropy, _leaves((768, 128), (4096, 128)), target=target
        ),
    }
    for name, call in calls.items():
        for backend in ("triton", "reference"):
            with tf.backend(backend):
                (flops, moved, launches), peak = measure(call), peak_bytes(call)
            label = name if backend == "triton" else ""
            yield [label, backend, f"{flops / 1e6:,.0f}", f"{moved / 1e6:.1f}", str(launches), f"{peak / 1e6:.1f}"]


def _fine_tuning_peak(change: Callable[[Any], Any], lora: bool) -> int:
    """On tensors that have shapes but no data, with the weights."""
    with FakeTensorMode(), patch.object(FakeTensor, "data_ptr", lambda tensor: id(tensor) * 16):
        model = change(fine_tuning.qwen3(fine_tuning.QWEN3, lora, "cpu"))
        batch = fine_tuning.packed_batch(fine_tuning.DOCUMENTS, 2, "cpu")
        weights = sum(parameter.nbytes for parameter in model.parameters())
        return weights + peak_bytes(lambda: model(**batch).loss.backward())


def _fine_tuning_launches(change: Callable[[Any], Any], lora: bool) -> int:
    """What one more layer adds."""
    batch, counts = fine_tuning.packed_batch((30, 50), 2, "cpu"), []
    for n_layers in (1, 2):
        model = change(fine_tuning.qwen3(fine_tuning.TOY | {"num_hidden_layers": n_layers}, lora, "cpu"))
        counts.append(measure(lambda: model(**batch).loss.backward()).launches)  # noqa: B023
    return counts[1] - counts[0]


def _fine_tuning_table() -> str:
    ways: dict[str, Callable[[Any], Any]] = {
        "transformers with SDPA": lambda model: model,
        "`swap`": tf.swap,
        "`swap` with `fuse_loss`": partial(tf.swap, fuse_loss=True),
    }
    rows = [
        [name, *(f"{_fine_tuning_peak(change, lora) / 2**30:.1f}" for lora in (False, True))]
        + [str(_fine_tuning_launches(change, lora)) for lora in (False, True)]
        for name, change in ways.items()
    ]
    return table(["Qwen3 1.7B, 16k packed tokens", "Peak GiB", "With LoRA", "Launches a layer", "With LoRA"], rows)


def _work_tables() -> str:
    sparse = [
        [name, str(length), f"{attention_flops(length, **options(length)) / dense_flops(length):.3f}", f"{bound:.2f}"]
        for name, (length, options, bound) in SPARSE_ATTENTION.items()
    ]
    blocks = []
    for name, (count, _) in BLOCK_LAUNCHES.items():
        with tf.backend("reference"):
            naive = count("cpu")
        blocks.append([name, str(count("cpu")), str(naive)])
    return "\n\n".join(
        (
            table(
                ["Forward + backward", "Back end", "Matrix MFLOP", "MB moved", "Launches", "Peak MB"], list(_op_rows())
            ),
            table(["Attention, head 128", "Length", "FLOPs over the dense call", "Bound in the tests"], sparse),
            table(["One Llama block", "Launches", "On the reference"], blocks),
        )
    )


_SHOWN = (
    "attention half 64",
    "attention half 128",
    "attention half 128 mask and relative bias",
    "decode half 128",
    "norm 1024",
    "norm 8192",
    "feed_forward half 512",
    "loss half",
    "rotary",
)


def _kernel_table(targets: list[str]) -> str:
    with Compilers() as pool:
        jobs = {name: [pool.submit(compile_workload, target, name) for target in targets] for name in _SHOWN}
        rows = []
        for name, by_target in jobs.items():
            kernels = [{kernel.name: kernel for kernel in job.result()} for job in by_target]
            for index, kernel in enumerate(kernels[0]):
                each = (on_target[kernel] for on_target in kernels)
                cells = [
                    f"{k.registers} / {k.spilled_bytes} / {k.shared_memory // 1024}"
                    if k.registers
                    else f"– / – / {k.shared_memory // 1024}"
                    for k in each
                ]
                rows.append(["" if index else name, kernel, *cells])
    return table(["Workload", "Kernel", *targets], rows)


def _modelled_table() -> str:
    with Compilers() as pool:
        jobs = {
            name: [pool.submit(efficiency.modelled_efficiency, name, hopper) for hopper in (False, True)]
            for name in efficiency.CALLS
        }
        rows = [
            [name, *(f"{job.result():.2f}" for job in pair), f"{efficiency.CALLS[name][2]:.2f}"]
            for name, pair in jobs.items()
        ]
    return table(["Modelled efficiency, not a timing", "Portable kernels", "Hopper kernels", "Target"], rows)


def _python_time_table() -> str:
    with Compilers(1) as pool:
        times = {name: pool.submit(python_time.python_time, name).result() for name in python_time.CALLS}
    rows = [
        [name, f"{ours * 1e6:.0f}", f"{ours / torchs:.1f}×", f"{python_time.CALLS[name][2]}×"]
        for name, (ours, torchs) in times.items()
    ]
    return table(["Python time, on a CPU", "µs", "Over torch's SDPA on one element", "Target"], rows)


def main(
    write: Annotated[bool, typer.Option(help="Also put the tables in docs/performance.md.")] = False,
    modelled: Annotated[bool, typer.Option(help="Also the slow tables: fine-tuning, the model, Python time.")] = True,
    target: Annotated[list[str] | None, typer.Option(help="A target to compile for; may be repeated.")] = None,
) -> None:
    versions = f"Counted with torch {torch.__version__.partition('+')[0]} and Triton {triton.__version__}."
    publish("counts", "\n\n".join((versions, _work_tables())), write)
    if modelled:
        publish("fine-tuning", _fine_tuning_table(), write)
        publish(
            "modelled",
            "\n\n".join((versions.replace("Counted", "Made"), _modelled_table(), _python_time_table())),
            write,
        )
    kernels = _kernel_table(target or ["sm_90", "sm_80", "sm_86", "sm_100", "sm_120", "gfx942"])
    print(f"Registers / spilled bytes / KB of shared memory:\n\n{kernels}")


if __name__ == "__main__":
    typer.run(main)

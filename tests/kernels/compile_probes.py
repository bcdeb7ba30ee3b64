"""Questions about compiled kernels, to be asked in a compiler's worker process."""

import re
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import torch
from triton.runtime.jit import JITFunction

import tritonformer as tf
from benchmarks.compilers import compile_workload
from benchmarks.offline import compile_for


def kernels_in_the_source():
    sources = (path.read_text(encoding="utf-8") for path in (Path(__file__).parents[2] / "kernels").rglob("*.py"))
    return {name for source in sources for name in re.findall(r"(\w+)\[\(.*\)\]\(", source)}


def launched_by(names):
    return {kernel.name for name in names for kernel in compile_workload("sm_90", name)}


def variants_over_64_lengths():
    variants = set()

    def note(kernel, key, *rest):
        variants.add((kernel.__name__, str(key)))

    with compile_for("sm_90"), patch.object(JITFunction, "_do_compile", note):
        for length in (1, 2, 16, 17, 128, 256, 1024, 4096, *range(33, 33 + 56 * 37, 37)):
            x = torch.empty(2, length, 96, dtype=torch.float16, requires_grad=True)
            weight = torch.empty(96, 96, dtype=torch.float16, requires_grad=True)
            heads = tf.feed_forward(tf.layer_norm(x, weight[0]), weight, weight).view(2, length, 2, 48).transpose(1, 2)
            tf.attention(heads, heads, heads, causal=True).backward(heads.detach())
    return Counter(name for name, _ in variants)


def uses_tf32(precision):
    torch.set_float32_matmul_precision(precision)
    x = torch.empty(1, 1, 64, 16)
    with compile_for("sm_90") as kernels:
        tf.attention(x, x, x)
        tf.feed_forward(x, x[0, 0], x[0, 0].T)
    torch.set_float32_matmul_precision("highest")
    return [bool(re.search(r"mma\S*tf32", kernel.asm["ptx"])) for kernel in kernels]

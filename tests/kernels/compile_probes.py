"""Questions about compiled kernels, to be asked in a compiler's worker process."""

import re
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import torch
import triton
from triton.runtime.jit import JITFunction

import tritonformer as tf
from benchmarks.offline import Fault, compile_for, gpus, machine_code, run_on
from benchmarks.offline.compilers import compile_workload
from benchmarks.offline.sass import count
from tritonformer.accuracy.workloads import WORKLOADS, Maker
from tritonformer.kernels.attention import selection

ROOT = Path(__file__).parents[2]
HELPERS = {
    "attention_block_states",
    "attention_block_lists",
    "attention_delta",
    "attention_hopper_dq",
    "attention_decode",
    "partial_sums",
}


def kernels_in_the_source():
    sources = (path.read_text(encoding="utf-8") for path in (ROOT / "kernels").rglob("*.py"))
    return {name for source in sources for name in re.findall(r"(\w+)\[\(.*\)\]\(", source)}


def launched_by(names):
    return {kernel.name for name in names for kernel in compile_workload("sm_90", name)}


def simulate(target, name):
    """The verdicts that fail, and the kernels that ran."""
    torch.manual_seed(0)
    with run_on(target) as launches, tf.backend("triton"):
        verdicts = WORKLOADS[name](Maker()).verdicts()
    return {name: verdict for name, verdict in verdicts.items() if not verdict.passed}, {
        each.kernel.name for each in launches
    }


def tensor_core_loops(name):
    """For each tiled kernel: its spilled bytes, and each loop's instructions, wgmma, waits, TMA and spill loads."""
    with compile_for("sm_90") as kernels:
        WORKLOADS[name](Maker()).run()
    codes = {kernel.name: machine_code(kernel) for kernel in kernels if kernel.name not in HELPERS}
    opcodes = ("", "HGMMA", "WARPGROUP.DEPBAR", "UTMALDG", "LDL")
    return {
        name: (code.spilled_bytes, [[count(loop, opcode) for opcode in opcodes] for loop in code.loops])
        for name, code in codes.items()
    }


def scan_attention(size, v_size, layout):
    """Compiles for sm_90, which scans for hazards. Returns how many kernels had a wgmma to scan."""
    lengths, group = {"long": ((272, 528), 1), "decoding": ((1, 600), 64)}.get(layout, ((100, 100), 1))
    call = Maker().attention(torch.float16, size, lengths=lengths, group=group, v_size=v_size)
    if layout == "unaligned":
        call.inputs = {name: torch.cat((x[..., :1], x), 3)[..., 1:] for name, x in call.inputs.items()}
    with compile_for("sm_90") as kernels:
        call.run()
    return sum("wgmma" in kernel.asm["ptx"] for kernel in kernels)


def fault_with_a_narrow_v():
    """What the scan says without the rule that widens V, and the version of ptxas."""
    selection._config.cache_clear()
    try:
        with patch.object(selection, "head_blocks", lambda *sizes: (64, 32)):
            scan_attention(40, 24, "short")
    except Fault as fault:
        return str(fault), triton.knobs.nvidia.ptxas.version
    finally:
        selection._config.cache_clear()
    return None, triton.knobs.nvidia.ptxas.version


def variants_over_64_lengths():
    variants = set()

    def note(kernel, key, *rest):
        variants.add((kernel.__name__, str(key)))

    with compile_for("sm_90"), patch.object(JITFunction, "_do_compile", note), patch.object(gpus, "_inspect"):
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

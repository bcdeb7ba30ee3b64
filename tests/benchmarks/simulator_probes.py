"""Small kernels for the simulator's own tests, to be run in a compiler's worker process."""

import re
from unittest.mock import patch

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from benchmarks.offline import Fault, run_on
from benchmarks.offline.loop_model import model_loops
from benchmarks.offline.simulator import launcher
from benchmarks.offline.simulator.batching import batch
from benchmarks.offline.simulator.program import parse
from tritonformer.accuracy.workloads import WORKLOADS, Maker


@triton.jit
def matmul(out, a, b, depth, TMA: tl.constexpr):
    rows, steps = tl.program_id(0) * 128 + tl.arange(0, 128)[:, None], tl.arange(0, 64)
    total = tl.zeros([128, 64], tl.float32)
    for k in range(0, depth, 64):
        if TMA:
            left, right = a.load([tl.program_id(0) * 128, k]), b.load([k, 0])
        else:
            left = tl.load(a + rows * depth + k + steps[None, :])
            right = tl.load(b + (k + steps[:, None]) * 64 + steps[None, :])
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(out + rows * 64 + steps[None, :], total)


@triton.jit
def square_of_double(out, x):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    doubled = tl.load(x + at) * 2
    tl.store(out + at, tl.dot(doubled, doubled))


@triton.jit
def copy(out, x, shift, HINT: tl.constexpr):
    at = tl.arange(0, 512) + shift
    tl.store(out + tl.arange(0, 512), tl.load(x + (tl.multiple_of(at, 4) if HINT else at)))


def _multiply(target, dtype, tma):
    torch.manual_seed(0)
    a, b, out = torch.randn(256, 320).to(dtype), torch.randn(320, 64).to(dtype), torch.empty(256, 64)
    sources = (TensorDescriptor.from_tensor(a, [128, 64]), TensorDescriptor.from_tensor(b, [64, 64])) if tma else (a, b)
    with run_on(target) as launches:
        matmul[(2,)](out, *sources, 320, tma, num_warps=8)
    return torch.allclose(out.double(), a.double() @ b.double(), atol=1e-3), launches[0]


def multiply(target, dtype, tma):
    """Whether the product is right, its FLOPs on the tensor cores, and the bytes that it moved."""
    is_right, launch = _multiply(target, dtype, tma)
    return is_right, launch.tensor_flops, launch.bytes_moved


def square(target):
    x, out = torch.randn(64, 64).half(), torch.empty(64, 64)
    with run_on(target):
        square_of_double[(1,)](out, x)
    return (torch.allclose(out.double(), 4 * x.double() @ x.double(), atol=1e-3),)


def without(removed, probe, *args):
    """What `probe` finds with the instructions that match `removed` taken out of the PTX."""

    def broken(ptx):
        ptx, n_removed = re.subn(removed, "", ptx)
        assert n_removed
        return batch(parse(ptx))

    try:
        with patch.object(launcher, "program_of", broken):
            return "right" if probe(*args)[0] else "wrong"
    except Fault as fault:
        return str(fault)


def shifted_copy(shift, hint):
    x, out = torch.randn(1024)[:513], torch.empty(512)
    with run_on("sm_90"):
        copy[(1,)](out, x, shift, hint)
    return out.equal(x[shift:])


def batching_changes_nothing(target, name):
    def results():
        torch.manual_seed(0)
        with run_on(target):
            return [result for result, _ in WORKLOADS[name](Maker()).run_with_standards().values()]

    with patch.object(launcher, "program_of", parse):
        one_by_one = results()
    return all(map(torch.equal, results(), one_by_one))


def modelled_tensor_shares(dtype):
    return [loop.tensor_share for loop in model_loops(_multiply("sm_90", dtype, True)[1].kernel)]

"""Calls of the Hopper kernels, to be made in a compiler's worker process: on an sm_90 GPU, or else the simulator."""

import os
import random
from contextlib import contextmanager, nullcontext
from itertools import accumulate
from unittest.mock import patch

import torch
import triton

import tritonformer as tf
from benchmarks.offline import compile_for, run_on
from benchmarks.offline.work import watch
from tritonformer import accuracy, flash_attn, reference
from tritonformer.kernels import configs
from tritonformer.kernels.attention import block_mask, selection

DEVICE = "cuda" if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0) else "cpu"


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(DEVICE, dtype)


def heads(n_queries, n_keys, size=64, n_heads=1, kv_heads=1, batch=1, dtype=torch.bfloat16):
    shapes = {"q": (n_heads, n_queries), "k": (kv_heads, n_keys), "v": (kv_heads, n_keys)}
    return {name: randn(batch, *shape, size, dtype=dtype) for name, shape in shapes.items()}


def offsets(*lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=DEVICE)


@contextmanager
def running():
    """With two SMs, so that a program takes several work tiles, and at any length."""
    torch.manual_seed(0)
    with (
        run_on("sm_90") if DEVICE == "cpu" else nullcontext(),
        patch.object(configs, "gpu_of", lambda device: configs.H100._replace(num_sms=2)),
        patch.object(block_mask, "SHORT_CALL", 0),
        patch.object(selection, "_SHORT_SEQUENCE", 0),
        tf.backend("triton"),
        watch() as work,
    ):
        yield work


def judged(inputs, options):
    """The verdicts that fail, and the kernels that ran."""
    with running() as work:
        verdicts = accuracy.compare(tf.attention, reference.attention, inputs, options)
    return {name: verdict for name, verdict in verdicts.items() if not verdict.passed}, set(work.launches)


def any_mix(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    size, group = (48, 64, 80, 128, 160, 256)[seed % 6], rng.choice((1, 2))
    lengths = [[rng.choice((0, 5, 64, 129, 200)), rng.randint(17, 200)] for _ in "qk"]
    is_ragged, dtype = rng.random() < 0.4, rng.choice((torch.float16, torch.bfloat16))
    n_queries, n_keys = map(sum, lengths)
    inputs = heads(n_queries, n_keys, size, group, batch=1 if is_ragged else rng.choice((1, 2)), dtype=dtype)
    inputs = {name: x.transpose(1, 2).contiguous().transpose(1, 2) for name, x in inputs.items()}
    choices = {
        "causal": True,
        "window": (rng.choice((None, 30, 130)), rng.choice((None, 1))),
        "mask": (torch.rand(group, n_queries, n_keys) < 0.9).to(DEVICE).tril(100),
        "softcap": 2.0,
        "sinks": randn(group, dtype=torch.float32),
        "return_lse": True,
    }
    options = {name: value for name, value in choices.items() if rng.random() < 0.4}
    inputs |= {"sinks": options.pop("sinks")} if "sinks" in options else {}
    return judged(inputs, options | ({"cu_seqlens": tuple(offsets(*each) for each in lengths)} if is_ragged else {}))


def edge(name):
    """These share their compiled kernels."""
    torch.manual_seed(0)
    n_queries, n_keys = {"one tile": (64, 128), "ragged ends": (144, 208), "more tiles than stages": (400, 528)}.get(
        name, (272, 272)
    )
    inputs, mask = heads(n_queries, n_keys), torch.ones(n_queries, n_keys, dtype=torch.bool, device=DEVICE)
    if name == "no visible tile":
        mask[128:256] = mask[:, 128:256] = False
    elif name == "nothing visible":
        mask[:] = False
    elif name == "very low scores":  # a key past the end, whose score is 0, would outweigh them all
        inputs["q"][..., 0], inputs["k"][..., 0] = -100, 16
    return judged(inputs, {"mask": mask})


def finite_tokens_beside_a_nan():
    inputs = {name: x.requires_grad_() for name, x in heads(300, 300).items()}
    with running() as work:
        spoilt = [x.index_fill(2, torch.arange(100, 170, device=DEVICE), torch.nan) for x in inputs.values()]
        out = tf.attention(*spoilt, cu_seqlens=offsets(100, 70, 130))
        results = torch.stack((out, *torch.autograd.grad(out, spoilt, out)))
    return results.isfinite().all(4).all(0)[0, 0].tolist(), set(work.launches)


def products(how):
    """Tensor FLOPs, in products of the whole 512 × 512 scores."""
    q, k, v = (x.cpu().requires_grad_() for x in heads(512, 512).values())
    documents = torch.arange(512) // 128
    options = {
        "dense": {},
        "mask": {"mask": documents[:, None] == documents},
        "ragged": {"cu_seqlens": offsets(*[128] * 4).cpu()},
    }
    with run_on("sm_90") as launches:
        tf.attention(q, k, v, **options[how]).backward(q.detach())
    return sum(launch.tensor_flops for launch in launches) / (2 * 512 * 512 * 64)


def selected(how):
    """The kernels that multiply."""
    q = torch.empty(1, 2, 272, 64, dtype=torch.float32 if how == "float32" else torch.bfloat16, requires_grad=True)
    options = {"deterministic": {"deterministic": True}, "additive mask": {"bias": torch.zeros(272)}}.get(how, {})
    torch.use_deterministic_algorithms(how == "torch's switch")
    with (
        compile_for("sm_86" if how == "another GPU" else "sm_90"),
        patch.dict(os.environ, {"TRITONFORMER_HOPPER": "0"} if how == "our switch" else {}),
        patch.object(triton, "__version__", "4.0.0" if how == "an unknown Triton" else triton.__version__),
        patch.object(triton.runtime.jit.JITFunction, "run"),
        watch() as work,
    ):
        if how == "flash-attn's switch":
            flash_attn.flash_attn_func(*[q.transpose(1, 2)] * 3, deterministic=True).sum().backward()
        else:
            tf.attention(q, q, q, **options).sum().backward()
    torch.use_deterministic_algorithms(False)
    return {name.removeprefix("attention_") for name in work.launches if "block" not in name} - {"delta", "hopper_dq"}


def repeats_when_deterministic():
    inputs = [x.requires_grad_() for x in heads(144, 528).values()]
    with running():
        out = tf.attention(*inputs, deterministic=True)
        first, second = (torch.autograd.grad(out, inputs, out, retain_graph=True) for _ in range(2))
    return all(map(torch.equal, first, second))

import os

import torch

import tritonformer
from benchmarks.offline.torch_work import TorchWork
from benchmarks.offline.work import watch
from tritonformer import accuracy, reference

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" or os.environ.get("SIMULATE") else "cuda"
DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def randn(*shape, dtype=torch.float32, scale=1.0):
    """Tests draw on the CPU, so that a GPU is given the inputs that have passed without one."""
    return (torch.randn(shape) * scale).to(DEVICE, dtype)


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def arange(*bounds):
    return torch.arange(*bounds, device=DEVICE)


def heads(n_queries, n_keys, *, batch=1, n_heads=2, kv_heads=None, size=16, v_size=None, dtype=torch.float32):
    return {
        "q": randn(batch, n_heads, n_queries, size, dtype=dtype),
        "k": randn(batch, kv_heads or n_heads, n_keys, size, dtype=dtype),
        "v": randn(batch, kv_heads or n_heads, n_keys, v_size or size, dtype=dtype),
    }


def leaves(tensors):
    return {name: value.detach().clone().requires_grad_() for name, value in tensors.items()}


def assert_accurate(op, twin, inputs, options=None, noise=None, **rule):
    with watch() as work:
        results = accuracy.run_with_standards(op, twin, inputs, options, noise, **rule)
    verdicts = {name: standard.judge(result) for name, (result, standard) in results.items()}
    assert not {name: verdict for name, verdict in verdicts.items() if not verdict.passed}
    assert work.launches, "no kernel ran"
    return results


def assert_attention(inputs, exact_dtype=torch.float64, **options):
    return assert_accurate(tritonformer.attention, reference.attention, inputs, options, exact_dtype=exact_dtype)


def unnoticed_faults(results):
    """The results that would still pass if they were 3% too large, or zero."""
    faults = ((name, factor) for name in results for factor in (1.03, 0))
    return [(name, factor) for name, factor in faults if results[name][1].judge(results[name][0] * factor).passed]


def environment_without_interpreter():
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}


class forbid_host_reads(TorchWork):
    """On the CPU too, fails at any op for which a GPU's host would have to wait."""

    READS = ("_local_scalar_dense", "item", "nonzero", "is_nonzero", "equal", "masked_select", "_unique2")

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.overloadpacket.__name__ not in self.READS, f"{op} reads from the device"
        return super().__torch_dispatch__(op, types, args, kwargs)


def tiny(stack, **fields):
    sizes = {"vocab_size": 50, "width": 32, "n_layers": 1, "n_heads": 2, "ffn_width": 64, "context": 64}
    model = stack(tritonformer.Config(**sizes | fields))
    return randomized(model).to(DEVICE).eval()


@torch.no_grad()
def randomized(model):
    """Fresh models have zero biases, unit gains and nearly uniform attention, which would hide mistakes."""
    for parameter in model.parameters():
        parameter.add_(torch.randn(parameter.shape).to(parameter) * 0.15)
    return model


def padded_batch(lengths, side="right", vocab_size=50):
    longest = max(lengths)
    ids = torch.randint(3, vocab_size, (len(lengths), longest)).to(DEVICE)
    mask = arange(longest) < tensor(lengths)[:, None]
    return ids, (mask.flip(1) if side == "left" else mask).long()


def assert_close(actual, expected):
    """For whole models in float32, where rounding has passed through several layers."""
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import DTYPES, assert_accurate, randn
from tritonformer import reference
from tritonformer.ops.gating import gated_activation


@settings(max_examples=20)
@given(rng=st.randoms(use_true_random=True))
def test_any_shape_layout_and_activation(rng):
    torch.manual_seed(rng.getrandbits(32))
    shape, dtype = (rng.randint(2, 9), rng.randint(1, 4), rng.choice((8, 70, 256, 300))), rng.choice(DTYPES)
    inputs = {name: randn(*shape, dtype=dtype, scale=3) for name in ("gate_up", "up")[: rng.randint(1, 2)]}
    inputs = {name: value.mT.contiguous().mT if rng.random() < 0.3 else value for name, value in inputs.items()}
    options = {"activation": rng.choice(list(reference.ACTIVATIONS))} | ({} if "up" in inputs else {"up": None})
    assert_accurate(gated_activation, reference.gated_activation, inputs, options)


def test_no_rows():
    gate = randn(0, 3, 8).requires_grad_()
    gated_activation(gate, None, "silu").sum().backward()
    assert gate.grad.shape == gate.shape

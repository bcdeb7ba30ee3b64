import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tritonformer
from tests.support import DEVICE, DTYPES, assert_accurate, leaves, randn
from tritonformer import layer_norm, reference

both_norms = pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])


def assert_norm(name, inputs, **options):
    assert_accurate(getattr(tritonformer, name), getattr(reference, name), inputs, options)


def with_parameters(name, x, dtype=None):
    names = ("weight", "bias") if name == "layer_norm" else ("weight",)
    return {"x": x} | {parameter: randn(x.shape[-1], dtype=dtype or x.dtype) for parameter in names}


@both_norms
@settings(max_examples=20)
@given(rng=st.randoms(use_true_random=True))
def test_any_shape_strides_and_mix_of_precisions(name, rng):
    torch.manual_seed(rng.getrandbits(32))
    dtype, shape = rng.choice(DTYPES), (*rng.choice([(), (7,), (3, 6)]), rng.randint(3, 900))
    x = rng.choice([randn(*shape, dtype=dtype), randn(*shape, 2, dtype=dtype)[..., 1]])
    inputs = {
        key: value
        for key, value in with_parameters(name, x, rng.choice((dtype, torch.float32))).items()
        if key == "x" or rng.random() < 0.7
    }
    if rng.random() < 0.5:
        inputs["residual"] = randn(*shape, dtype=rng.choice((dtype, torch.float32)))
    assert_norm(name, inputs, out_dtype=rng.choice((None, torch.float32)))


@both_norms
@pytest.mark.parametrize("width", [1, 768, 4097])
def test_widths(name, dtype, width):
    assert_norm(name, with_parameters(name, randn(3, width, dtype=dtype)) | {"residual": randn(3, width)})


@pytest.mark.parametrize("op", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("width", [8193, 20000])
def test_programs_share_a_wide_row_in_the_backward_pass(dtype, op, width):
    assert_norm(op, with_parameters(op, randn(3, width, dtype=dtype) + 1) | {"residual": randn(3, width)})


def test_the_widest_row():
    assert_norm("layer_norm", with_parameters("layer_norm", randn(2, 65536, dtype=torch.bfloat16)))


def test_more_rows_than_programs():
    assert_norm("layer_norm", with_parameters("layer_norm", randn(140, 4100)))


@both_norms
def test_rows_far_from_zero(name, dtype):
    assert_norm(name, with_parameters(name, (randn(8, 300) + 2000).to(dtype)))


def test_a_float32_residual_keeps_the_sum_in_float32():
    x, residual = randn(4, 32, dtype=torch.bfloat16), randn(4, 32)
    normed, summed = layer_norm(x, residual=residual)
    assert normed.dtype == torch.bfloat16 and torch.equal(summed, x + residual)


@pytest.mark.parametrize("output", [0, 1])
@pytest.mark.parametrize("trained", ["x", "residual", "weight", "bias"])
def test_one_gradient_from_one_output(trained, output):
    def picked(op):
        return lambda **inputs: op(**inputs)[output] + 0 * inputs[trained].sum()

    inputs = with_parameters("layer_norm", randn(5, 40)) | {"residual": randn(5, 40)}
    assert_accurate(picked(layer_norm), picked(reference.layer_norm), inputs, frozen=set(inputs) - {trained})


def test_offsets_past_32_bits():
    torch.use_deterministic_algorithms(False)  # it would touch every page
    storage = torch.empty(2**31 + 64, dtype=torch.float16, device=DEVICE)
    for strides in ((2**30, 1), (1, 2**30)):
        assert_norm("layer_norm", with_parameters("layer_norm", storage.as_strided((3, 3), strides).copy_(randn(3, 3))))


@pytest.mark.parametrize("shape", [(0, 8), (2, 0, 8), (3, 0)])
def test_empty_inputs(shape):
    inputs = leaves(with_parameters("layer_norm", randn(*shape)))
    out = layer_norm(**inputs)
    out.sum().backward()
    assert out.shape == shape and not any(value.grad.any() for value in inputs.values())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": randn(2, 8).long()}, TypeError, "x must have dtype float"),
        ({"x": randn()}, ValueError, "scalar"),
        ({"weight": randn(7)}, ValueError, r"weight must have shape \(8,\)"),
        ({"residual": randn(8)}, ValueError, "residual must have shape"),
        ({"out_dtype": torch.int32}, TypeError, "out_dtype"),
        ({"x": randn(1, 65537)}, RuntimeError, "at most 65536"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        layer_norm(**{"x": randn(2, 8)} | change)

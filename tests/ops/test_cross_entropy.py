import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import DEVICE, DTYPES, assert_accurate, leaves, randn, tensor
from tritonformer import accuracy, linear_cross_entropy, reference
from tritonformer.kernels.cross_entropy import LossOptions, cross_entropy_rows
from tritonformer.kernels.interpreter import brisk_interpreter
from tritonformer.ops.cross_entropy import REDUCTIONS

OPTIONS = {"label_smoothing": 0.2, "softcap": 1.5, "logit_scale": -0.6, "z_loss": 0.05}


def problem(tokens, n_classes, width=24, dtype=torch.float32):
    inputs = {"hidden": randn(*tokens, width, dtype=dtype), "weight": randn(n_classes, width, dtype=dtype, scale=0.3)}
    return inputs, torch.randint(n_classes, tokens).to(DEVICE)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_over_several_chunks(work, dtype, reduction):
    inputs, target = problem((2, 70), 203, dtype=dtype)
    target[0, ::3] = -100
    inputs["bias"] = randn(203, dtype=dtype)
    assert_accurate(
        linear_cross_entropy, reference.linear_cross_entropy, inputs, {"target": target, "reduction": reduction}
    )
    assert work.launches["cross_entropy_weight_gradient"] == 2


@settings(max_examples=20)
@given(rng=st.randoms(use_true_random=True))
def test_any_size_strides_and_options(rng):
    torch.manual_seed(rng.getrandbits(32))
    inputs, target = problem(
        (rng.randint(8, 30),), rng.choice((5, 64, 1000, 9001)), rng.randint(2, 70), rng.choice(DTYPES)
    )
    inputs = {name: value.T.contiguous().T if rng.random() < 0.3 else value for name, value in inputs.items()}
    options = {
        "target": target.to(rng.choice((torch.int32, torch.int64))),
        "ignore_index": int(target[0]),
        "reduction": rng.choice(REDUCTIONS),
    }
    options |= {name: value for name, value in OPTIONS.items() if rng.random() < 0.4}
    assert_accurate(linear_cross_entropy, reference.linear_cross_entropy, inputs, options)


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_against_its_definition(work, name):
    inputs, target = problem((9,), 70)
    target[3] = -100
    logits, kept = (inputs["hidden"] @ inputs["weight"].T)[target >= 0], target[target >= 0]
    expected = {
        "label_smoothing": F.cross_entropy(logits, kept, label_smoothing=0.2),
        "softcap": F.cross_entropy(1.5 * torch.tanh(logits / 1.5), kept),
        "logit_scale": F.cross_entropy(-0.6 * logits, kept),
        "z_loss": F.cross_entropy(logits, kept) + 0.05 * logits.logsumexp(1).square().mean(),
    }
    options = {"target": target, name: OPTIONS[name]}
    torch.testing.assert_close(linear_cross_entropy(**inputs, **options), expected[name])
    assert_accurate(linear_cross_entropy, reference.linear_cross_entropy, inputs, options)


def test_a_large_logit_scale_does_not_overflow_float16():
    inputs, target = problem((9,), 50, dtype=torch.float16)
    inputs["weight"] *= 0.01
    assert_accurate(
        linear_cross_entropy, reference.linear_cross_entropy, inputs, {"target": target, "logit_scale": 400}
    )


def test_weight_gradient_through_tma(monkeypatch):
    monkeypatch.setattr("tritonformer.kernels.cross_entropy.MIN_ROWS_FOR_TMA", 0)
    inputs, target = problem((140,), 203, dtype=torch.bfloat16)
    assert_accurate(linear_cross_entropy, reference.linear_cross_entropy, inputs, {"target": target})


def test_large_logits():
    inputs, target = problem((9,), 50)
    inputs["weight"] *= 300
    assert_accurate(linear_cross_entropy, reference.linear_cross_entropy, inputs, {"target": target})


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("n_tokens", [0, 6])
def test_no_label_counts(reduction, n_tokens):
    inputs, target = problem((n_tokens,), 11)
    results = []
    for op in (linear_cross_entropy, reference.linear_cross_entropy):
        trained = leaves(inputs)
        loss = op(**trained, target=torch.full_like(target, -100), reduction=reduction)
        results.append((loss, *torch.autograd.grad(loss.sum(), list(trained.values()))))
    torch.testing.assert_close(*results, equal_nan=True)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float16_with_loss_scaling_keeps_the_gradients_of_rare_classes(reduction):
    inputs, target = problem((64,), 20000, 16, torch.float16)
    inputs["weight"] *= 0.1
    gradients = []
    for op, dtype in (
        (linear_cross_entropy, torch.float16),
        (reference.linear_cross_entropy, torch.float64),
        (reference.linear_cross_entropy, torch.float32),
    ):
        trained = leaves({name: value.to(dtype) for name, value in inputs.items()})
        (op(**trained, target=target % 10, reduction=reduction).mean() * 65536).backward()
        gradients.append(trained["weight"].grad[10:])
    assert accuracy.Standard(torch.float16, *gradients[1:]).judge(gradients[0]).passed


@pytest.mark.interpreter  # on a GPU the assert would end the process, as torch's does
@pytest.mark.parametrize("label", [11, -1])
def test_a_label_out_of_range_is_an_error(label):
    inputs, target = problem((3,), 11)
    target[1] = label
    with pytest.raises(ValueError, match="out of range"):
        linear_cross_entropy(**inputs, target=target)


def test_the_kernel_reads_nothing_stray_while_that_error_is_on_its_way():
    logits, losses = randn(2, 16), randn(2)
    with brisk_interpreter():
        cross_entropy_rows[(2,)](losses, logits, tensor([10**9, -(10**9)]), None, LossOptions(), 16, 16, -100, 16)
    torch.testing.assert_close(losses, logits.logsumexp(1))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": randn(11, 5)}, ValueError, "weight must have shape"),
        ({"target": randn(3)}, TypeError, "target must have dtype integer"),
        ({"target": randn(4).long()}, ValueError, "target must have shape"),
        ({"reduction": "max"}, ValueError, "reduction must be one of"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be between"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"logit_scale": float("nan")}, ValueError, "logit_scale must be finite"),
        ({"logit_scale": randn(1)}, TypeError, "logit_scale must be a number"),
        ({"z_loss": -1}, ValueError, "z_loss must be positive"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    inputs, target = problem((3,), 11)
    with pytest.raises(error, match=message):
        linear_cross_entropy(**inputs | {"target": target} | change)

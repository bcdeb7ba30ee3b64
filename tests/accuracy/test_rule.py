"""The accuracy rule must be able to fail."""

import inspect
import sys
import textwrap

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tritonformer as tf
from tests.support import DTYPES, assert_attention, heads, randn, unnoticed_faults
from tritonformer import reference
from tritonformer.accuracy import Standard, compare


def standard_for(exact, dtype, **fields):
    exact = torch.as_tensor(exact, dtype=torch.float64)
    return Standard(dtype, exact, exact.float(), **fields)


@pytest.mark.parametrize(
    ("result", "passes"),
    [
        ([1.0, -torch.inf], True),
        ([1.00001, -torch.inf], False),
        ([torch.nan, -torch.inf], False),
        ([1.0, -1e38], False),
        ([[1.0, -torch.inf]], False),
    ],
)
def test_values_infinities_and_shapes(result, passes):
    assert standard_for([1.0, -torch.inf], torch.float32).judge(torch.tensor(result)).passed == passes


@settings(max_examples=50)
@given(dtype=st.sampled_from(DTYPES), size=st.integers(1, 500), exponent=st.integers(-8, 8))
def test_rounding_passes_and_three_percent_does_not(dtype, size, exponent):
    exact = (torch.randn(size, dtype=torch.float64) + 0.1) * 2.0**exponent
    verdicts = [standard_for(exact, dtype).judge((exact * factor).to(dtype)).passed for factor in (1, 1.03, 0.97, 0)]
    assert verdicts == [True, False, False, False]


def test_one_large_element_does_not_excuse_the_others():
    exact = torch.ones(10000).index_fill(0, torch.tensor(0), 50)
    assert not standard_for(exact, torch.bfloat16).judge(torch.where(exact == 1, 1.25, exact).bfloat16()).passed


def test_cancellation_excuses_only_the_elements_that_cancel():
    standard = standard_for([0.0, 1.0], torch.bfloat16, noise=torch.tensor([0.1, 0.0]))
    assert standard.judge(torch.tensor([0.09, 1.0]).bfloat16()).passed
    assert not standard.judge(torch.tensor([0.0, 1.03]).bfloat16()).passed


def test_the_log_sum_exp_is_held_to_float32():
    lse, standard = assert_attention(heads(40, 70, dtype=torch.bfloat16), return_lse=True)["output 1"]
    assert not standard.judge(lse + 1e-4).passed


def test_a_long_bfloat16_call_leaves_no_room_for_a_fault():
    inputs = heads(257, 300, n_heads=1, size=128, dtype=torch.bfloat16) | {"bias": randn(257, 300)}
    assert not unnoticed_faults(assert_attention(inputs))


@pytest.fixture
def mutate(monkeypatch, tmp_path):
    """Replaces text in a kernel or helper, in every module that has imported it."""

    def replace(path, old, new):
        module_name, name = f"tritonformer.kernels.{path}".split(":")
        module = __import__(module_name, fromlist=[name])
        original = getattr(module, name)
        source, file = textwrap.dedent(inspect.getsource(original.fn)), tmp_path / "mutant.py"
        assert old in source
        file.write_text(source.replace(old, new), encoding="utf-8")
        scope = {}
        exec(compile(file.read_text(encoding="utf-8"), str(file), "exec"), vars(module), scope)
        for other_name, other in list(sys.modules.items()):
            if other_name.startswith("tritonformer.kernels") and vars(other).get(name) is original:
                monkeypatch.setattr(other, name, scope[name])

    return replace


def call_of(op, dtype):
    def random(scale=1.0, **shapes):
        return {name: randn(*shape, dtype=dtype, scale=scale) for name, shape in shapes.items()}

    if op == "attention":
        return heads(70, 90, n_heads=1, size=64, dtype=dtype) | random(bias=(70, 90)), {"return_lse": True}
    if op == "layer_norm":
        return random(x=(9, 200), weight=(200,), bias=(200,)), {}
    if op == "feed_forward":
        return random(x=(20, 48)) | random(0.15, w_up=(96, 48), w_down=(48, 96)), {}
    return random(hidden=(20, 16)) | random(0.25, weight=(203, 16)), {"target": torch.randint(203, (20,))}


# The op, the function, its text before and after, and the results that this spoils.
MUTANTS = [
    ("attention", "attention.backward:attention_dq", "acc * attn.scale", "acc * attn.scale * 1.03", {"d_q"}),
    ("attention", "attention.backward:attention_dkdv", "d_keys * attn.scale", "d_keys * 0", {"d_k"}),
    ("attention", "attention.backward:attention_dkdv", "d_values))", "d_values * 1.03))", {"d_v"}),
    ("attention", "attention.scores:score_gradient", " - delta)", ")", {"d_q", "d_k", "d_bias"}),
    ("attention", "attention.softmax:finish_softmax", "natural, inside", "natural + 1e-3, inside", {"output 1"}),
    ("layer_norm", "norm:norm_backward", "d_values *= inverse", "d_values *= inverse * 1.03", {"d_x"}),
    (
        "feed_forward",
        "feed_forward:feed_forward_up",
        "ACTIVATION(up)[0] if",
        "ACTIVATION(up)[0] * 1.03 if",
        {"output 0"},
    ),
    ("feed_forward", "feed_forward:feed_forward_backward", "* slope)", "* slope * 1.03)", {"d_x", "d_w_up"}),
    ("linear_cross_entropy", "cross_entropy:cross_entropy_rows", "* LN2", "* LN2 * 1.05", {"output 0"}),
    ("linear_cross_entropy", "cross_entropy:cross_entropy_rows", "* scale", "* scale * 1.03", {"d_hidden", "d_weight"}),
]


@pytest.mark.interpreter
@pytest.mark.parametrize(("op", "function", "old", "new", "spoilt"), MUTANTS, ids=[each[3] for each in MUTANTS])
def test_a_mutated_kernel_fails_just_where_it_is_wrong(mutate, dtype, op, function, old, new, spoilt):
    mutate(function, old, new)
    verdicts = compare(getattr(tf, op), getattr(reference, op), *call_of(op, dtype))
    assert {name for name, verdict in verdicts.items() if not verdict.passed} == spoilt

import subprocess
import sys

import pytest
import torch

import tritonformer as tf
from tests.support import DEVICE, assert_accurate, environment_without_interpreter, heads, randn
from tritonformer import reference


@pytest.mark.parametrize(
    ("inputs", "reason"), [(heads(3, 3, dtype=torch.float64), "float64"), (heads(3, 3, size=257), "256")]
)
def test_what_the_kernels_cannot_take_goes_to_the_reference_or_is_an_error(work, inputs, reason):
    with tf.backend("auto"):
        assert torch.equal(tf.attention(**inputs), reference.attention(**inputs))
    assert not work.launches
    with pytest.raises(RuntimeError, match=reason):
        tf.attention(**inputs)


def test_backends_nest_and_are_restored_after_an_error(work):
    with pytest.raises(KeyError), tf.backend("reference"):
        tf.rms_norm(randn(2, 8))
        assert not work.launches
        raise KeyError
    tf.rms_norm(randn(2, 8))
    assert work.launches == {"norm_forward": 1}


def test_blocks_that_threads_leave_out_of_order_leave_nothing_behind(work):
    first, second = tf.backend("reference"), tf.backend("reference")
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    tf.rms_norm(randn(2, 8))
    assert not work.launches
    second.__exit__(None, None, None)
    tf.rms_norm(randn(2, 8))
    assert work.launches


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_the_ops_name_nested_tensors(layout):
    x = torch.nested.nested_tensor([randn(3, 2, 8), randn(5, 2, 8)], layout=layout)
    for call in (
        lambda: tf.attention(x, x, x),
        lambda: tf.layer_norm(x),
        lambda: tf.feed_forward(x, randn(8, 8), randn(8, 8)),
    ):
        with pytest.raises(TypeError, match="is a nested tensor"):
            call()


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="auto, triton, reference"), tf.backend("cuda"):
        pass


def test_meta_tensors_give_shapes():
    with tf.backend("auto"), torch.autocast(DEVICE):
        out = tf.attention(**{name: value.to("meta") for name, value in heads(3, 5, v_size=8).items()})
    assert out.shape == (1, 2, 3, 8)


def test_triton_is_imported_only_when_a_kernel_is_needed():
    program = """
import os, sys, torch, tritonformer as tf
x = torch.ones(2, 8)
tf.layer_norm(x)
assert "triton" not in sys.modules and "transformers" not in sys.modules
with tf.backend("triton"):
    try:
        tf.layer_norm(x)
    except RuntimeError as error:
        print(error)
    os.environ["TRITON_INTERPRET"] = "1"
    print(tf.rms_norm(x).sum().round().item())
"""
    output = subprocess.check_output([sys.executable, "-c", program], env=environment_without_interpreter(), text=True)
    assert "set TRITON_INTERPRET=1" in output and "16.0" in output


@pytest.mark.parametrize("name", ["attention", "layer_norm", "rms_norm", "feed_forward", "linear_cross_entropy"])
def test_each_op_has_the_signature_of_its_twin(name):
    from inspect import signature

    assert signature(getattr(tf, name)).parameters == signature(getattr(reference, name)).parameters


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_current():
    inputs = {name: value.to("cuda:1") for name, value in heads(40, 40).items()}
    assert_accurate(tf.attention, reference.attention, inputs)

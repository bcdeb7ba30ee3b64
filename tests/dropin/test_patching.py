import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

import tritonformer as tf
from tests.dropin.families import attention_calls
from tests.support import assert_close, heads, randn

TORCHS = F.scaled_dot_product_attention


def users_code(q, k, v):
    return F.scaled_dot_product_attention(query=q, key=k, value=v, is_causal=True, scale=0.3)


def test_calls_are_routed_for_the_length_of_a_block(work):
    inputs = heads(20, 20)
    expected = users_code(**inputs)
    with pytest.raises(KeyError), tf.patch_sdpa():
        assert_close(users_code(**inputs), expected)
        assert_close(torch.compile(users_code, fullgraph=True, backend="aot_eager")(**inputs), expected)
        raise KeyError
    assert F.scaled_dot_product_attention is TORCHS and attention_calls(work) == 2


def test_patches_are_undone_in_any_order():
    first, second = tf.patch_sdpa(), tf.patch_sdpa()
    first.undo()
    first.undo()
    assert F.scaled_dot_product_attention is not TORCHS
    second.undo()
    assert F.scaled_dot_product_attention is TORCHS


def test_torchs_own_modules_are_routed_too(work):
    layer, x = torch.nn.MultiheadAttention(16, 2).to(randn(1)), randn(5, 2, 16)
    expected = layer(x, x, x, need_weights=False)[0]
    with tf.patch_sdpa():
        assert_close(layer(x, x, x, need_weights=False)[0], expected)
    assert attention_calls(work) == 1


def test_what_the_kernels_cannot_take_stays_with_torch(work, monkeypatch):
    q, k, v = heads(3, 5, dtype=torch.float64).values()
    expected = users_code(q, k, v), TORCHS(q, k, v, causal_lower_right(3, 5))
    with tf.backend("auto"), tf.patch_sdpa():
        assert_close(F.scaled_dot_product_attention(q, k, v, causal_lower_right(3, 5)), expected[1])
        monkeypatch.setattr("tritonformer.dropin.sdpa.general_attention", None)
        assert torch.equal(users_code(q, k, v), expected[0])
    assert not work.launches

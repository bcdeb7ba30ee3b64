import gc
import weakref

import pytest
import torch

import tritonformer as tf
from tests.support import DEVICE, arange, assert_attention, assert_close, heads, leaves, randn
from tritonformer import reference


def documents(size=128):
    return arange(280)[:, None] // size == arange(280) // size


def sortings(work):
    return work.launches["attention_block_states"], work.launches["attention_block_lists"]


def train(call):
    call(*leaves(heads(280, 280, n_heads=1, dtype=torch.float16)).values()).sum().backward()


@pytest.mark.parametrize("additive", [False, True])
def test_the_backward_pass_reuses_the_forwards_sorting(work, additive):
    train(lambda *qkv: tf.scaled_dot_product_attention(*qkv, documents().float().log() if additive else documents()))
    assert sortings(work) == (1, 2)  # the lists by query, and those by key


def test_a_prepared_mask_is_sorted_once_for_all_layers_and_both_passes(work):
    mask = tf.prepare_mask(documents())
    assert sortings(work) == (1, 0)
    train(lambda *qkv: tf.attention(*qkv, mask=mask))
    train(lambda *qkv: tf.attention(*qkv, mask=mask[None].expand(1, 1, -1, -1), softcap=3.0))
    train(lambda *qkv: tf.scaled_dot_product_attention(*qkv, mask))
    assert sortings(work) == (1, 2)


def test_an_additive_one_lists_its_blocks_by_key_in_each_backward_pass(work):
    bias = tf.prepare_mask(~documents() * -1e9)
    for _ in range(2):
        train(lambda *qkv: tf.attention(*qkv, bias=bias))
    assert sortings(work) == (1, 3)


@pytest.mark.parametrize("additive", [False, True])
def test_it_goes_into_multihead_attention(work, additive):
    blocked = documents().float().log() if additive else ~documents()
    ours, torchs, x = (
        tf.MultiheadAttention(8, 1).to(DEVICE),
        torch.nn.MultiheadAttention(8, 1).to(DEVICE),
        randn(280, 8),
    )
    torchs.load_state_dict(ours.state_dict())
    mask, counts = tf.prepare_mask(blocked), []
    for _ in range(2):
        assert_close(*(module(x, x, x, attn_mask=mask, need_weights=False)[0] for module in (ours, torchs)))
        counts.append(sortings(work))
    assert counts[0] == counts[1]


def test_one_prepared_mask_under_different_options_and_views():
    mask = tf.prepare_mask(documents(100) & (arange(280) < 256))
    inputs = heads(280, 280, kv_heads=1, dtype=torch.float16)
    for options in ({"causal": True}, {}, {"window": (5, None)}, {"cache_lengths": arange(1) + 130}):
        assert_attention(inputs, mask=mask, **options)
    assert_attention(inputs, mask=mask.T)
    assert_attention(inputs, mask=mask[:1])


@pytest.mark.parametrize("inference", [False, True])
def test_a_mask_that_changes_is_sorted_again(work, inference):
    inputs = heads(280, 280, n_heads=1)
    with torch.inference_mode(inference):
        mask = tf.prepare_mask(documents())
        for _ in range(2):
            tf.attention(**inputs, mask=mask)
        assert sortings(work) == (1, 1)
        mask[:5] = True
        assert_close(tf.attention(**inputs, mask=mask), reference.attention(**inputs, mask=mask))
    train(lambda *qkv: tf.attention(*qkv, mask=mask))


def test_a_trace_does_not_keep_the_mask_that_it_was_made_with():
    inputs = heads(280, 280, n_heads=1)
    attend = torch.compile(
        lambda mask: tf.attention(**inputs, mask=tf.prepare_mask(mask)), fullgraph=True, backend="aot_eager"
    )
    for mask in (tf.prepare_mask(documents()), tf.prepare_mask(~documents())):
        assert_close(attend(mask), reference.attention(**inputs, mask=mask))


def test_a_prepared_bias_keeps_its_gradient():
    bias = randn(280, 280).requires_grad_()
    train(lambda *qkv: tf.attention(*qkv, bias=tf.prepare_mask(bias)))
    assert bias.grad.any()


def test_what_is_kept_goes_with_the_mask():
    mask = tf.prepare_mask(documents())
    train(lambda *qkv, mask=mask: tf.attention(*qkv, mask=mask))
    storage = weakref.ref(mask.untyped_storage())
    del mask
    gc.collect()
    assert storage() is None


def test_what_is_no_mask_is_refused():
    with pytest.raises(TypeError, match=r"mask must have dtype torch\.bool or a floating-point one"):
        tf.prepare_mask(arange(4))

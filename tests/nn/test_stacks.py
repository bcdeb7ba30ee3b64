import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tritonformer as tf
from tests.support import DEVICE, arange, assert_close, forbid_host_reads, padded_batch, randn, tensor, tiny
from tritonformer.nn.config import CHOICES
from tritonformer.nn.positions import alibi_slopes, rotary_cos_sin, sinusoids

every_position_scheme = pytest.mark.parametrize("positions", CHOICES["positions"])


def test_a_published_worked_example(work):
    """From TechByteByByte, "The Complete Transformer Architecture"."""
    config = tf.Config(
        width=4,
        n_layers=4,
        n_heads=1,
        ffn_width=8,
        activation="relu",
        pre_norm=False,
        positions="none",
        attention_bias=False,
        ffn_bias=False,
        norm_gain=False,
        norm_eps=1e-12,
    )
    model = tf.Encoder(config)
    for number, block in enumerate(model.trunk.blocks):
        draw = np.random.RandomState(number).randn
        q, k, v, out, up, down = (torch.tensor(draw(*shape).T * 0.3) for shape in [(4, 4)] * 4 + [(4, 8), (8, 4)])
        names = ("attention.qkv", "attention.out", "ffn.up", "ffn.down")
        block.load_state_dict(
            {
                f"{name}.weight": weight
                for name, weight in zip(names, (torch.cat((q, k, v)), out, up, down), strict=True)
            }
        )

    x = tensor([[[0.875, -0.143, -0.242, -1.327], [-0.004, -0.16, -0.268, 0.158], [0.211, -0.533, -0.443, -0.238]]])
    output = model.to(DEVICE)(inputs_embeds=x, output_hidden_states=True)
    first_rows = [
        [1.3351, 0.3104, -0.2035, -1.4421],
        [1.504, -0.0214, -0.1764, -1.3063],
        [1.4173, 0.2106, -0.2563, -1.3716],
        [1.7005, -0.2631, -0.7731, -0.6643],
    ]
    last = [[1.7005, -0.2631, -0.7731, -0.6643], [0.8505, -1.1593, -0.8165, 1.1252], [1.7062, -0.8404, -0.496, -0.3697]]
    torch.testing.assert_close(torch.stack(output.hidden_states[1:])[:, 0, 0], tensor(first_rows), rtol=0, atol=5.1e-5)
    torch.testing.assert_close(output.last_hidden_state[0], tensor(last), rtol=0, atol=5.1e-5)
    assert work.launches == {"attention_decode": 4, "feed_forward_up": 4, "norm_forward": 8}


@every_position_scheme
@pytest.mark.parametrize("stack", [tf.Encoder, tf.Decoder])
def test_each_row_of_a_padded_batch_is_as_if_alone(stack, positions):
    model = tiny(stack, positions=positions, window=4, n_kv_heads=1)
    mask = tensor([[1] * 7, [0, 0, 0, 0, 0, 1, 1], [1, 1, 0, 1, 0, 0, 0], [0] * 7]).bool()
    ids = padded_batch([7] * 4)[0].masked_fill(~mask, -1)
    packed, in_rows = (model(ids, mask, output_attentions=keep_rows) for keep_rows in (False, True))
    assert_close(in_rows.last_hidden_state, packed.last_hidden_state)
    assert not packed.last_hidden_state[~mask].any()
    for row, real in enumerate(mask[:3]):
        with tf.backend("reference"):
            alone = model(ids[row, real][None], output_attentions=True)
        assert_close(packed.last_hidden_state[row, real], alone.last_hidden_state[0])
        assert_close(in_rows.attentions[0][row][:, real][:, :, real], alone.attentions[0][0])


@pytest.mark.parametrize("positions", ["learned", "rotary"])
def test_packed_documents_are_as_if_alone(positions):
    model, ids = tiny(tf.Decoder, positions=positions, context=6), padded_batch([9])[0]
    output = model(ids, segment_ids=tensor([[4] * 6 + [2] * 3]), labels=ids)
    first, second = (model(part, labels=part) for part in ids.split((6, 3), dim=1))
    assert_close(output.last_hidden_state, torch.cat((first.last_hidden_state, second.last_hidden_state), 1))
    assert_close(output.loss, (5 * first.loss + 2 * second.loss) / 7)


@pytest.mark.parametrize("keep_rows", [False, True])
@pytest.mark.parametrize(("source_lengths", "target_lengths"), [((5, 2), (4, 4)), ((5, 5), (1, 4)), ((2, 5), (4, 3))])
def test_encoder_decoder_with_padding_on_either_side(source_lengths, target_lengths, keep_rows):
    model = tiny(tf.EncoderDecoder, positions="t5", pre_norm=False)
    (source, source_mask), (target, target_mask) = padded_batch(source_lengths, "left"), padded_batch(target_lengths)
    logits = model(source, source_mask, target, target_mask, output_attentions=keep_rows).logits
    for row in range(2):
        with tf.backend("reference"):
            alone = model(source[row, source_mask[row] > 0][None], None, target[row, target_mask[row] > 0][None])
        assert_close(logits[row, target_mask[row] > 0], alone.logits[0])


def test_the_window_counts_the_token_itself():
    weights = tiny(tf.Decoder, window=3)(padded_batch([6])[0], output_attentions=True).attentions[0]
    assert (weights[0, 0] > 0).sum(1).tolist() == [1, 2, 3, 3, 3, 3]


def test_position_tables():
    assert_close(
        sinusoids(tensor([2]), 4)[0], torch.stack([f(tensor(a)) for a in (2.0, 0.02) for f in (torch.sin, torch.cos)])
    )
    assert_close(alibi_slopes(6, DEVICE), 2 ** -tensor([2.0, 4, 6, 8, 1, 3]))
    bias = tiny(tf.Encoder, positions="alibi").trunk.positions.relative_bias(2, 3, DEVICE)
    assert_close(bias, -tensor([[2**-4], [2**-8]]) * tensor([2, 1, 0, 1]))


def test_positions_stay_exact_in_a_half_precision_model():
    model, far = tiny(tf.Decoder, positions="rotary", context=None), tensor([[5001]])
    assert torch.equal(model.bfloat16().trunk.positions.cos_sin(far), rotary_cos_sin(far, model.config))
    assert not list(model.buffers())


@pytest.mark.parametrize(
    ("pooling", "pick"),
    [("mean", lambda rows: rows.mean(0)), ("first", lambda rows: rows[0]), ("last", lambda rows: rows[-1])],
)
@pytest.mark.parametrize("side", ["left", "right"])
def test_pooling_uses_the_real_tokens(pooling, pick, side):
    ids, mask = padded_batch((5, 3), side)
    output = tiny(tf.Encoder, head="embedding", pooling=pooling, normalize_embedding=True)(ids, mask)
    assert_close(output.embedding[1], F.normalize(pick(output.last_hidden_state[1, mask[1] > 0]), dim=0))


@pytest.mark.parametrize("module", ["trunk.blocks.0.ffn.gate", "head.projection"])
def test_a_wrapped_linear_is_called_not_fused(module):
    model, ids = tiny(tf.Decoder, gated=True, tie_embeddings=False, ffn_bias=False), padded_batch([6])[0]
    handle = model.get_submodule(module).register_forward_hook(lambda _, inputs, output: 2 * output)
    hooked = model(ids, labels=ids).loss
    handle.remove()
    model.get_submodule(module).weight.data *= 2
    assert_close(hooked, model(ids, labels=ids).loss)


@pytest.mark.parametrize("stack", [tf.Decoder, tf.EncoderDecoder])
def test_a_padded_batch_compiles_whole(work, stack):
    model = tiny(stack, positions="rotary" if stack is tf.Decoder else "t5").train()
    ids, mask = padded_batch((9, 4), "left")
    results = []
    for run in (torch.compile(model, fullgraph=True, backend="aot_eager"), model):
        loss = run(ids, mask, labels=ids).loss
        assert work.launches["cross_entropy_rows"]
        results.append((loss, torch.autograd.grad(loss, list(model.parameters()))))
    assert_close(*results)


@pytest.mark.parametrize("has_documents", [False, True])
def test_an_unpadded_batch_is_never_read_on_the_host_while_it_is_traced(work, has_documents):
    model, ids = tiny(tf.Decoder), padded_batch((5, 5))[0]
    inputs = {"segment_ids": ids // 25 if has_documents else None, "labels": ids}
    with forbid_host_reads():
        loss = model(ids, **inputs).loss
        loss.backward()
    assert work.launches
    assert_close(loss, model(ids, **inputs).loss)


@pytest.mark.parametrize("positions", ["learned", "t5"])
@pytest.mark.parametrize("stack", [tf.Encoder, tf.Decoder, tf.EncoderDecoder])
def test_a_nan_stays_in_its_row_of_a_padded_batch(work, always_long, stack, positions):
    model, x, mask = tiny(stack, positions=positions), randn(4, 8, 32), arange(32).view(4, 8) != 31
    x[0, 0, 0] = torch.nan
    decoder_inputs = {"decoder_inputs_embeds": randn(4, 5, 32)} if stack is tf.EncoderDecoder else {}
    hidden = model(inputs_embeds=x, attention_mask=mask, **decoder_inputs).last_hidden_state
    assert hidden[0].isnan().all() and hidden[1:].isfinite().all()
    assert work.launches["attention_decode"] and not work.launches["attention_block_lists"]


def test_a_nan_stays_in_its_document(work, always_long):
    x, documents = randn(2, 40, 32), arange(80).view(2, 40) // 25
    x[0, 30, 0] = torch.nan
    hidden = tiny(tf.Encoder)(inputs_embeds=x, segment_ids=documents).last_hidden_state
    assert torch.equal(hidden.isnan().any(2).nonzero()[:, 1], arange(25, 40))
    assert work.launches["attention_forward"] and not work.launches["attention_block_lists"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, ValueError, "exactly one of input_ids and inputs_embeds"),
        ({"input_ids": arange(3)}, ValueError, r"\[batch, length\]"),
        ({"input_ids": randn(1, 3)}, TypeError, "input_ids must have dtype integer"),
        ({"input_ids": arange(0)[None]}, ValueError, "empty"),
        ({"input_ids": arange(65)[None] % 9}, ValueError, "65 tokens, but the model's context is 64"),
        ({"inputs_embeds": randn(1, 3, 5)}, ValueError, r"\[batch, length, 32\]"),
        (
            {"input_ids": arange(3)[None], "attention_mask": arange(4)[None]},
            ValueError,
            "attention_mask must have shape",
        ),
        ({"input_ids": arange(3)[None], "token_type_ids": arange(3)[None]}, ValueError, "no token types"),
        pytest.param(
            {"input_ids": tensor([[50]])}, ValueError, "token id is out of range", marks=pytest.mark.interpreter
        ),
        pytest.param(
            {"input_ids": tensor([[1]]), "position_ids": tensor([[64]])},
            ValueError,
            "context of 64",
            marks=pytest.mark.interpreter,
        ),
    ],
)
def test_bad_inputs_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        tiny(tf.Decoder)(**arguments)


@pytest.mark.parametrize(
    "fields",
    [
        {"n_heads": 3},
        {"n_kv_heads": 3},
        {"n_layers": 0},
        {"width": 32.0},
        {"positions": "spiral"},
        {"dropout": 2},
        {"context": None},
        {"head": "next_token"},
    ],
)
def test_bad_configs_are_named(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        tiny(tf.Encoder, **fields)


def test_a_model_built_on_the_meta_device_initialises_like_any_other():
    with torch.device("meta"):
        model = tf.Decoder(tf.Config(vocab_size=50, width=32, n_layers=1, n_heads=2))
    model.to_empty(device=DEVICE).reset_parameters()
    assert model.head.projection.weight is model.embedding.weight
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert all((module.weight == 1).all() for module in model.modules() if isinstance(module, nn.LayerNorm))


def test_a_gate_that_is_tied_to_its_up_projection():
    ffn, x = tiny(tf.Decoder, gated=True, activation="silu").trunk.blocks[0].ffn, torch.randn(3, 32).to(DEVICE)
    ffn.gate = ffn.up
    assert_close(ffn(x), ffn.down(torch.nn.functional.silu(ffn.up(x)) * ffn.up(x)))

import copy

import pytest
import torch
import transformers
from torch import nn

import tritonformer as tf
from tests.dropin.families import GROUPED, SIZES, TOKENS, attention_calls
from tests.support import DEVICE, assert_close, heads, padded_batch, randn, randomized, tensor
from tritonformer import reference
from tritonformer.dropin.huggingface.backend import attention_forward

tf.huggingface.register()

WHISPER = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
}
# The class, its config, and the calls of attention in a forward pass.
MODELS = {
    "gpt2": ("GPT2LMHeadModel", TOKENS | {"n_embd": 32, "n_layer": 1, "n_head": 2}, 1),
    "bert": ("BertForMaskedLM", SIZES | TOKENS, 1),
    "t5": (
        "T5ForConditionalGeneration",
        TOKENS | {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
        3,
    ),
    "llama": ("LlamaForCausalLM", GROUPED, 1),
    "gemma2": (
        "Gemma2ForCausalLM",
        GROUPED
        | {"num_hidden_layers": 2, "sliding_window": 3, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
        2,
    ),
    "gpt_oss": (
        "GptOssForCausalLM",
        GROUPED | {"num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 3},
        1,
    ),
    "vit": ("ViTForImageClassification", SIZES | {"image_size": 20, "patch_size": 4}, 1),
    "whisper": (
        "WhisperForConditionalGeneration",
        TOKENS
        | WHISPER
        | {
            "d_model": 32,
            "num_mel_bins": 4,
            "max_source_positions": 20,
            "decoder_start_token_id": 1,
            "begin_suppress_tokens": None,
        },
        3,
    ),
}


def twins(architecture, fields):
    kind = getattr(transformers, architecture)
    config = kind.config_class(**fields)
    ours, eager = (
        kind._from_config(copy.deepcopy(config), attn_implementation=name).to(DEVICE).eval()
        for name in ("tritonformer", "eager")
    )
    ours.load_state_dict(randomized(eager).state_dict())
    return ours, eager


def inputs_for(name, lengths):
    ids, mask = padded_batch(lengths, "left")
    if name == "vit":
        return {"pixel_values": randn(2, 3, 20, 20)}
    return {"input_features": randn(2, 4, 40)} if name == "whisper" else {"input_ids": ids, "attention_mask": mask}


@pytest.mark.parametrize("lengths", [(18, 18), (18, 5)], ids=["full", "padded"])
@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_equal_eager(work, name, lengths):
    architecture, fields, n_calls = MODELS[name]
    inputs = inputs_for(name, lengths)
    if name in ("t5", "whisper"):
        inputs["decoder_input_ids"] = padded_batch((6, 6))[0]
    real = inputs["attention_mask"].bool() if name != "t5" and "attention_mask" in inputs else ...
    results = []
    for model in twins(architecture, fields):
        logits = model(**inputs).logits[real]
        logits.sin().mean().backward()
        results.append((logits, {key: value.grad for key, value in model.named_parameters()}))
    assert_close(*results)
    if name == "gemma2" and lengths[1] < lengths[0]:
        n_calls *= 2  # under a soft-cap, the rows that see no key have a call of their own
    assert attention_calls(work) == work.launches["attention_dkdv"] == n_calls


@pytest.mark.parametrize(
    ("name", "cache", "lengths"),
    [
        *((name, None, (5, 2)) for name in MODELS if name not in ("bert", "vit")),
        ("llama", "static", (5, 5)),
        ("gemma2", "static", (5, 2)),
    ],
)
def test_left_padded_generation_equals_eager(work, name, cache, lengths):
    inputs = inputs_for(name, lengths)
    options = {
        "max_new_tokens": 4,
        "min_new_tokens": 4,
        "do_sample": False,
        "cache_implementation": cache,
        "disable_compile": True,
    }
    ours, eager = (
        transformers.GenerationMixin.generate(
            model, **inputs, **options, return_dict_in_generate=True, output_logits=True
        )
        for model in twins(*MODELS[name][:2])
    )
    assert torch.equal(ours.sequences, eager.sequences)
    assert_close(ours.logits, eager.logits)
    assert attention_calls(work) >= 4


def test_a_left_padded_loss_equals_eager():
    """The last padding token, which sees no key, predicts the first real one."""
    ids, mask = padded_batch((6, 3), "left")
    labels = ids.masked_fill(mask == 0, -100)
    assert_close(*(model(ids, attention_mask=mask, labels=labels).loss for model in twins(*MODELS["llama"][:2])))


def test_a_model_that_declares_sdpa_gets_no_mask_when_it_needs_none(monkeypatch):
    monkeypatch.setattr("tritonformer.dropin.huggingface.backend.mask_or_bias", None)
    ids = padded_batch((6, 6))[0]
    assert_close(*(model(ids).logits for model in twins(*MODELS["llama"][:2])))


@pytest.mark.filterwarnings("ignore:Bloom will not run")
def test_a_model_that_does_its_own_attention_keeps_its_masks():
    ids, mask = padded_batch((6, 3))
    ours, eager = twins("BloomForCausalLM", TOKENS | {"hidden_size": 32, "n_layer": 1, "n_head": 2})
    assert_close(ours(ids, attention_mask=mask).logits, eager(ids, attention_mask=mask).logits)


def test_a_window_and_packed_sequences_are_honoured_without_a_mask():
    inputs, boundaries = heads(9, 9), tensor([0, 4, 9], torch.int32)
    out, _ = attention_forward(
        nn.Module(), *inputs.values(), None, sliding_window=3, cu_seq_lens_q=boundaries, cu_seq_lens_k=boundaries
    )
    expected = reference.attention(**inputs, window=(2, 0), segment_ids=tensor([[0] * 4 + [1] * 5]))
    assert_close(out, expected.transpose(1, 2))


@pytest.mark.parametrize("name", ["indices", "cu_seq_lens_q"])
def test_what_cannot_be_honoured_is_refused(name):
    with pytest.raises(NotImplementedError, match=name):
        attention_forward(nn.Module(), *heads(3, 3).values(), None, **{name: tensor([0, 3])})


def test_a_model_compiles_whole_on_our_back_end(work):
    ours, eager = twins(*MODELS["llama"][:2])
    ids, mask = padded_batch((18, 5))
    logits = torch.compile(ours, fullgraph=True, backend="aot_eager")(ids, attention_mask=mask).logits
    assert_close(logits[mask > 0], eager(ids, attention_mask=mask).logits[mask > 0])
    assert attention_calls(work) == 1

"""Real checkpoints on the kernels. The expected values are transformers' greedy float32 results."""

import pytest
import torch
import transformers

import tritonformer as tf
from tests.support import DEVICE, tensor

pytestmark = pytest.mark.hub
CAPITAL, TRANSLATE = "The capital of France is", "translate English to German: The house is wonderful."


def opened(name, text):
    tokenizer = tf.load_tokenizer(name)
    return tf.load(name, device=DEVICE, dtype=torch.float32), tokenizer, tensor([tokenizer.encode(text).ids])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "prompt", "new_ids", "text"),
    [
        (
            "distilbert/distilgpt2",
            CAPITAL,
            [262, 3139, 286, 262, 4141, 2066, 13, 383, 3139, 286],
            " the capital of the French Republic. The capital of",
        ),
        pytest.param(
            "openai-community/gpt2",
            CAPITAL,
            [262, 3139, 286, 262, 4141, 2066, 11, 290, 262, 3139],
            " the capital of the French Republic, and the capital",
            marks=pytest.mark.exhaustive,  # distilgpt2 at twice the depth
        ),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", CAPITAL, [7042, 30, 7042, 314], " Paris. Paris is"),
        ("google-t5/t5-small", TRANSLATE, [644, 4598, 229, 19250, 5, 1], "Das Haus ist wunderbar."),
        ("google/flan-t5-small", TRANSLATE, [644, 4598, 229, 9685, 5, 1], "Das Haus ist schön."),
    ],
    ids=["distilgpt2", "gpt2", "smollm2", "t5", "flan-t5"],
)
def test_generation(work, name, prompt, new_ids, text):
    model, tokenizer, ids = opened(name, prompt)
    assert model.generate(ids, max_new_tokens=len(new_ids))[0].tolist() == new_ids
    assert tokenizer.decode(new_ids) == text
    assert {"attention_decode", "norm_forward", "feed_forward_up", "normed_projection"} <= set(work.launches)


@torch.no_grad()
def test_distilgpt2_logits(work):
    model, _, ids = opened("distilbert/distilgpt2", CAPITAL)
    expected = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(DEVICE)(ids).logits
    torch.testing.assert_close(model(ids).logits, expected, rtol=0, atol=1e-3)
    assert work.launches == {"attention_decode": 6, "feed_forward_up": 6, "norm_forward": 13}


@pytest.mark.slow
@torch.no_grad()
def test_bert_fills_a_mask(work):
    model, _, ids = opened("google-bert/bert-base-uncased", "The capital of France is [MASK].")
    logits, tokens = model(ids).logits[0, 6].topk(3)
    assert tokens.tolist() == [3000, 22479, 10241] and work.launches["attention_decode"] == 12
    torch.testing.assert_close(logits, tensor([12.3461, 10.582, 10.4629]), rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "text"),
    [
        ("FacebookAI/roberta-base", "MaskedLM", "The capital of France is <mask>."),
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "SequenceClassification", "A lovely film."),
        pytest.param("FacebookAI/xlm-roberta-base", "MaskedLM", "Paris ist eine <mask>.", marks=pytest.mark.exhaustive),
        pytest.param("distilbert/distilbert-base-uncased", "MaskedLM", "A [MASK] film.", marks=pytest.mark.exhaustive),
    ],
    ids=["roberta", "sst-2", "xlm-r", "distilbert"],
)
@torch.no_grad()
def test_an_encoder_equals_transformers_when_loaded_and_when_handed_back(work, tmp_path, name, kind, text):
    model, _, ids = opened(name, text)
    logits, labels = model(ids).logits, transformers.AutoConfig.from_pretrained(name).id2label
    assert work.launches["attention_decode"] == model.config.n_layers
    model.save_pretrained(tmp_path)
    for source in (name, tmp_path):
        theirs = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(source).to(DEVICE)
        inputs = transformers.AutoTokenizer.from_pretrained(source)(text, return_tensors="pt").to(DEVICE)
        torch.testing.assert_close(logits, theirs(**inputs).logits, rtol=0, atol=1e-3)
        assert theirs.config.id2label == labels


@torch.no_grad()
def test_minilm_embeds_a_sentence(work):
    model, _, ids = opened("sentence-transformers/all-MiniLM-L6-v2", "Hello world")
    assert ids.tolist() == [[101, 7592, 2088, 102]]
    torch.testing.assert_close(
        model(ids).embedding[0, :4], tensor([-0.034477, 0.031023, 0.006735, 0.026109]), rtol=0, atol=1e-5
    )
    assert work.launches["attention_decode"] == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["google/flan-t5-small", "dslim/bert-base-NER", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"],
)
def test_tokens_equal_auto_tokenizers(name):
    ours, theirs = tf.load_tokenizer(name), transformers.AutoTokenizer.from_pretrained(name)
    for text in ("Answer: ", "  Café 123\n\nDon't </s> [MASK] 你好 ", "word " * 600):
        assert ours.encode(text).ids == theirs(text).input_ids


def test_minilm_takes_no_more_tokens_than_it_was_made_for():
    model, tokenizer, ids = opened("sentence-transformers/all-MiniLM-L6-v2", "word " * 434)
    with pytest.raises(ValueError, match="436 tokens, but the model's context is 256"):
        model(ids)
    tokenizer.enable_truncation(model.config.context)
    assert len(tokenizer.encode("word " * 434)) == 256

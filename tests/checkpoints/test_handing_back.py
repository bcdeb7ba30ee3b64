"""`save_pretrained`."""

import json
import os
import shutil
from contextlib import suppress
from itertools import count

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

import tritonformer as tf
from tests.checkpoints.families import MODELS, SIZES, inputs_for, saved
from tests.support import DEVICE, assert_close, padded_batch, randomized, tiny
from tritonformer import writing
from tritonformer.nn.config import CHOICES

LLAMA = {"positions": "rotary", "norm": "rms", "gated": True, "attention_bias": False, "ffn_bias": False}
BERT = {"pre_norm": False, "embedding_norm": True, "n_token_types": 2, "pooling": "first", "pooler": True}
T5 = LLAMA | {"positions": "t5", "attention_scale": 1.0}


@pytest.fixture(autouse=True)
def on_the_reference(work):
    """It is the files that are in question."""
    with tf.backend("reference"), torch.no_grad():
        yield


def opened(folder, absent=()):
    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    model, report = getattr(transformers, architecture).from_pretrained(folder, output_loading_info=True)
    assert not any(report[name] for name in ("unexpected_keys", "mismatched_keys"))
    assert all(key.startswith(absent) for key in report["missing_keys"])
    return model.to(DEVICE)


def assert_same_logits(ours, theirs, inputs):
    if isinstance(ours, tf.EncoderDecoder):
        inputs = inputs | {"decoder_input_ids": inputs["input_ids"]}
    logits = ours(**inputs).logits, theirs(**inputs).logits
    assert_close(*(each[inputs["attention_mask"].bool()] if each.dim() == 3 else each for each in logits))


@pytest.mark.parametrize("name", MODELS)
def test_a_model_that_was_changed_here_is_the_same_there(tmp_path, name):
    original = saved(tmp_path / "from", *MODELS[name])
    ours = randomized(tf.load(tmp_path / "from", device=DEVICE))
    ours.save_pretrained(tmp_path / "to")
    theirs = opened(tmp_path / "to")
    assert type(theirs) is type(original)
    assert_same_logits(ours, theirs, inputs_for(name))
    torch.testing.assert_close(tf.load(tmp_path / "to", device=DEVICE).state_dict(), ours.state_dict(), rtol=0, atol=0)


VARIATIONS = {
    **{name: CHOICES[name] for name in ("norm", "activation", "positions", "pooler_activation")},
    **dict.fromkeys(("attention_bias", "output_bias", "ffn_bias", "gated", "qk_norm", "tie_embeddings"), (True, False)),
    **dict.fromkeys(("pre_norm", "norm_gain", "norm_bias", "embedding_norm"), (True, False)),
    "n_kv_heads": (1,),
    "head_size": (8,),
    "window": (3,),
    "attention_scale": (1.0, 0.3),
    "n_token_types": (None,),
    "logit_scale": (1.0, 32**-0.5),
    "norm_eps": (1e-12, 0.1),
    "rotary_base": (30.0,),
    "n_decoder_layers": (2,),
    "rotary_scaling": [tf.RotaryScaling(2), tf.RotaryScaling(2, 16), tf.RotaryScaling(2, 32, 1, 3, True, 1.3)],
}


@settings(max_examples=120)
@given(rng=st.randoms(use_true_random=True))
def test_any_model_is_handed_back_exactly_or_refused(tmp_path_factory, rng):
    heads = {"head": rng.choice(("masked_token", "sequence_classification", "token_classification"))}
    stack, fields = rng.choice(
        ((tf.Decoder, {}), (tf.Decoder, LLAMA), (tf.Encoder, BERT | heads), (tf.EncoderDecoder, T5))
    )
    changes = {name: rng.choice(VARIATIONS[name]) for name in rng.sample(list(VARIATIONS), rng.randint(0, 3))}
    ours, folder = tiny(stack, **fields | changes), tmp_path_factory.mktemp("model")
    try:
        ours.save_pretrained(folder)
    except tf.CheckpointError as error:
        assert changes and "can express" in str(error) and not list(folder.iterdir())
    else:
        assert_same_logits(ours, opened(folder), inputs_for(""))


@pytest.mark.parametrize(
    ("stack", "fields", "message"),
    [
        (tf.Decoder, LLAMA | {"positions": "alibi"}, "llama, positions='alibi' would be 'rotary'"),
        (tf.Decoder, {"n_kv_heads": 1}, "gpt2, n_kv_heads=1 would be 2"),
        (tf.Encoder, BERT | {"head": "masked_token", "gated": True}, "bert, gated=True would be False"),
        (tf.Decoder, LLAMA | {"head": "token_classification"}, "head='token_classification'"),
    ],
)
def test_a_refusal_names_the_field(tmp_path, stack, fields, message):
    with pytest.raises(tf.CheckpointError, match=message):
        tiny(stack, **fields).save_pretrained(tmp_path)


def test_dropout_that_a_family_lacks_gets_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="ffn_dropout=0.2 would be 0.0"):
        tiny(tf.Decoder, **LLAMA, ffn_dropout=0.2).save_pretrained(tmp_path)


def test_labels_generation_settings_and_dtype_survive_both_formats(tmp_path):
    labels = {0: "bad", 1: "fair", 2: "good"}
    saved(tmp_path / "a", "BertForSequenceClassification", SIZES | {"id2label": labels})
    tf.load(tmp_path / "a").save(tmp_path / "b")
    tf.load(tmp_path / "b", dtype=torch.bfloat16).save_pretrained(tmp_path / "c")
    assert (opened(tmp_path / "c").config.id2label, opened(tmp_path / "c").dtype) == (labels, torch.bfloat16)

    sampling = {"temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1, "max_new_tokens": 7}
    ours = tiny(tf.Decoder, **LLAMA, **sampling, eos_token_ids=(4, 5))
    ours.save_pretrained(tmp_path / "d")
    theirs = opened(tmp_path / "d").generation_config.to_dict()
    assert (sampling | {"do_sample": True, "top_k": 0, "eos_token_id": [4, 5]}).items() <= theirs.items()
    assert (sampling | {"top_k": None}).items() <= vars(tf.load(tmp_path / "d").config).items()


def test_a_sentence_model_keeps_its_pooling(tmp_path):
    fields = BERT | {"head": "embedding", "pooler": False, "pooling": "mean", "normalize_embedding": True}
    ours, ids = tiny(tf.Encoder, **fields), padded_batch([6])[0]
    ours.save_pretrained(tmp_path)
    assert_close(ours(ids).last_hidden_state, opened(tmp_path, absent="pooler")(ids).last_hidden_state)
    assert_close(tf.load(tmp_path, device=DEVICE)(ids).embedding, ours(ids).embedding)


def tokenizer_of(*words):
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(("?", "<end>", *words))}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<end>"])
    return tokenizer


def test_a_tokenizer_that_transformers_would_overrule_is_refused(tmp_path):
    with pytest.raises(tf.CheckpointError, match="qwen2's rules"):
        tiny(tf.Decoder, **LLAMA | {"attention_bias": True, "output_bias": False}).save_pretrained(
            tmp_path, tokenizer_of()
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("fields", [{}, LLAMA, LLAMA | {"qk_norm": True}], ids=["gpt2", "llama", "qwen3"])
def test_the_tokenizer_goes_along(tmp_path, fields):
    tiny(tf.Decoder, **fields, eos_token_ids=(1,)).save(tmp_path / "a", tokenizer_of("x", "y"))
    tf.load(tmp_path / "a").save_pretrained(tmp_path / "b")
    model = tf.load(tmp_path / "b")
    shutil.rmtree(tmp_path / "b")
    model.save_pretrained(tmp_path / "c")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "c")
    assert (theirs("y x z<end>").input_ids, theirs.eos_token_id) == ([3, 2, 0, 1], 1)


def test_a_tokenizer_that_was_saved_there_first_stays(tmp_path):
    tiny(tf.Decoder).save_pretrained(tmp_path / "a", tokenizer_of("old"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer_of("new")).save_pretrained(tmp_path / "b")
    tf.load(tmp_path / "a").save_pretrained(tmp_path / "b")
    assert tf.load_tokenizer(tmp_path / "b").decode([2]) == "new"


def save_numbered(folder, n_layers):
    """Its tokenizer's last word is its number of layers."""
    tiny(tf.Decoder, n_layers=n_layers).save_pretrained(folder, tokenizer_of(str(n_layers)))


def assert_whole(folder):
    n_layers = opened(folder).config.n_layer
    assert transformers.AutoTokenizer.from_pretrained(folder).decode([2]) == str(n_layers)
    return n_layers


def test_a_save_stopped_at_any_rename_leaves_one_whole_model(tmp_path, monkeypatch):
    replace, outcomes = os.replace, []
    for n_renames in count():
        folder, killed, renames = tmp_path / f"model{n_renames}", tmp_path / f"killed{n_renames}", count()
        save_numbered(folder, 1)
        opened(folder).save_pretrained(folder, max_shard_size="20KB")
        (folder / "model.safetensors").unlink(missing_ok=True)
        (folder / "notes.txt").write_text("mine")

        def stop(*paths, folder=folder, killed=killed, is_due=lambda n=n_renames, renames=renames: next(renames) == n):
            if is_due():
                shutil.copytree(folder, killed, symlinks=True)  # what kill -9 would leave; Ctrl-C goes on to tidy up
                raise KeyboardInterrupt
            replace(*paths)

        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(os, "replace", stop)
            save_numbered(folder, 2)
        if not killed.exists():
            break
        for stopped in (folder, killed):
            outcomes.append(assert_whole(stopped))
            save_numbered(stopped, 3)
            assert assert_whole(stopped) == 3 and not any(path.is_symlink() for path in stopped.iterdir())
            names = {"config.json", "generation_config.json", "model.safetensors", "notes.txt"}
            assert set(os.listdir(stopped)) == names | {"tokenizer.json", "tokenizer_config.json"}
    assert outcomes == sorted(outcomes) and set(outcomes) == {1, 2}


def test_new_weights_alone_need_no_links_and_a_failure_loses_nothing(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError("Operation not permitted")

    monkeypatch.setattr(writing.os, "symlink", refuse)
    save_numbered(tmp_path, 1)
    save_numbered(tmp_path, 1)
    with pytest.raises(OSError, match=r"earlier model there is unchanged.*not permitted"):
        save_numbered(tmp_path, 2)
    assert assert_whole(tmp_path) == 1


@pytest.mark.parametrize(
    ("file", "message"), [("config.json", "another format"), ("adapter_config.json", "an adapter")]
)
def test_a_folder_that_holds_something_else_is_refused(tmp_path, file, message):
    (tmp_path / file).write_text('{"format": "tritonformer"}')
    with pytest.raises(FileExistsError, match=message):
        save_numbered(tmp_path, 1)

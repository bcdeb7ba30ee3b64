import json
import os
from pathlib import Path

import pytest
import torch

import tritonformer as tf
from tests.support import DEVICE, tensor, tiny


def assert_same(loaded, model):
    assert type(loaded) is type(model) and loaded.config == model.config
    assert len(list(loaded.parameters())) == len(list(model.parameters()))
    torch.testing.assert_close(loaded.to(DEVICE).state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("stack", "fields"),
    [
        (tf.Decoder, {"positions": "rotary", "rotary_scaling": tf.RotaryScaling(2.0, 16), "eos_token_ids": (1, 2)}),
        (tf.Encoder, {"head": "masked_token", "n_token_types": 2}),
        (tf.Encoder, {"vocab_size": None}),
        (tf.EncoderDecoder, {"positions": "t5", "tie_embeddings": False}),
    ],
)
def test_a_saved_model_reads_back_exactly(tmp_path, dtype, stack, fields):
    model = tiny(stack, **fields).to(dtype)
    model.save(tmp_path / "new" / "folder")
    assert_same(tf.load(tmp_path / "new" / "folder"), model)


def test_a_model_saved_in_format_1_still_opens():
    folder = Path(__file__).parent / "format_1"
    logits = tf.load(folder, device=DEVICE)(tensor([[1, 2, 3]])).logits[0, -1]
    torch.testing.assert_close(logits, tensor(json.loads((folder / "logits.json").read_text())))


def test_saving_again_replaces_the_model_and_nothing_else(tmp_path):
    tiny(tf.Encoder).save(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    earlier, model = tf.load(tmp_path), tiny(tf.Decoder)
    model.save(tmp_path)
    assert_same(tf.load(tmp_path), model)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors", ".txt"]
    assert earlier.embedding.weight.isfinite().all()


@pytest.mark.parametrize("failing", ["fsync", "replace"])
def test_an_interrupted_save_leaves_the_earlier_model_whole(tmp_path, monkeypatch, failing):
    model = tiny(tf.Decoder)
    model.save(tmp_path)
    before = set(tmp_path.iterdir())

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, failing, interrupt)
    with pytest.raises(KeyboardInterrupt):
        tiny(tf.Decoder, n_layers=2).save(tmp_path)
    assert_same(tf.load(tmp_path), model)
    assert set(tmp_path.iterdir()) == before


def test_another_format_is_never_overwritten(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(FileExistsError, match="another format"):
        tiny(tf.Decoder).save(tmp_path)


def test_what_could_not_be_loaded_is_never_written(tmp_path):
    model = tiny(tf.Decoder)
    model.trunk.adapter = torch.nn.Linear(2, 2)
    with pytest.raises(tf.CheckpointError, match=r"no place for the weight trunk\.adapter"):
        model.save(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 2}, "format version is 2"), ({"weights": "../other"}, "not a file in that folder")],
)
def test_a_description_that_cannot_be_followed_is_refused(tmp_path, change, message):
    tiny(tf.Decoder).save(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(tf.CheckpointError, match=message):
        tf.load(tmp_path)

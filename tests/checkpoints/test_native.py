import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError
from tokenizers import Tokenizer, models

import tritonformer as tf
from tests.support import DEVICE, tensor, tiny
from tritonformer import writing
from tritonformer.checkpoints import native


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


@pytest.mark.parametrize("version", [1, 2])
def test_a_model_saved_in_each_format_still_opens(version):
    folder = Path(__file__).parent / f"format_{version}"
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


def save_numbered(folder, n_layers):
    """Its tokenizer's one word is its number of layers."""
    tiny(tf.Decoder, n_layers=n_layers).save(folder, Tokenizer(models.WordLevel({str(n_layers): 0}, str(n_layers))))


def assert_whole(folder):
    n_layers = tf.load(folder).config.n_layers
    assert tf.load_tokenizer(folder).get_vocab() == {str(n_layers): 0}
    return n_layers


def assert_tidy(folder):
    names = sorted(path.name for path in folder.iterdir())
    assert names == ["config.json", json.loads((folder / "config.json").read_text())["weights"], "tokenizer.json"]


@pytest.mark.parametrize("n_renames", range(4))
def test_a_save_stopped_at_any_rename_leaves_one_whole_model(tmp_path, monkeypatch, n_renames):
    folder, killed, replace, renames = tmp_path / "model", tmp_path / "killed", os.replace, iter(range(99))
    save_numbered(folder, 1)

    def stop(*paths):
        if next(renames) == n_renames:
            shutil.copytree(folder, killed)  # what kill -9 would leave; Ctrl-C goes on to tidy up
            raise KeyboardInterrupt
        replace(*paths)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", stop)
        save_numbered(folder, 2)
    for stopped in (folder, killed):
        n_layers = assert_whole(stopped)
        assert n_layers == (2 if n_renames == 3 else 1)
        tiny(tf.Decoder, n_layers=n_layers).save(stopped)  # with no tokenizer, so the one there must stay
        assert_whole(stopped)
        assert_tidy(stopped)


def test_loading_while_a_save_switches_gives_the_new_model(tmp_path, monkeypatch):
    save_numbered(tmp_path, 1)
    read_tensors, saves = native.read_tensors, [2]

    def overtaken(*args):
        if saves:
            save_numbered(tmp_path, saves.pop())
        return read_tensors(*args)

    monkeypatch.setattr(native, "read_tensors", overtaken)
    assert assert_whole(tmp_path) == 2


def test_saves_at_the_same_time_leave_one_whole_model(tmp_path):
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(save_numbered, [tmp_path] * 9, [1, 2, 3] * 3))
    assert_whole(tmp_path)
    assert_tidy(tmp_path)


def test_a_full_disk_gets_a_message_and_loses_nothing(tmp_path, monkeypatch):
    def fill_disk(weights, path, metadata):
        path.write_bytes(b"half")
        raise SafetensorError("I/O error: No space left on device (os error 28)")

    save_numbered(tmp_path, 1)
    monkeypatch.setattr(writing, "save_file", fill_disk)
    with pytest.raises(OSError, match=r"earlier model there is unchanged.*No space left"):
        save_numbered(tmp_path, 2)
    assert assert_whole(tmp_path) == 1
    assert_tidy(tmp_path)


def test_a_wrapped_layer_is_to_be_merged_first(tmp_path):
    attention = (model := tiny(tf.Decoder)).trunk.blocks[0].attention
    attention.qkv = torch.nn.ModuleDict({"base_layer": attention.qkv, "lora_A": torch.nn.Linear(32, 2)})
    with pytest.raises(tf.CheckpointError, match="merge the adapters"):
        model.save(tmp_path)


@pytest.mark.parametrize("value", [-1, "1e-5", None])
def test_an_epsilon_that_is_no_epsilon_is_refused(tmp_path, value):
    tiny(tf.Decoder).save(tmp_path)
    description = json.loads((tmp_path / "config.json").read_text())
    description["config"]["norm_eps"] = value
    (tmp_path / "config.json").write_text(json.dumps(description))
    with pytest.raises(tf.CheckpointError, match="norm_eps must be a number"):
        tf.load(tmp_path)


def test_another_format_is_never_overwritten(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(FileExistsError, match="another format"):
        tiny(tf.Decoder).save(tmp_path)


def test_what_could_not_be_loaded_is_never_written(tmp_path):
    model = tiny(tf.Decoder)
    model.trunk.adapter = torch.nn.Linear(2, 2)
    with pytest.raises(tf.CheckpointError, match=r"no place for the weight trunk\.adapter.*merge"):
        model.save(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 3}, "format version is 3"), ({"weights": "../other"}, "not a file in that folder")],
)
def test_a_description_that_cannot_be_followed_is_refused(tmp_path, change, message):
    tiny(tf.Decoder).save(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(tf.CheckpointError, match=message):
        tf.load(tmp_path)

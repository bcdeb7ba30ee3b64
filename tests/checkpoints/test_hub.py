"""Names on the hub, with a stand-in for its client."""

import huggingface_hub
import pytest
from huggingface_hub import errors
from tokenizers import Tokenizer, models

import tritonformer as tf
from tests.support import tiny


@pytest.fixture(autouse=True)
def forget_commits(monkeypatch):
    monkeypatch.setattr("tritonformer.checkpoints.files._commits", {})


def test_config_weights_and_tokenizer_come_from_one_commit_while_the_branch_moves(tmp_path, monkeypatch):
    for size, commit in enumerate("abc", start=1):
        tiny(tf.Decoder, n_layers=size).save(tmp_path / commit, Tokenizer(models.WordLevel({commit: 0}, commit)))
    heads = iter("abc")
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda name, revision, **_: tmp_path / (revision or next(heads))
    )
    assert tf.load("some/model").config.n_layers == 1 and tf.load_tokenizer("some/model").get_vocab() == {"a": 0}
    assert tf.load("some/model", revision="c").config.n_layers == 3
    assert tf.load_tokenizer("some/model", revision="c").get_vocab() == {"c": 0}
    with pytest.raises(ValueError, match="is a folder, so it has no revision"):
        tf.load(tmp_path / "a", revision="c")


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (errors.GatedRepoError, "is gated"),
        (errors.RepositoryNotFoundError, "check its spelling"),
        (errors.RevisionNotFoundError, "no branch, tag or commit named 'v2'"),
    ],
)
def test_a_name_that_cannot_be_fetched_says_why(monkeypatch, kind, message):
    def refuse(*args, **options):
        raise kind.__new__(kind, "401 Client Error")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(OSError, match=message):
        tf.load("some/model", revision="v2")

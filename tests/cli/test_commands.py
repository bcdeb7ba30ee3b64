import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import tritonformer as tf
from tests.support import environment_without_interpreter, tensor, tiny
from tritonformer.accuracy import isolation
from tritonformer.cli.generate import text_of
from tritonformer.cli.terminal import printable

WORDS = ["[UNK]", "[MASK]", "[red]", "$x^$", "\x1b[2J", *(f"w{number}" for number in range(45))]


@pytest.fixture
def save(tmp_path):
    def save_model(stack, **fields):
        tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "[UNK]"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        model = tiny(stack, tie_embeddings=False, **fields)
        model.save(tmp_path / "model", tokenizer)
        return model, ("--model", str(tmp_path / "model"))

    return save_model


def test_check_needs_no_set_up():
    command = [sys.executable, "-m", "tritonformer", "check", "rotary", "attention short"]
    output = subprocess.check_output(command, env=environment_without_interpreter(), text=True)
    assert "Triton kernels on" in output and f"torch {torch.__version__.partition('+')[0]}" in output
    assert output.count(" ok ") == 2


@pytest.fixture
def check_here(run, monkeypatch):
    """Its workers are threads, which see what a test has patched."""
    monkeypatch.setattr(isolation, "_has_crashed", False)
    fresh_worker = partial(ThreadPoolExecutor, 1, initializer=setattr, initargs=(isolation, "_has_crashed", False))
    monkeypatch.setattr(isolation, "ProcessPoolExecutor", lambda *_: fresh_worker())
    return partial(run, "check")


def test_check_fails_on_a_mismatch(check_here, monkeypatch):
    monkeypatch.setitem(tf.reference.ACTIVATIONS, "relu", lambda x: 1.03 * x.relu())
    status, output, _ = check_here("feed_forward one row", "rotary")
    assert status == 1 and output.count("MISMATCH") == output.count(" ok ") == 1


def test_check_goes_on_after_a_crash(check_here, monkeypatch):
    monkeypatch.setitem(tf.reference.ACTIVATIONS, "relu", None)
    status, output, _ = check_here("feed_forward one row", "rotary")
    assert status == 1 and "TypeError" in output and output.count("CRASHED") == output.count(" ok ") == 1


def test_check_refuses_a_name_that_selects_nothing(check_here):
    status, _, notes = check_here("rotary", "atention")
    assert status == 1 and "'atention'" in notes and "attention, decode" in notes


@pytest.mark.parametrize("stack", [tf.Decoder, tf.EncoderDecoder])
@pytest.mark.parametrize(("backend", "said"), [("triton", "Triton kernels"), ("reference", "reference")])
def test_generate_prints_the_text_and_what_ran_it(work, run, save, stack, backend, said):
    model, options = save(stack)
    status, output, notes = run("generate", "w1 w2", *options, "--max-new-tokens", "3", "--backend", backend)
    assert status == 0 and said in notes and bool(work.launches) == (backend == "triton")
    new = [WORDS[token] for token in model.generate(tensor([[6, 7]]), max_new_tokens=3)[0]]
    assert output == printable(" ".join(["w1", "w2", *new] if stack is tf.Decoder else new)) + "\n"


@pytest.mark.parametrize(
    ("tokens", "pieces"),
    [
        (["▁a", "<0x0A>", "<0xF0>"], ["a", "\n", "\ufffd"]),
        (["▁a", "<0x0A>", "<0xF0>", "▁a"], ["a", "\n", "\ufffd a", ""]),
        (["▁a", "<0xC3>", "<0xA9>", "▁a"], ["a", "é", " a", ""]),
    ],
)
def test_text_streams_through_stray_and_split_bytes(tokens, pieces):
    tokenizer = Tokenizer(models.WordLevel({token: number for number, token in enumerate(set(tokens))}, "▁a"))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    assert list(text_of(map(tokenizer.token_to_id, tokens), tokenizer)) == pieces


def test_attend_replaces_a_file_only_when_asked(run, save, tmp_path):
    (tmp_path / "map.png").write_text("mine")
    arguments = ("attend", "w1", *save(tf.Encoder)[1], "--out", str(tmp_path / "map.png"))
    status, _, notes = run(*arguments)
    assert status == 1 and "--overwrite" in notes and (tmp_path / "map.png").read_text() == "mine"
    assert run(*arguments, "--overwrite")[0] == 0 and (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")


def test_a_seed_repeats_a_sample(run, save):
    sampling = (*save(tf.Decoder)[1], "--backend", "reference", "--temperature", "1", "--top-k", "20", "--top-p", "0.9")
    first, again, other = (run("generate", "w1", *sampling, "--seed", seed)[1] for seed in "112")
    assert first == again != other


def test_fill_lists_words_as_plain_text(run, save):
    status, output, _ = run("fill", "w1 [MASK]", *save(tf.Encoder, head="masked_token")[1], "--top-k", "50")
    assert status == 0 and output.count("%") == 50
    assert "[red]" in output and r"\x1b[2J" in output and "\x1b[2J" not in output


@pytest.mark.parametrize("stack", [tf.Encoder, tf.EncoderDecoder])
def test_attend_draws_tokens_as_plain_text(run, save, tmp_path, stack):
    status, _, _ = run("attend", "w1 $x^$ [red]", *save(stack)[1], "--out", str(tmp_path / "map.png"))
    assert status == 0 and (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("stack", "arguments", "message"),
    [
        (tf.Decoder, ("generate", " "), "the prompt is empty"),
        (tf.Decoder, ("generate", "w1 " * 70), "context of 64"),
        (tf.Decoder, ("generate", "w1", "--top-p", "2"), "top_p"),
        (tf.Decoder, ("generate", "w1", "--model", "./absent"), "./absent does not exist"),
        (tf.Encoder, ("generate", "w1"), "is an encoder"),
        (tf.Encoder, ("fill", "w1"), "no [MASK]"),
        (tf.Decoder, ("fill", "[MASK]"), "does not predict masked tokens"),
        (tf.Encoder, ("attend", "w1", "--layer", "3"), "layers 0 to 0"),
        (tf.Encoder, ("attend", "w1 " * 65), "room for 64"),
        (tf.Encoder, ("attend", "w1", "--out", "map.txt"), "must end in"),
    ],
)
def test_bad_input_gets_one_line(run, save, stack, arguments, message):
    status, _, notes = run(*arguments[:2], *save(stack)[1], *arguments[2:])
    assert status == 1 and message in notes and notes.count("\n") == 1

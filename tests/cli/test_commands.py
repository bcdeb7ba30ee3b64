import subprocess
import sys

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

import tritonformer as tf
from tests.support import environment_without_interpreter, tensor, tiny
from tritonformer.cli import main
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


@pytest.fixture
def run(monkeypatch, capsys):
    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["tritonformer", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run_command


def test_check_needs_no_set_up():
    command = [sys.executable, "-m", "tritonformer", "check"]
    output = subprocess.check_output(command, env=environment_without_interpreter(), text=True)
    assert "Triton kernels on" in output and f"torch {torch.__version__.partition('+')[0]}" in output
    assert output.count(" ok ") == 24


def test_check_fails_on_a_mismatch(run, monkeypatch):
    command = sys.modules["tritonformer.cli.check"]
    monkeypatch.setattr(command, "KERNEL_DTYPES", [torch.float16])
    monkeypatch.setitem(tf.reference.ACTIVATIONS, "gelu", torch.relu)
    status, output, _ = run("check")
    assert status == 1 and output.count("MISMATCH") == 1


@pytest.mark.parametrize("stack", [tf.Decoder, tf.EncoderDecoder])
@pytest.mark.parametrize(("backend", "said"), [("triton", "Triton kernels"), ("reference", "reference")])
def test_generate_prints_the_text_and_what_ran_it(work, run, save, stack, backend, said):
    model, options = save(stack)
    status, output, notes = run("generate", "w1 w2", *options, "--max-new-tokens", "3", "--backend", backend)
    assert status == 0 and said in notes and bool(work.launches) == (backend == "triton")
    new = [WORDS[token] for token in model.generate(tensor([[6, 7]]), max_new_tokens=3)[0]]
    assert output == printable(" ".join(["w1", "w2", *new] if stack is tf.Decoder else new)) + "\n"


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

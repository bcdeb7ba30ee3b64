import re
import runpy
import shutil
import signal
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import tritonformer as tf
from tests.support import environment_without_interpreter

SCRIPT = str(Path(__file__).parents[1] / "examples" / "train.py")
TEXT = "\n\n".join(
    f"Café {number} opens at {number % 12} o'clock.\nIt closes {number % 5} hours later." for number in range(200)
)
SMALL = ("--width", "32", "--layers", "1", "--length", "16", "--batch-size", "8")


@pytest.fixture
def train(tmp_path):
    main, handler = runpy.run_path(SCRIPT)["main"], signal.getsignal(signal.SIGINT)

    def train_on(content, out="model", **options):
        (tmp_path / "text.txt").write_bytes(content)
        with tf.backend("reference"):
            main(
                tmp_path / "text.txt", tmp_path / out, **{"width": 32, "layers": 1, "length": 16, "steps": 3} | options
            )
        return tf.load(tmp_path / out).state_dict()

    yield train_on
    signal.signal(signal.SIGINT, handler)


def held_out_losses(output):
    return [float(loss) for loss in re.findall(r"held-out loss ([\d.]+)", output)]


def test_it_learns_and_can_carry_on_from_its_own_checkpoint(train, tmp_path, capsys):
    train(TEXT.encode(), steps=60, save_every=30)
    output = capsys.readouterr().out
    before, _, after = held_out_losses(output)
    assert after < 0.7 * before and "tokens/s" in output
    train(TEXT.encode(), "tuned", model=str(tmp_path / "model"))
    assert held_out_losses(capsys.readouterr().out)[0] == after


@pytest.fixture
def stop_at(monkeypatch):
    """Has Ctrl-C arrive during the nth step from now."""
    clip = torch.nn.utils.clip_grad_norm_

    def arm(n_steps):
        steps = iter(range(1, 10**6))

        def clip_and_count(*args):
            if next(steps) == n_steps:
                signal.raise_signal(signal.SIGINT)
            return clip(*args)

        monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", clip_and_count)

    return arm


@pytest.mark.interpreter  # a GPU's sums have no fixed order
def test_a_resumed_run_equals_one_that_was_never_stopped(train, tmp_path, capsys, stop_at):
    """From a model with dropout, and again after a kill that fell between saving the model and the state."""
    train(TEXT.encode(), "start")
    start = tf.load(tmp_path / "start")
    start.config = replace(start.config, dropout=0.1)
    start.save(tmp_path / "start")
    options = {"model": str(tmp_path / "start"), "steps": 12, "learning_rate": 0.01, "save_every": 4}
    capsys.readouterr()
    whole, losses = train(TEXT.encode(), "whole", **options), held_out_losses(capsys.readouterr().out)

    stop_at(4)
    train(TEXT.encode(), **options)
    state = (tmp_path / "model" / "training.pt").read_bytes()
    shutil.rmtree(tmp_path / "start")
    for _ in range(2):
        (tmp_path / "model" / "training.pt").write_bytes(state)
        capsys.readouterr()
        torch.testing.assert_close(train(TEXT.encode(), resume=True, steps=None, save_every=4), whole, rtol=0, atol=0)
        assert held_out_losses(capsys.readouterr().out) == losses[1:]


def test_a_run_that_cannot_be_continued_says_why(train, tmp_path):
    with pytest.raises(FileNotFoundError, match="no run to resume"):
        train(TEXT.encode(), resume=True)
    train(TEXT.encode())
    for content, options, message in (
        (TEXT, {"batch_size": 2}, "--batch-size was 16 in this run, not 2"),
        (TEXT + "!", {}, "another text"),
        (TEXT, {}, "has done its 3 steps"),
    ):
        with pytest.raises(ValueError, match=message):
            train(content.encode(), resume=True, **options)
    train(TEXT.encode(), resume=True, steps=4)
    (tmp_path / "model" / "training.pt").write_bytes(b"half")
    with pytest.raises(ValueError, match="cut off or damaged"):
        train(TEXT.encode(), resume=True, steps=5)


def test_windows_line_ends_and_a_byte_order_mark_change_nothing(train):
    windows = (TEXT + "\n\n").replace("\n", "\r\n").encode("utf-8-sig")
    torch.testing.assert_close(train(windows, "windows"), train(TEXT.encode()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \r\n", "is empty"),
        (b"Hello.", "is too short"),
        (TEXT.encode("utf-16"), "is not UTF-8"),
        ("plain text".encode("utf-16-le"), "is not UTF-8"),
    ],
    ids=["empty", "short", "utf-16", "utf-16 without a mark"],
)
def test_a_bad_file_is_named(train, tmp_path, content, message):
    with pytest.raises(ValueError, match=f"text.txt {message}"):
        train(content)
    assert not (tmp_path / "model").exists()


def test_a_folder_in_use_is_overwritten_only_when_asked(train):
    first = train(TEXT.encode())
    with pytest.raises(FileExistsError, match="--overwrite"):
        train(TEXT.encode())
    assert not torch.equal(train(TEXT.encode(), overwrite=True, seed=1)["embedding.weight"], first["embedding.weight"])


def test_a_folder_of_transformers_is_refused_before_training(train, tmp_path, capsys):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(FileExistsError, match="another format"):
        train(TEXT.encode(), overwrite=True)
    assert not held_out_losses(capsys.readouterr().out)


def test_long_documents_are_tokenized_in_pieces_to_the_same_tokens_in_little_memory():
    script, documents = runpy.run_path(SCRIPT), [TEXT.replace("\n\n", " ") * 100, "Short.", "x" * 1999]
    model, tokenizer = script["from_scratch"](TEXT, 16, 32, 1)
    text = "\n\n".join(documents)
    assert max(len(piece.text) for piece in script["pieces_of"](text + "y" * 9000)) <= 2000
    tracemalloc.start()
    corpus = script["encode"](text, tokenizer, model.config)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    expected = [[*encoding.ids, *model.config.eos_token_ids] for encoding in tokenizer.encode_batch(documents)]
    assert [part.tolist() for part in corpus.tokens.tensor_split(corpus.ends[:-1])] == expected
    assert peak < 2 * corpus.tokens.nbytes + 2**20
    window = corpus.windows(corpus.ends[:1] - 1, 3, "cpu")
    assert window["segment_ids"].tolist() == [[0, 1, 1]]


def test_a_rank_makes_its_gpu_current_before_it_uses_it(train, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", sys.exit)
    with pytest.raises(SystemExit, match="cuda:3"):
        train(TEXT.encode())


def test_ctrl_c_saves_a_model_that_generates(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    options = {"env": environment_without_interpreter(), "text": True, "cwd": tmp_path}
    command = [
        sys.executable,
        SCRIPT,
        "text.txt",
        "--out",
        "model",
        "--steps",
        "100000",
        "--save-every",
        "100000",
        *SMALL,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
        assert "step 0" in process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert re.search(r"step [1-9]\d*: .* saved", process.communicate(timeout=120)[0]) and process.returncode == 0
    assert subprocess.check_output(
        [sys.executable, "-m", "tritonformer", "generate", "Café", "--model", "model"], **options
    ).startswith("Café")


@pytest.mark.slow
@pytest.mark.interpreter
def test_under_torchrun(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    command = [*launcher, SCRIPT, "text.txt", "--out", "model", "--steps", "40", *SMALL]
    # Its exit status is not checked: on torch 2.11 a gloo rank sometimes aborts after its work is done.
    output = subprocess.run(
        command, env=environment_without_interpreter(), cwd=tmp_path, text=True, stdout=subprocess.PIPE
    ).stdout
    before, after = held_out_losses(output)
    assert after < before and isinstance(tf.load(tmp_path / "model"), tf.Decoder)

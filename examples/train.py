"""Train a decoder on a text file, in which blank lines separate the documents.

python examples/train.py book.txt --out my-model
torchrun --nproc-per-node 8 examples/train.py book.txt --out my-model --model openai-community/gpt2
python examples/train.py book.txt --out my-model --resume
tritonformer generate "Once upon a time" --model my-model
"""

import hashlib
import math
import os
import re
import signal
import sys
import threading
import time
from array import array
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor, nn

import tritonformer as tf
from tritonformer.nn.saving import check_destination

END = "<|endoftext|>"
# Up to 2000 characters: the rest of a document, or else as far as a word's end, where tokens end too.
PIECE = re.compile(r".{1,2000}\Z|.{0,1999}\S(?= \S)|.{2000}", re.DOTALL)
PIECES_AT_ONCE = 256
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
STATE = "training.pt"


class Run(NamedTuple):
    """What decides a run's losses."""

    model: str | None = None
    steps: int = 300
    batch_size: int = 16
    length: int = 64
    learning_rate: float | None = None
    width: int = 128
    layers: int = 2
    seed: int = 0

    def rate_at(self, step: int) -> float:
        peak = (5e-5 if self.model else 3e-3) if self.learning_rate is None else self.learning_rate
        return peak * min(step / math.ceil(self.steps / 15), 1 - (step - 1) / self.steps)

    def seed_at(self, step: int) -> int:
        """Of a step's rows and dropout. So the step's number is all the random state that there is to save."""
        return int(np.random.SeedSequence((self.seed % 2**64, RANK, step)).generate_state(1)[0])


class Corpus(NamedTuple):
    """Documents packed end to end, and the place at which each ends."""

    tokens: Tensor
    ends: Tensor

    def windows(self, starts: Tensor, length: int, device: torch.device) -> dict[str, Tensor]:
        index = starts[:, None] + torch.arange(length)
        ids, documents = self.tokens[index].to(device), torch.searchsorted(self.ends, index, right=True)
        return {"input_ids": ids, "labels": ids, "segment_ids": documents.to(device)}


class Piece(NamedTuple):
    """Part of a document. A tokenizer needs some hundred bytes a character, so it gets a little at a time."""

    text: str
    is_first: bool
    is_last: bool


def read_text(file: Path) -> str:
    try:
        text = file.read_text(encoding="utf-8-sig").strip()
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text: {error}") from error
    if "\0" in text:
        raise ValueError(f"{file} is not UTF-8 text: it has zero bytes, as UTF-16 does")
    if not text:
        raise ValueError(f"{file} is empty")
    return text


def pieces_of(text: str) -> Iterator[Piece]:
    start = 0
    for end, following in chain((gap.span() for gap in re.finditer(r"\n\s*\n", text)), [(len(text), 0)]):
        for piece in PIECE.finditer(text, start, end):
            yield Piece(piece[0], piece.start() == start, piece.end() == end)
        start = following


def from_scratch(text: str, length: int, width: int, layers: int) -> tuple[tf.Decoder, Tokenizer]:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=512, special_tokens=[END], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator((piece.text for piece in pieces_of(text)), trainer)
    config = tf.Config(
        vocab_size=tokenizer.get_vocab_size(),
        context=max(length, 1024),
        width=width,
        n_layers=layers,
        n_heads=max(width // 64, 1),
        positions="rotary",
        norm="rms",
        eos_token_ids=(tokenizer.token_to_id(END),),
    )
    return tf.Decoder(config), tokenizer


def encode(text: str, tokenizer: Tokenizer, config: tf.Config) -> Corpus:
    tokens, ends, pieces = array("i"), array("q"), pieces_of(text)
    while batch := list(islice(pieces, PIECES_AT_ONCE)):
        encodings = tokenizer.encode_batch([piece.text for piece in batch], add_special_tokens=False)
        for piece, encoding in zip(batch, encodings, strict=True):
            tokens.extend((tokenizer.post_process(encoding) if piece.is_first else encoding).ids)
            if piece.is_last:
                tokens.extend(config.eos_token_ids[:1])
                ends.append(len(tokens))
    return Corpus(*(torch.from_numpy(np.asarray(numbers)) for numbers in (tokens, ends)))


def split(file: Path, corpus: Corpus, length: int) -> tuple[Corpus, Corpus]:
    """The tokens to train on, and the last twentieth, held out."""
    tokens, ends = corpus
    if len(tokens) < 2 * length:
        raise ValueError(f"{file} is too short: it has {len(tokens)} tokens, and --length {length} needs {2 * length}")
    cut = len(tokens) - max(len(tokens) // 20, length)
    return Corpus(tokens[:cut], ends), Corpus(tokens[cut:], ends - cut)


def loss_of(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    with torch.autocast("cuda", torch.bfloat16, enabled=batch["input_ids"].is_cuda):
        return model(**batch).loss


@torch.no_grad()
def held_out_loss(model: tf.Decoder, corpus: Corpus, length: int, batch_size: int) -> float:
    starts = torch.arange(0, len(corpus.tokens) - length + 1, length)[: 8 * batch_size]
    model.eval()
    total = sum(
        loss_of(model, corpus.windows(part, length, model.device)).item() * len(part)
        for part in starts.split(batch_size)
    )
    model.train()
    return total / len(starts)


def write_state(out: Path, state: dict[str, Any]) -> None:
    """It holds the weights too, so that one rename keeps them and the optimiser's state together."""
    draft = out / f".{STATE}"
    try:
        with draft.open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(out / STATE)
    except RuntimeError as error:  # which is how torch reports a full disk
        raise OSError(f"cannot write {out / STATE}, and any earlier one is unchanged: {error}") from error
    finally:
        draft.unlink(missing_ok=True)


def read_state(out: Path, given: dict[str, Any], digest: str) -> dict[str, Any]:
    if not (out / STATE).exists():
        raise FileNotFoundError(f"there is no run to resume: {out / STATE} is missing")
    try:
        state = torch.load(out / STATE, "cpu", weights_only=True)
    except Exception as error:  # it depends on where the damage is
        raise ValueError(f"{out / STATE} is cut off or damaged") from error
    for name, value in given.items():
        if name != "steps" and value != state["run"][name]:
            raise ValueError(f"--{name.replace('_', '-')} was {state['run'][name]} in this run, not {value}")
    if state["digest"] != digest:
        raise ValueError("this run was on another text")
    if state["world"] != WORLD:
        raise ValueError(f"this run had {state['world']} processes, not {WORLD}")
    if state["step"] >= given.get("steps", state["run"]["steps"]):
        raise ValueError(f"this run has done its {state['step']} steps; give more --steps to go on")
    return state


def main(
    file: Path,
    out: Annotated[Path, typer.Option(help="The folder to save the model in.")],
    model: Annotated[str | None, typer.Option(help="Start from this hub name or folder, not from scratch.")] = None,
    overwrite: Annotated[bool, typer.Option(help="Allow --out to be a folder that is in use.")] = False,
    resume: Annotated[bool, typer.Option(help="Continue the run in --out, with its options.")] = False,
    steps: Annotated[int | None, typer.Option(min=1, show_default="300")] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, show_default="16", help="Rows for each process.")] = None,
    length: Annotated[int | None, typer.Option(min=2, show_default="64", help="Tokens in a row.")] = None,
    learning_rate: Annotated[float | None, typer.Option(min=0, help="3e-3 from scratch, else 5e-5.")] = None,
    width: Annotated[int | None, typer.Option(min=2, show_default="128")] = None,
    layers: Annotated[int | None, typer.Option(min=1, show_default="2")] = None,
    save_every: Annotated[int, typer.Option(min=1, help="Steps between saves.")] = 100,
    seed: Annotated[int | None, typer.Option(show_default="0")] = None,
) -> None:
    """Train a decoder on FILE, in which blank lines separate the documents."""
    if out.exists() and any(out.iterdir()) and not (overwrite or resume):
        raise FileExistsError(f"{out} already exists and is not empty; pass --resume, or --overwrite to save into it")
    check_destination(out)
    text, values = read_text(file), (model, steps, batch_size, length, learning_rate, width, layers, seed)
    digest = hashlib.sha256(text.encode()).hexdigest()
    given: dict[str, Any] = {name: value for name, value in zip(Run._fields, values, strict=True) if value is not None}
    state: dict[str, Any] = read_state(out, given, digest) if resume else {"run": {}, "step": 0}
    run, done = Run(**state["run"] | given), state["step"]
    steps, batch_size, length = run.steps, run.batch_size, run.length

    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.manual_seed(run.seed)
    source = out if resume else model
    decoder, tokenizer = (
        (tf.load(source, dtype=torch.float32), tf.load_tokenizer(source))
        if source
        else from_scratch(text, length, run.width, run.layers)
    )
    if not isinstance(decoder, tf.Decoder):
        raise ValueError(f"{model} is not a decoder")
    if length > (decoder.config.context or length):
        raise ValueError(f"--length {length} is more than the model's context of {decoder.config.context}")
    training, held_out = split(file, encode(text, tokenizer, decoder.config), length)
    del text
    out.mkdir(parents=True, exist_ok=True)

    trained: nn.Module = decoder.to(device).train()
    optimizer = torch.optim.AdamW(decoder.parameters(), betas=(0.9, 0.95), fused=True)
    if resume:
        decoder.load_state_dict(state["weights"])
        optimizer.load_state_dict(state["optimizer"])
    del state
    if WORLD > 1:
        dist.init_process_group(device_id=device if device.type == "cuda" else None)
        trained = nn.parallel.DistributedDataParallel(decoder)

    # Ctrl-C only asks to stop, so that the model is saved between steps, and every process stops at the same one.
    interrupted, is_state_ours = threading.Event(), resume
    signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn())
    with Progress(*columns, disable=RANK > 0) as progress:

        def evaluate_and_save(step: int) -> None:
            nonlocal is_state_ours
            if RANK > 0:
                return
            loss = held_out_loss(decoder, held_out, length, batch_size)
            if not math.isfinite(loss):
                raise ValueError(f"the loss is {loss} at step {step}, so nothing was saved; lower --learning-rate")
            if step > done:
                if not is_state_ours:  # an overwritten run's would not fit the new model
                    (out / STATE).unlink(missing_ok=True)
                    is_state_ours = True
                decoder.save(out, tokenizer)
                where = {"run": run._asdict(), "step": step, "digest": digest, "world": WORLD}
                write_state(out, where | {"weights": decoder.state_dict(), "optimizer": optimizer.state_dict()})
            progress.console.print(f"step {step}: held-out loss {loss:.3f}{', saved' * (step > done)}", highlight=False)

        evaluate_and_save(done)
        bar, started = progress.add_task("", total=steps, completed=done), time.perf_counter()
        for step in range(done + 1, steps + 1):
            torch.manual_seed(run.seed_at(step))
            optimizer.param_groups[0]["lr"] = run.rate_at(step)
            starts = torch.randint(len(training.tokens) - length + 1, (batch_size,))
            loss = loss_of(trained, training.windows(starts, length, device))
            loss.backward()
            nn.utils.clip_grad_norm_(decoder.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

            news = torch.stack((loss.detach() / WORLD, loss.new_tensor(interrupted.is_set())))
            if WORLD > 1:
                dist.all_reduce(news)
            mean_loss, stop = news.tolist()
            speed = (step - done) * batch_size * length * WORLD / (time.perf_counter() - started)
            progress.update(bar, advance=1, description=f"loss {mean_loss:.3f}  {speed:,.0f} tokens/s")
            if stop or step % save_every == 0 or step == steps:
                evaluate_and_save(step)
            if stop:
                break
    if WORLD > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    try:
        typer.run(main)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")

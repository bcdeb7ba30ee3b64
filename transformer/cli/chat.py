"""tritonformer chat"""

import io
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

import torch
import typer
from tokenizers import Tokenizer

from ..nn.generation import Sampling
from ..nn.prefix_cache import PrefixCache
from ..nn.stacks import Decoder
from ..ops import backends
from .conversation import Messages, prompt_of
from .generate import PenaltyOption, SeedOption, TopKOption, TopPOption, generator_of, text_of
from .runtime import Backend, BackendOption, ModelOption, open_model, what_runs
from .terminal import printable, report

CLEAR = "/clear"
MAX_NEW_TOKENS = 2048


def _lines() -> Iterator[str]:
    """At a terminal, Ctrl-C drops the line, since one meant for an answer may come just too late."""
    if not sys.stdin.isatty():
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict")
        yield from sys.stdin
        return
    with suppress(ImportError):
        import readline  # noqa: F401 (which gives `input` its editing and history)
    report(f"Ctrl-C stops an answer, {CLEAR} starts again, and Ctrl-D leaves.")
    while True:
        try:
            yield input("> ")
        except KeyboardInterrupt:
            print()
        except EOFError:
            print()
            return


@dataclass
class _Chat:
    cache: PrefixCache
    tokenizer: Tokenizer
    sampling: Sampling
    generator: torch.Generator
    max_new_tokens: int
    messages: Messages

    def answer(self, question: str) -> None:
        """An answer that is interrupted is kept as far as it was shown. On an error nothing is kept."""
        model, asked = self.cache.model, [*self.messages, {"role": "user", "content": question}]
        own_end = self.tokenizer.token_to_id(model.origin.notes.get("eos_token", ""))
        ends, tokens, pieces = [*model.config.eos_token_ids, *([] if own_end is None else [own_end])], [], []
        try:
            prompt, context = prompt_of(self.tokenizer, model.origin.notes, asked), model.config.context
            room = self.max_new_tokens if context is None else min(self.max_new_tokens, context - len(prompt))
            if room <= 0:
                raise ValueError(
                    f"the context is full: with this message the conversation has {len(prompt)} tokens, "
                    f"and the model takes {context}. {CLEAR} starts a new one"
                )

            def words() -> Iterator[int]:
                for token in self.cache.stream(prompt, room, self.sampling, self.generator, ends):
                    if token not in ends:
                        tokens.append(token)
                        yield token

            for piece in text_of(words(), self.tokenizer):
                pieces.append(piece)
                print(printable(piece), end="", flush=True)
            print(flush=True)
            if len(tokens) == room:
                cause = "--max-new-tokens" if room == self.max_new_tokens else f"the model's context of {context}"
                report(f"the answer was cut off at {room} tokens by {cause}", "yellow")
        except KeyboardInterrupt:
            print(flush=True)
            report("stopped", "yellow")
        self.messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]


def chat(
    model: ModelOption = "HuggingFaceTB/SmolLM2-135M-Instruct",
    backend: BackendOption = Backend.auto,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help=f"Of an answer; else {MAX_NEW_TOKENS}.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 always takes the likeliest token.")] = None,
    top_k: TopKOption = None,
    top_p: TopPOption = None,
    repetition_penalty: PenaltyOption = None,
    seed: SeedOption = None,
) -> None:
    """Talk with an instruct model, a line at a time. Options that are not given are the checkpoint's."""
    stack, tokenizer = open_model(model, backend)
    if not isinstance(stack, Decoder) or "chat_template" not in stack.origin.notes:
        raise ValueError(f"{model} is no decoder with a chat template; try `tritonformer generate`")
    given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "repetition_penalty": repetition_penalty}
    settings: dict[str, Any] = {
        name: getattr(stack.config, name) if value is None else value for name, value in given.items()
    }
    limit = max_new_tokens or stack.config.max_new_tokens or MAX_NEW_TOKENS
    opening = [] if system is None else [{"role": "system", "content": system}]
    talk = _Chat(PrefixCache(stack), tokenizer, Sampling(**settings), generator_of(seed), limit, opening)

    with backends.backend(backend.value):
        report(f"{model}, with {what_runs(stack.device)}")
        for line in filter(None, map(str.strip, _lines())):
            try:
                if line == CLEAR:
                    talk.messages = opening
                else:
                    talk.answer(line)
            except ValueError as error:
                if not sys.stdin.isatty():
                    raise
                report(f"error: {error}", "red")

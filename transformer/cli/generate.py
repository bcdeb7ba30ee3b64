"""tritonformer generate"""

from collections.abc import Iterable, Iterator
from itertools import chain, tee
from typing import Annotated, Any

import torch
import typer
from tokenizers import Tokenizer

from ..nn.generative import Generative
from ..nn.stacks import Decoder
from ..ops import backends
from .runtime import Backend, BackendOption, ModelOption, encode, open_model, what_runs
from .terminal import printable, report

TopKOption = Annotated[int | None, typer.Option(help="Sample among this many likeliest tokens.")]
TopPOption = Annotated[float | None, typer.Option(help="Sample among the likeliest that add up to this.")]
PenaltyOption = Annotated[float | None, typer.Option(help="Above 1, makes earlier tokens less likely.")]
SeedOption = Annotated[int | None, typer.Option(min=0, max=2**63, help="Makes sampling repeatable.")]


def generator_of(seed: int | None) -> torch.Generator:
    generator = torch.Generator()
    return generator.manual_seed(generator.seed() if seed is None else seed)


def text_of(tokens: Iterable[int], tokenizer: Tokenizer) -> Iterator[str]:
    """The text in pieces, each as soon as its last character is whole.

    tokenizers' DecodeStream fails when a stray byte changes how the bytes before it decode.
    """
    shown: list[int] = []  # the last piece's tokens, on which the next one's spacing depends
    waiting: list[int] = []

    def piece() -> str:
        before, after = tokenizer.decode(shown), tokenizer.decode(shown + waiting)
        return after.removeprefix(before) if after.startswith(before) else tokenizer.decode(waiting)

    for token in tokens:
        waiting.append(token)
        if (text := piece()) and not text.endswith("\N{REPLACEMENT CHARACTER}"):
            yield text
            shown, waiting = waiting, []
    yield piece()


def generate(
    prompt: str,
    model: ModelOption = "openai-community/gpt2",
    backend: BackendOption = Backend.auto,
    max_new_tokens: int = 40,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 0.0,
    top_k: TopKOption = None,
    top_p: TopPOption = None,
    repetition_penalty: PenaltyOption = None,
    seed: SeedOption = None,
) -> None:
    """Continue PROMPT with a decoder, or answer it with an encoder-decoder."""
    stack, tokenizer = open_model(model, backend)
    if not isinstance(stack, Generative):
        raise ValueError(f"{model} is an encoder, which cannot generate; try `tritonformer fill`")
    ids = encode(tokenizer, prompt, stack.device)
    options: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    options |= {"repetition_penalty": repetition_penalty, "generator": generator_of(seed)}

    with backends.backend(backend.value):
        tokens, again = tee(map(int, stack.stream(ids, max_new_tokens=max_new_tokens, **options)))
        report(f"{model}, with {what_runs(stack.device)}")
        for text in text_of(chain(ids[0].tolist(), tokens) if isinstance(stack, Decoder) else tokens, tokenizer):
            print(printable(text), end="", flush=True)
    print()
    new = list(again)
    if new and not tokenizer.decode(new).strip() and "chat_template" in stack.origin.notes:
        report("the model ended at once. It is an instruct model: ask it through `tritonformer chat`", "yellow")

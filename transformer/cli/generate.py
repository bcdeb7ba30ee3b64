"""tritonformer generate"""

from itertools import chain
from typing import Annotated

import torch
import typer
from tokenizers.decoders import DecodeStream

from ..nn.generative import Generative
from ..nn.stacks import Decoder
from ..ops import backends
from .runtime import Backend, BackendOption, ModelOption, encode, open_model, what_runs
from .terminal import printable, report


def generate(
    prompt: str,
    model: ModelOption = "openai-community/gpt2",
    backend: BackendOption = Backend.auto,
    max_new_tokens: int = 40,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(help="Sample among this many likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample among the likeliest that add up to this.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63, help="Makes sampling repeatable.")] = None,
) -> None:
    """Continue PROMPT with a decoder, or answer it with an encoder-decoder."""
    stack, tokenizer = open_model(model, backend)
    if not isinstance(stack, Generative):
        raise ValueError(f"{model} is an encoder, which cannot generate; try `tritonformer fill`")
    ids = encode(tokenizer, prompt, stack.device)
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if seed is None else seed)

    with backends.backend(backend.value):
        tokens = stack.stream(
            ids, max_new_tokens=max_new_tokens, temperature=temperature, top_k=top_k, top_p=top_p, generator=generator
        )
        report(f"{model}, with {what_runs(stack.device)}")
        # A character can span several tokens; the stream gives nothing until its last arrives.
        text = DecodeStream(skip_special_tokens=True)
        for token in chain(ids[0], tokens) if isinstance(stack, Decoder) else tokens:
            print(printable(text.step(tokenizer, int(token)) or ""), end="", flush=True)
    print()

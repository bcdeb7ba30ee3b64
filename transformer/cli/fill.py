"""tritonformer fill"""

import re
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..families.origin import mask_token_of
from ..ops import backends
from .runtime import Backend, BackendOption, ModelOption, encode, open_model, what_runs
from .terminal import printable, report

MASKS = re.compile(r"\[MASK]|<mask>")  # either serves for any model


def fill(
    text: str,
    model: ModelOption = "google-bert/bert-base-uncased",
    backend: BackendOption = Backend.auto,
    top_k: Annotated[int, typer.Option(min=1, help="How many words to list.")] = 5,
) -> None:
    """List the likeliest words for each \\[MASK] in TEXT."""
    if not MASKS.search(text):
        raise ValueError("the text has no [MASK] to fill")
    stack, tokenizer = open_model(model, backend)
    own_mask = mask_token_of(tokenizer)
    if stack.config.head != "masked_token" or own_mask is None:
        raise ValueError(f"{model} does not predict masked tokens")
    ids, mask_id = encode(tokenizer, MASKS.sub(own_mask, text), stack.device), tokenizer.token_to_id(own_mask)
    with backends.backend(backend.value), torch.no_grad():
        shares = stack(ids).logits[ids == mask_id].float().softmax(-1)
        report(f"{model}, with {what_runs(stack.device)}")

    for number, row in enumerate(shares, start=1):
        table = Table(f"mask {number}", "probability")
        for share, token in zip(*row.topk(min(top_k, len(row))), strict=True):
            table.add_row(Text(printable(tokenizer.decode([int(token)], skip_special_tokens=False))), f"{share:.1%}")
        Console().print(table)

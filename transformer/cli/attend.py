"""tritonformer attend"""

import math
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

from ..nn.stacks import EncoderDecoder
from ..ops import backends
from .runtime import Backend, BackendOption, ModelOption, encode, open_model
from .terminal import printable, report

MAX_TOKENS = 64  # more could not be read on the axes
HEADS_ACROSS = 4


def _draw(weights: np.ndarray, labels: list[str], title: str, out: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and no other command needs it

    across = min(HEADS_ACROSS, len(weights))
    down, side = math.ceil(len(weights) / across), 1.2 + 0.16 * len(labels)
    figure = Figure(figsize=(across * side + 1, down * side + 0.8), layout="constrained")
    for head, head_weights in enumerate(weights):
        axes = figure.add_subplot(down, across, head + 1)
        image = axes.imshow(head_weights, vmin=0, vmax=1, cmap="Blues")
        axes.set_title(f"head {head}", fontsize=10)
        axes.set_xticks(range(len(labels)), labels, rotation=90, fontsize=8, parse_math=False)
        axes.set_yticks(range(len(labels)), labels, fontsize=8, parse_math=False)
    figure.colorbar(image, ax=figure.axes, shrink=0.6, label="attention weight")
    figure.suptitle(title, parse_math=False)
    figure.supxlabel("key: the token attended to", fontsize=10)
    figure.supylabel("query: the token attending", fontsize=10)
    figure.savefig(out, dpi=100)


def attend(
    text: str,
    out: Annotated[Path, typer.Option(help="The picture to write: .png, .svg or .pdf.")] = Path("map.png"),
    model: ModelOption = "google-bert/bert-base-uncased",
    backend: BackendOption = Backend.auto,
    layer: Annotated[int, typer.Option(help="Counted from 0; negative counts from the last.")] = 0,
    overwrite: Annotated[bool, typer.Option(help="Replace --out if it exists.")] = False,
) -> None:
    """Draw one layer's attention over TEXT, a heat map for each head. An encoder-decoder shows its encoder."""
    if out.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--out must end in .png, .svg or .pdf, not {out.name}")
    if out.exists() and not overwrite:
        raise FileExistsError(f"{out} already exists; pass --overwrite to replace it")
    stack, tokenizer = open_model(model, backend)
    n_layers = stack.config.n_layers
    if not -n_layers <= layer < n_layers:
        raise ValueError(f"{model} has layers 0 to {n_layers - 1}, not {layer}")
    ids = encode(tokenizer, text, stack.device)
    if ids.shape[1] > MAX_TOKENS:
        raise ValueError(f"the text has {ids.shape[1]} tokens, and a map has room for {MAX_TOKENS}")

    with backends.backend(backend.value), torch.no_grad():
        if isinstance(stack, EncoderDecoder):
            layers = stack(ids, decoder_input_ids=ids[:, :1], output_attentions=True).encoder_attentions
        else:
            layers = stack(ids, output_attentions=True).attentions
    words = (tokenizer.decode([token], skip_special_tokens=False) for token in ids[0].tolist())
    labels = [printable(word).replace("\n", "\\n").strip() or "␣" for word in words]
    _draw(layers[layer][0].float().cpu().numpy(), labels, printable(f"{model}, layer {layer % n_layers}"), out)
    report(f"wrote {out}")

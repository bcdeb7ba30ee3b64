"""What the commands share: choosing a device and back end, and loading a model onto it."""

import os
from enum import Enum
from typing import Annotated, Any

import torch
import typer
from tokenizers import Tokenizer

from ..checkpoints.loading import load
from ..checkpoints.tokenizer import load_tokenizer
from ..ops import backends


class Backend(str, Enum):
    auto = "auto"
    triton = "triton"
    reference = "reference"


ModelOption = Annotated[str, typer.Option(help="A name on the Hugging Face hub, or a folder.")]
BackendOption = Annotated[Backend, typer.Option(help="With no GPU, auto is the reference, and triton the interpreter.")]


def prepare_device(backend: Backend) -> torch.device:
    """Must run before anything imports Triton."""
    if backend is Backend.triton and not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
    on_gpu = torch.cuda.is_available() and not backends.kernels_take_cpu_tensors()
    device = torch.device("cuda" if on_gpu else "cpu")
    obstacle = backends.obstacle_to(torch.empty(0, device=device))
    if backend is Backend.triton and obstacle is not None:
        raise ValueError(f"the kernels cannot run here: {obstacle}")
    return device


def what_runs(device: torch.device) -> str:
    place = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    if not backends.runs_kernels(torch.empty(0, device=device)):
        return f"the naive PyTorch reference on {place}"
    return f"Triton kernels on {place}" + (", through Triton's interpreter" if device.type == "cpu" else "")


def open_model(name: str, backend: Backend) -> tuple[Any, Tokenizer]:
    return load(name, device=prepare_device(backend)), load_tokenizer(name)


def encode(tokenizer: Tokenizer, text: str, device: torch.device) -> torch.Tensor:
    text.encode()  # raises a clear error for undecodable bytes on the command line
    if not tokenizer.encode(text, add_special_tokens=False).ids:
        raise ValueError("the prompt is empty")
    return torch.tensor([tokenizer.encode(text).ids], device=device)

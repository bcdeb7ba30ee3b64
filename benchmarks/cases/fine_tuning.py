"""A training step of a transformers model on packed documents: swapped, as it is, compiled, and under Liger."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor, nn
from transformers.models.qwen3 import modeling_qwen3

import tritonformer as tf

from ..timing import DEVICE
from .case import DTYPE, OURS, Case, Problem, Run, compiled, error_from, installed

QWEN3 = {"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28}
QWEN3 |= {"num_attention_heads": 16, "num_key_value_heads": 8, "tie_word_embeddings": True}
TOY = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
TOY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
DOCUMENTS = (3911, 187, 1460, 733, 2648, 96, 5210, 1024, 1115)  # 16,384 tokens


class Lora(nn.Module):
    """PEFT's arithmetic, for machines that lack it."""

    def __init__(self, base: nn.Linear, rank: int = 16) -> None:
        super().__init__()
        self.base, self.in_features = base, base.in_features
        self.down = nn.Linear(base.in_features, rank, False, dtype=DTYPE)
        self.up = nn.Linear(rank, base.out_features, False, dtype=DTYPE)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x)) * 2


def qwen3(fields: dict[str, Any], lora: bool, device: str) -> Any:
    """Equal calls give equal weights. As is usual at this length, layers are run again in the backward pass."""
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.Qwen3Config(**fields, use_cache=False)
        model = transformers.Qwen3ForCausalLM._from_config(config, attn_implementation="sdpa", dtype=DTYPE)
        if lora:
            for parent in list(model.requires_grad_(False).model.layers.modules()):
                for name, child in list(parent.named_children()):
                    if isinstance(child, nn.Linear):
                        setattr(parent, name, Lora(child))
    model.gradient_checkpointing_enable()
    return model.train()


def packed_batch(documents: tuple[int, ...], vocab_size: int, device: str) -> dict[str, Tensor]:
    positions = torch.cat([torch.arange(length, device=device) for length in documents])[None]
    ids = torch.randint(vocab_size, positions.shape, device=device)
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}


def _step(fields: dict[str, Any], documents: tuple[int, ...], lora: bool) -> Problem:
    batch, build = packed_batch(documents, fields["vocab_size"], DEVICE), partial(qwen3, fields, lora, DEVICE)

    def stepper(change: Callable[[Any], Any] = lambda model: model) -> Run:
        # Each peer brings its own weights and optimiser, so that its peak memory includes them.
        model = change(build())
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.0, fused=True)

        def step() -> Tensor:
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step

    def under_liger() -> Run:
        """It patches the family's module, which the other peers must find as it was."""
        apply = installed("liger_kernel.transformers", "apply_liger_kernel_to_qwen3")
        with patch.dict(scope := vars(modeling_qwen3)):
            step = stepper(lambda model: apply(model=model) or model)
            return patch.dict(scope, dict(scope))(step)

    peers: Any = {
        OURS: partial(stepper, partial(tf.swap, fuse_loss=True)),
        "transformers SDPA": stepper,
        "transformers compiled": partial(stepper, compiled),
        "Liger with SDPA": under_liger,
    }
    return Problem(peers, error_from(lambda: build()(**batch).loss))


def fine_tuning_cases(toy: bool) -> Iterator[Case]:
    fields, documents = (TOY, (5, 15)) if toy else (QWEN3, DOCUMENTS)
    yield Case("swap(Qwen3 1.7B), LoRA step, 16k packed tokens", partial(_step, fields, documents, True), "swap")
    if not toy:
        yield Case("swap(Qwen3 1.7B), full step, 16k packed tokens", partial(_step, fields, documents, False), "swap")
        yield Case("swap(Qwen3 1.7B), LoRA step, 700 tokens", partial(_step, fields, (700,), True))

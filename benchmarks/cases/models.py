"""Whole models with random weights at real sizes, beside transformers."""

import copy
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import tritonformer as tf

from ..timing import DEVICE
from .case import DTYPE, OURS, Case, Problem, Run, compiled, error_from, random, with_backward

_NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
_SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
_LLAMA_8B = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
_ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "GPT-2": ("GPT2LMHeadModel", _NO_DROPOUT),
    "SmolLM2": ("LlamaForCausalLM", _SMOLLM2),
    "Llama 8B": ("LlamaForCausalLM", _LLAMA_8B),
    "BERT": ("BertModel", {}),
}
_TOY = {
    "vocab_size": 64,
    "hidden_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 3,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def _twins(name: str, toy: bool, dtype: torch.dtype) -> tuple[Any, Any]:
    """Our model and transformers', with SDPA, on the same weights."""
    architecture, fields = _ARCHITECTURES[name]
    kind = getattr(transformers, architecture)
    if toy:
        fields = fields | _TOY | ({} if name == "GPT-2" else {"intermediate_size": 64})
    with torch.device(DEVICE):
        theirs = kind._from_config(kind.config_class(**fields), attn_implementation="sdpa", dtype=dtype)
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        return tf.load(folder, device=DEVICE, dtype=dtype), theirs.eval()


def _on_reference(run: Run) -> Run:
    return tf.backend("reference")(run)


def _generation(name: str, batch: int, toy: bool) -> Problem:
    ours, theirs = _twins(name, toy, DTYPE)
    prompt, n_new = torch.randint(3, 60, (batch, 4 if toy else 32), device=DEVICE), 3 if toy else 128
    generate = partial(ours.generate, prompt, max_new_tokens=n_new, eos_token_id=None)

    def through_transformers(**options: Any) -> Run:
        options |= {"max_new_tokens": n_new, "min_new_tokens": n_new, "do_sample": False, "pad_token_id": 0}
        return lambda: theirs.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[:, -n_new:]

    @torch.no_grad()
    def error(tokens: Tensor) -> float:
        """Near ties let peers diverge, so each token is judged by how far its logit falls short of the best."""
        logits = theirs(torch.cat((prompt, tokens), 1)).logits[:, -n_new - 1 : -1].float()
        shortfall = logits.amax(2) - logits.gather(2, tokens[..., None])[..., 0]
        return (shortfall / logits.amax(2).abs()).mean().item()

    peers: Any = {
        OURS: lambda: generate,
        "naive": lambda: _on_reference(generate),
        "transformers eager": through_transformers,
        # On a GPU, transformers compiles the step by itself once the cache is static.
        "transformers compiled": partial(through_transformers, cache_implementation="static"),
    }
    # A step reads one row of an embedding, and the whole of the head, which may be the same tensor.
    products = [module for module in ours.modules() if isinstance(module, nn.Linear)]
    return Problem(peers, error, bytes_moved=n_new * sum(module.weight.nbytes for module in products))


def generation_cases(toy: bool) -> Iterator[Case]:
    for name, batch in (("GPT-2", 1), ("SmolLM2", 1), *(() if toy else (("GPT-2", 16),))):
        yield Case(
            f"generate, {name}, batch {batch}",
            partial(_generation, name, batch, toy),
            "generation" if batch == 1 else None,
            headline=(name, batch) == ("GPT-2", 1) and not toy,
        )
    if not toy:
        yield Case("generate, Llama 8B's shape, batch 1", partial(_generation, "Llama 8B", 1, toy), "bandwidth")


def _encoder(batch: int, length: int, padded: bool, toy: bool, as_backend: bool = False) -> Problem:
    ours, theirs = _twins("BERT", toy, DTYPE)
    if as_backend:
        tf.huggingface.register()
        ours = copy.deepcopy(theirs)
        ours.set_attn_implementation("tritonformer")
    ids = torch.randint(60, (batch, length), device=DEVICE)
    # From a tenth to seven tenths of the length: 60% padding in all.
    lengths = (torch.linspace(0.1, 0.7, batch, device=DEVICE) * length).round().clamp(min=1)
    mask = torch.arange(length, device=DEVICE) < (lengths[:, None] if padded else torch.full_like(ids, length))

    def encode(model: Any) -> Run:
        return torch.no_grad()(lambda: model(ids, attention_mask=mask).last_hidden_state)

    peers: Any = {
        OURS: lambda: encode(ours),
        "naive": lambda: _on_reference(encode(ours)),
        "transformers eager": lambda: encode(theirs),
        "transformers compiled": lambda: encode(compiled(theirs)),
    }
    return Problem(peers, error_from(lambda: encode(copy.deepcopy(theirs).float())()[mask], mask))


def _swapped(toy: bool) -> Problem:
    batch, length, width = (1, 20, 64) if toy else (16, 1024, 768)
    layer = nn.TransformerEncoderLayer(
        width, width // 64, 4 * width, 0.0, "gelu", batch_first=True, device=DEVICE, dtype=DTYPE
    )
    x = random(batch, length, width)
    layers = {OURS: tf.swap(copy.deepcopy(layer)), "eager": layer, "torch.compile": compiled(layer)}
    peers: Any = {
        name: partial(with_backward, partial(each, x), [x, *each.parameters()]) for name, each in layers.items()
    }
    return Problem(peers, error_from(lambda: copy.deepcopy(layer).float()(x.float())))


def encoder_cases(toy: bool) -> Iterator[Case]:
    batch, length = (3, 10) if toy else (64, 512)
    yield Case("BERT, 60% padding", partial(_encoder, batch, length, True, toy), "padding")
    yield Case("BERT in transformers, as its back end", partial(_encoder, batch, length, True, toy, as_backend=True))
    yield Case("swap(nn.TransformerEncoderLayer)", partial(_swapped, toy))
    if not toy:
        yield Case("BERT, one sentence", partial(_encoder, 1, 37, False, toy))


def _training_step(compile_ours: bool, toy: bool) -> Problem:
    ours, theirs = (model.cpu().train() for model in _twins("GPT-2", toy, torch.float32))
    theirs.config.use_cache = False
    ids = torch.randint(ours.config.vocab_size, (1, 20) if toy else (16, 1024), device=DEVICE)

    def stepper(original: nn.Module, wrap: Callable[[Any], Any] = lambda model: model) -> Run:
        # Each peer brings its own weights and optimiser to the device, so that its peak memory includes them.
        model = copy.deepcopy(original).to(DEVICE)
        optimizer, forward = torch.optim.AdamW(model.parameters(), 0.0, fused=True), wrap(model)

        def step() -> Tensor:
            with torch.autocast(DEVICE, DTYPE):
                loss = forward(ids, labels=ids).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step

    peers: Any = {
        OURS: partial(stepper, ours, compiled) if compile_ours else partial(stepper, ours),
        "naive": lambda: _on_reference(stepper(ours)),
        "transformers eager": partial(stepper, theirs),
        "transformers compiled": partial(stepper, theirs, compiled),
    }
    flops = 6 * ids.numel() * sum(parameter.numel() for parameter in ours.parameters())
    return Problem(peers, error_from(lambda: copy.deepcopy(theirs).to(DEVICE)(ids, labels=ids).loss), flops)


def training_cases(toy: bool) -> Iterator[Case]:
    yield Case("GPT-2 training step", partial(_training_step, False, toy), "training")
    if not toy:
        yield Case("GPT-2 training step under torch.compile", partial(_training_step, True, toy))

"""Tiny models of the families that `swap` must cover, and what it should move in each."""

import copy
from typing import NamedTuple

import torch
import transformers

import tritonformer as tf
from tests.support import DEVICE, assert_close, padded_batch, randomized

TOKENS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = TOKENS | {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
GROUPED = SIZES | {"num_key_value_heads": 1, "head_dim": 16}
TWO_KINDS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}


class Family(NamedTuple):
    """With the launches of a forward pass."""

    architecture: str
    fields: dict
    attention: int = 1
    norms: int = 3
    networks: int = 1
    rotations: int = 2


FAMILIES = {
    "llama": Family("LlamaForCausalLM", GROUPED | {"tie_word_embeddings": True}),
    "mistral": Family("MistralForCausalLM", GROUPED | {"sliding_window": 3}),
    "qwen2": Family("Qwen2ForCausalLM", GROUPED),
    "qwen3": Family("Qwen3ForCausalLM", GROUPED, norms=5),
    "gemma2": Family(
        "Gemma2ForCausalLM",
        GROUPED | TWO_KINDS | {"sliding_window": 3, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
        *(2, 9, 2, 4),
    ),
    "gemma3": Family("Gemma3ForCausalLM", GROUPED | TWO_KINDS | {"sliding_window": 3}, 2, 13, 2, 4),
    "phi3": Family("Phi3ForCausalLM", SIZES | {"partial_rotary_factor": 0.75}),
    "granite": Family("GraniteForCausalLM", GROUPED | {"logits_scaling": 3.0}),
    "gpt2": Family(
        "GPT2LMHeadModel",
        TOKENS | {"n_embd": 32, "n_layer": 1, "n_head": 2, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
        rotations=0,
    ),
    "bert": Family(
        "BertForMaskedLM", SIZES | {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}, 1, 4, 0, 0
    ),
    "modernbert": Family(
        "ModernBertForMaskedLM",
        SIZES | TWO_KINDS | {"local_attention": 4, "mlp_bias": True, "cls_token_id": 1, "sep_token_id": 2},
        *(2, 6, 2, 4),
    ),
    "mixtral": Family(
        "MixtralForCausalLM", GROUPED | {"num_local_experts": 2, "output_router_logits": True}, networks=0
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        GROUPED | {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16},
        *(1, 5, 0),
    ),
}


def eager_model(name, **changes):
    kind = getattr(transformers, FAMILIES[name].architecture)
    config = kind.config_class(**FAMILIES[name].fields | changes)
    torch.manual_seed(0)
    return randomized(kind._from_config(config, attn_implementation="eager")).to(DEVICE).train()


def twins(name, fuse_loss=True, **changes):
    """Swapped, and as it was."""
    eager = eager_model(name, **changes)
    return tf.swap(copy.deepcopy(eager), fuse_loss=fuse_loss), eager


def labelled(lengths, side="right"):
    ids, mask = padded_batch(lengths, side)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def packed(*rows):
    """Each row is the lengths of its documents."""
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows]).to(DEVICE)
    ids = torch.randint(3, 50, positions.shape).to(DEVICE)
    return {
        "input_ids": ids,
        "position_ids": positions,
        "labels": ids.masked_fill(positions == 0, -100),
        "use_cache": False,
    }


def step(model, batch, run=None):
    """The loss and every gradient."""
    model.zero_grad()
    loss = (model if run is None else run)(**batch).loss
    loss.backward()
    return loss.detach(), {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


def assert_same_step(ours, eager, batch):
    assert_close(step(ours, batch), step(eager, batch))


def attention_calls(work):
    return work.launches["attention_forward"] + work.launches["attention_decode"]

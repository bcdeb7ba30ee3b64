"""What transformers' masks become on our back end."""

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import masking_utils as theirs

from tests.dropin.families import FAMILIES, assert_same_step, attention_calls, labelled, packed, step, twins
from tests.support import DEVICE, arange, assert_close, heads, leaves, padded_batch, randn, tensor
from tritonformer import reference
from tritonformer.dropin.huggingface.backend import attention_forward
from tritonformer.dropin.huggingface.masks import StructuredMask, make_mask


def random_mask_options(rng):
    n_slots, size = rng.randint(2, 24), rng.randint(1, 6)
    function = rng.choice(
        (
            theirs.causal_mask_function,
            theirs.bidirectional_mask_function,
            theirs.sliding_window_causal_mask_function(size),
            theirs.sliding_window_bidirectional_mask_function(size),
            theirs.chunked_causal_mask_function(size, tensor([0, 1])),
        )
    )
    n_queries, kv_offset, padding = n_slots, 0, None
    shift = 0
    if rng.random() < 0.3:
        documents = (torch.rand(2, n_slots) < 0.3).cumsum(1).to(DEVICE) % rng.choice((2, 99))
        function = theirs.and_masks(function, theirs.packed_sequence_mask_function(documents))
    else:
        n_queries, kv_offset = rng.choice((n_slots, rng.randint(2, n_slots))), rng.choice((0, 3))
        shift = rng.choice((n_slots - n_queries, rng.randint(0, n_slots - n_queries)))
        if rng.random() < 0.7:
            padding = (torch.rand(2, kv_offset + shift + n_queries) < rng.random()).to(DEVICE)
    sizes = {"batch_size": 2, "q_length": n_queries, "kv_length": n_slots, "kv_offset": kv_offset, "device": DEVICE}
    q_offset = rng.choice((int, tensor))(kv_offset + shift)
    return sizes | {"q_offset": q_offset, "mask_function": function, "attention_mask": padding}


@settings(max_examples=25)
@given(rng=st.randoms(use_true_random=True))
def test_any_mask_gives_eagers_values_and_gradients(rng):
    torch.manual_seed(rng.getrandbits(32))
    options, softcap = random_mask_options(rng), rng.choice((None, None, 2.0))
    inputs = heads(options["q_length"], options["kv_length"], batch=2, kv_heads=rng.choice((1, 2)), v_size=8)
    d_out, results = randn(2, options["q_length"], 2, 8), []
    for attend in (
        lambda q, k, v: attention_forward(nn.Module(), q, k, v, make_mask(**options), softcap=softcap)[0],
        lambda **qkv: reference.attention(**qkv, bias=theirs.eager_mask(**options), softcap=softcap).transpose(1, 2),
    ):
        out = attend(**(trained := leaves(inputs)))
        results.append((out, torch.autograd.grad(out, list(trained.values()), d_out)))
    assert_close(*results)


def test_a_model_that_looks_into_a_mask_finds_eagers():
    options = {"batch_size": 1, "q_length": 6, "kv_length": 6, "device": DEVICE}
    options["mask_function"] = theirs.sliding_window_causal_mask_function(2)
    mask, expected, inputs = make_mask(**options), theirs.eager_mask(**options), heads(6, 6)
    assert isinstance(mask, StructuredMask) and mask.to(DEVICE).contiguous() is mask and mask.computed is None
    for use in (lambda m: expected + m, lambda m: 1 - m, lambda m: torch.cat([m, m]), lambda m: m[0].mT.eq(0), len):
        assert_close(use(mask), use(expected))
    mask[..., 0] = expected[..., 0] = 0
    out, _ = attention_forward(nn.Module(), *inputs.values(), mask)
    assert_close(out.transpose(1, 2), reference.attention(**inputs, bias=expected))


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        sizes = [each.untyped_storage().nbytes() for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        self.size = max([self.size, *sizes])
        return result


BATCHES = {
    "window": lambda n: labelled((n,)),
    "one padding token": lambda n: labelled((n, n - 1)),
    "left padding": lambda n: labelled((n, n // 2), "left"),
    "packed": lambda n: packed((n // 4, n // 2, n // 4)),
}


@pytest.mark.parametrize(
    ("name", "kind"),
    [*(("mistral", kind) for kind in BATCHES), *((name, "left padding") for name in FAMILIES if name != "mistral")],
)
def test_no_tensor_grows_with_the_square_of_the_length(monkeypatch, name, kind):
    """At 32k tokens, so the launches themselves are left out."""
    monkeypatch.setattr("tritonformer.ops.launching._loaded", lambda load: lambda *args: None)
    model, batch = twins(name, max_position_embeddings=2**15)[0], BATCHES[kind](2**15)
    with LargestTensor() as largest:
        step(model, batch)
    assert largest.size <= batch["input_ids"].numel() * 192 * 4  # the widest layer: two experts' gates and ups


@pytest.mark.parametrize("rows", [[(5, 1, 12)], [(5, 13), (18,)]], ids=["one row", "two rows"])
@pytest.mark.parametrize("name", ["qwen3", "mistral"])
def test_packed_rows_run_as_a_ragged_batch(work, always_long, name, rows):
    assert_same_step(*twins(name), packed(*rows))
    assert work.launches["attention_dkdv"] == 1 and not work.launches["attention_block_lists"]


def test_the_collators_offsets_keep_documents_apart():
    examples = [{"input_ids": torch.randint(3, 50, (length,)).tolist()} for length in (4, 7)]
    batch = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(examples)
    batch = {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in batch.items()}
    ours, eager = twins("llama")
    assert_close(step(ours, batch), step(eager, batch | {"use_cache": False}))


@pytest.mark.parametrize("kind", ["padding", "the user's own"])
def test_a_mask_is_planned_once_for_all_layers(work, always_long, kind):
    batch = labelled((20, 18))
    if kind != "padding":
        batch["attention_mask"] = ((arange(20)[:, None] < arange(20) // 2) * -1e30).expand(2, 1, -1, -1)
    assert_same_step(*twins("llama", num_hidden_layers=3), batch)
    assert attention_calls(work) == 3 and work.launches["attention_block_states"] == 1
    # Under an additive mask, each backward pass lists the blocks that its forward pass found to matter.
    assert work.launches["attention_block_lists"] == (2 if kind == "padding" else 1 + 3)


def test_a_mask_that_is_rewritten_behind_torchs_back_is_planned_again(always_long):
    models, batch = twins("llama"), labelled((20,))
    batch["attention_mask"] = mask = torch.zeros(1, 1, 20, 20, device=DEVICE)
    assert_same_step(*models, batch)
    mask.data[..., 3:] = -torch.inf
    assert_same_step(*models, batch)


@pytest.mark.parametrize("name", ["llama", "gemma3"])
@pytest.mark.parametrize("cache", [None, "static"])
def test_a_prompt_read_in_chunks(name, cache):
    ids, mask = padded_batch((9, 4), "left")
    options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= {"prefill_chunk_size": 4, "cache_implementation": cache, "disable_compile": True}
    assert_close(*(model.eval().generate(ids, attention_mask=mask, **options).logits for model in twins(name)))


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_continuous_batching_equals_generate(work, name):
    ours, eager = (model.eval() for model in twins(name, sliding_window=16 if name == "gemma3" else None))
    prompts = [torch.randint(3, 50, (length,)).tolist() for length in (3, 21, 14)]
    page = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    batching = transformers.ContinuousBatchingConfig(**{page: 16}, num_blocks=32, max_batch_tokens=16)
    generation = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1, pad_token_id=0)
    results = ours.generate_batch(prompts, generation, continuous_batching_config=batching, progress_bar=False)
    for prompt, result in zip(prompts, results.values(), strict=True):
        expected = eager.generate(tensor([prompt]), generation_config=generation)[0, len(prompt) :]
        assert result.generated_tokens == expected.tolist()
    assert attention_calls(work) and ours.config._attn_implementation == "tritonformer"
    assert bool(work.launches["attention_cache_update"]) == (name == "llama"), "steps read the pages in place"

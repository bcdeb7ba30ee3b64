"""`swap` on transformers' models."""

import copy
import logging
import pickle

import pytest
import torch
import transformers
from torch import nn
from transformers.models.llama import modeling_llama

import tritonformer as tf
from tests.dropin.families import (
    FAMILIES,
    assert_same_step,
    attention_calls,
    eager_model,
    labelled,
    packed,
    step,
    twins,
)
from tests.support import DEVICE, assert_close, padded_batch, randn, randomized

DECODERS = [name for name in FAMILIES if "bert" not in name]


@pytest.mark.parametrize("name", FAMILIES)
def test_loss_and_every_gradient_equal_eager(work, name):
    assert_same_step(*twins(name), labelled((18, 18)))
    family, launches = FAMILIES[name], work.launches
    assert attention_calls(work) == launches["attention_dkdv"] == family.attention
    assert launches["norm_forward"] == launches["norm_backward"] == family.norms
    assert launches["feed_forward_up"] == launches["feed_forward_backward"] == family.networks
    assert (launches["rotary"], launches["cross_entropy_rows"]) == (2 * family.rotations, 1)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "bert", "modernbert"])
def test_padded_steps_equal_eager(name, side):
    """On the left, the last padding token sees no key and predicts the first real one."""
    assert_same_step(*twins(name), labelled((9, 3), side))


@pytest.mark.parametrize("name", DECODERS)
def test_generated_tokens_equal_eager(work, name):
    ids, mask = padded_batch((5, 2), "left")
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "output_logits": True}
    ours, eager = (
        model.eval().generate(ids, attention_mask=mask, return_dict_in_generate=True, **options)
        for model in twins(name, output_router_logits=False)
    )
    assert_close((ours.sequences, ours.logits), (eager.sequences, eager.logits))
    assert (attention_calls(work), work.launches["rotary"]) == (
        3 * FAMILIES[name].attention,
        3 * FAMILIES[name].rotations,
    )


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "modernbert"])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_mixed_precision_keeps_each_modules_dtype(name, weights):
    results, batch = [], labelled((6, 4))
    for model in twins(name):
        dtypes = []
        for module in model.modules():
            if "Norm" in type(module).__name__ or "MLP" in type(module).__name__:
                module.register_forward_hook(lambda _, args, out, dtypes=dtypes: dtypes.append(out.dtype))
        with torch.autocast(DEVICE, torch.bfloat16, enabled=weights is torch.float32):
            results.append((model.to(weights)(**batch).loss.item(), dtypes))
    assert results[0] == (pytest.approx(results[1][0], rel=0.01), results[1][1])


def lora(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("name", ["qwen3", "phi3"])
@pytest.mark.parametrize("swap_first", [False, True])
def test_under_lora_the_projections_are_called_and_the_gate_is_one_kernel(work, name, swap_first):
    model = eager_model(name)
    ours = lora(tf.swap(model, fuse_loss=True)) if swap_first else tf.swap(lora(model), fuse_loss=True)
    assert_same_step(ours, lora(eager_model(name)), labelled((7, 4)))
    assert [work.launches[each] for each in ("gated_activation", "feed_forward_up", "cross_entropy_rows")] == [2, 0, 1]


class Quantised(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, (self.weight * 8).round() / 8)


def test_a_quantised_projection_is_called(work):
    models = twins("llama")
    for model in models:
        model.model.layers[0].mlp.up_proj.__class__ = Quantised
    assert_same_step(*models, labelled((5, 5)))
    assert work.launches["gated_activation"] == 2


def test_nothing_else_changes(work, tmp_path):
    eager, batch = eager_model("qwen3"), labelled((5, 3))
    ours = type(eager)(eager.config).to(DEVICE)  # which shares that config
    ours.load_state_dict(eager.state_dict())
    parameters, seen = list(ours.parameters()), []
    for module in ours.modules():
        module.register_forward_hook(lambda module, *_: seen.append(module))
    ours(**batch)
    before, seen[:] = list(seen), []

    assert tf.swap(ours, fuse_loss=True) is ours
    ours(**batch)
    assert sorted(map(id, seen)) == sorted(map(id, before)) and repr(ours) == repr(eager)
    assert all(old is new for old, new in zip(parameters, ours.parameters(), strict=True))
    work.launches.clear()
    eager(**batch)
    assert not work.launches
    for folder, model in (("ours", ours), ("eager", eager)):
        model.save_pretrained(tmp_path / folder)
    for saved in (tmp_path / "eager").iterdir():
        assert (tmp_path / "ours" / saved.name).read_bytes() == saved.read_bytes()


def test_copies_pickles_and_a_second_swap_stay_on_the_kernels(work):
    ours, eager = twins("qwen3")
    for model in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), tf.swap(ours, fuse_loss=True)):
        work.launches.clear()
        assert_same_step(model, eager, labelled((4, 4)))
        assert [work.launches[each] for each in ("rotary", "norm_forward", "cross_entropy_rows")] == [4, 5, 1]


def test_modules_under_accelerates_device_hooks_move(work):
    ours, hooks = eager_model("llama"), pytest.importorskip("accelerate.hooks")
    for module in (ours, *(each for each in ours.model.layers.modules() if list(each.parameters()))):
        hooks.add_hook_to_module(module, hooks.ModelHook())
    assert_same_step(tf.swap(ours, fuse_loss=True), eager_model("llama"), labelled((4, 4)))
    assert [work.launches[each] for each in ("rotary", "norm_forward", "gated_activation")] == [4, 3, 2]


def test_it_logs_one_line(caplog):
    with caplog.at_level(logging.INFO, "tritonformer"):
        twins("qwen3")
    assert caplog.messages == [
        "Qwen3ForCausalLM now runs on tritonformer: "
        "attention, rotary embeddings (1), norms (5), feed-forward networks (1), the loss"
    ]


def test_it_warns_if_nothing_moves_and_names_what_it_cannot_do():
    with pytest.warns(UserWarning, match="nothing to move in Linear"):
        tf.swap(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="not str"):
        tf.swap("gpt2")
    model = eager_model("llama")
    with pytest.raises(ValueError, match="language-model head"):
        tf.swap(model.model, fuse_loss=True)
    model.forward = lambda: None
    with pytest.raises(ValueError, match="forward was replaced"):
        tf.swap(model, fuse_loss=True)
    assert model.config._attn_implementation == "eager"


def rms(self, x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.variance_epsilon)


def gated(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


NEAR_MISSES = {
    "input_layernorm": [
        lambda self, x: self.weight * rms(self, x).clamp(-50, 50),
        lambda self, x: (2.0 + self.weight) * rms(self, x),
        lambda self, x: self.weight * x * torch.rsqrt(x.pow(2).mean(-2, keepdim=True) + self.variance_epsilon),
        lambda self, x: self.weight * rms(self, x) * (1.1 if self.training else 1.0),
        lambda self, x: self.weight * (rms(self, x) if x.shape[1] > 1 else x),
        lambda self, x: self.weight * (rms(self, x).clamp(max=9) if x.dtype is torch.float16 else rms(self, x)),
        lambda self, x: self.weight * rms(self, x.to(torch.int32)),
        lambda self, x: (x.clamp_(max=50), self.weight * rms(self, x))[1],
        lambda self, x: (setattr(self, "last_input", x), self.weight * rms(self, x))[1],
    ],
    "mlp": [
        lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x)) + self.up_proj(x)),
        lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x)) * self.gate_proj(x)),
        lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=7.0)) * self.up_proj(x)),
        lambda self, x: gated(self, x) + x,
        lambda self, x: gated(self, x if self.down_proj.weight.is_cpu else -x),
    ],
}


@pytest.mark.parametrize(("part", "index"), [(part, n) for part, each in NEAR_MISSES.items() for n in range(len(each))])
def test_a_module_with_the_same_name_and_other_maths_is_left_alone(part, index):
    model = eager_model("llama")
    module = getattr(model.model.layers[0], part)
    module.__class__ = other = type(type(module).__name__, (type(module),), {"forward": NEAR_MISSES[part][index]})
    tf.swap(model)
    assert type(module) is other


def test_a_module_with_another_name_and_our_maths_moves(work):
    model, x = eager_model("llama"), randn(3, 32)
    model.extra = randomized(modeling_llama.LlamaRMSNorm(32)).to(DEVICE)
    model.extra.__class__ = type("Scaler", (nn.Module,), {"forward": lambda self, x: rms(self, x) * self.weight})
    expected = model.extra(x)
    assert_close(tf.swap(model).extra(x=x), expected)
    assert work.launches["norm_forward"] == 1


@pytest.mark.parametrize("change", ["activation", "interleaved"])
def test_an_activation_or_rotation_that_is_not_ours_stays(work, change):
    config = transformers.CohereConfig if change == "interleaved" else transformers.LlamaConfig
    fields = FAMILIES["llama"].fields | {"hidden_act": "mish" if change == "activation" else "silu"}
    eager = randomized(transformers.AutoModelForCausalLM.from_config(config(**fields))).to(DEVICE).train()
    assert_same_step(tf.swap(copy.deepcopy(eager), fuse_loss=True), eager, labelled((5, 5)))
    assert not work.launches["feed_forward_up" if change == "activation" else "rotary"]


@pytest.mark.parametrize(
    ("name", "batch"),
    [
        ("gemma3", lambda: labelled((9, 4), "left")),
        ("qwen3", lambda: packed((4, 5))),
        ("bert", lambda: labelled((9, 4))),
    ],
    ids=["padded", "packed", "encoder"],
)
def test_it_compiles_whole(work, name, batch):
    (ours, eager), batch = twins(name), batch()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_close(step(ours, batch, compiled), step(eager, batch))
    assert work.launches["attention_dkdv"] == FAMILIES[name].attention
    assert work.launches["cross_entropy_rows"] == (name != "bert")


def test_its_layers_compile_one_by_one(work):
    (ours, eager), batch = twins("mistral"), packed((4, 5))
    ours.model.layers[0].compile(fullgraph=True, backend="aot_eager")
    assert_same_step(ours, eager, batch)
    assert work.launches["rotary"] == 4

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import tritonformer as tf
from benchmarks.offline.work import watch
from tests.support import DEVICE, arange, assert_close, randn, randomized, tensor


def twins(name, *args, **kwargs):
    """Ours and torch's, which must start out equal from one seed."""
    modules = []
    for namespace in (tf, nn):
        torch.manual_seed(0)
        modules.append(randomized(getattr(namespace, name)(*args, **kwargs)).to(DEVICE))
    torch.testing.assert_close(modules[0].state_dict(), modules[1].state_dict(), rtol=0, atol=0)
    return modules


def with_gradients(module, out, *inputs):
    return out, torch.autograd.grad(out.sin().sum(), [*module.parameters(), *inputs])


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@settings(max_examples=50)
@given(rng=st.randoms(use_true_random=True))
def test_multihead_attention_across_its_options(rng):
    def maybe():
        return rng.random() < 0.5

    kind = rng.choice(["self", "cross", "separate", "other widths"])
    widths = {"kdim": 6, "vdim": 10} if kind == "other widths" else {}
    ours, torchs = twins(
        "MultiheadAttention",
        16,
        2,
        bias=maybe(),
        add_bias_kv=maybe(),
        add_zero_attn=maybe(),
        batch_first=maybe(),
        **widths,
    )
    batch, n_queries = rng.choice([(), (2,)]), rng.choice([3, 18])
    n_keys = n_queries if kind == "self" else 7

    def sequence(length, width):
        return randn(*((*batch, length) if ours.batch_first else (length, *batch)), width).requires_grad_()

    def mask(*shape):
        blocked = (torch.rand(shape).to(DEVICE) < 0.3) & (arange(n_keys) > 0)
        return blocked if maybe() else randn(*shape).masked_fill(blocked, -torch.inf)

    query = sequence(n_queries, 16)
    key = query if kind == "self" else sequence(n_keys, ours.kdim)
    value = key if kind in ("self", "cross") else sequence(n_keys, ours.vdim)
    options = {"need_weights": rng.random() < 0.3, "average_attn_weights": maybe()}
    if maybe():
        options["key_padding_mask"] = mask(*batch, n_keys)
    if maybe():
        options["attn_mask"] = mask(*rng.choice([(), (4 if batch else 2,)]), n_queries, n_keys)
    elif maybe():
        options |= {"is_causal": True, "attn_mask": arange(n_queries)[:, None] < arange(n_keys)}

    with watch() as work:
        results = [module(query, key, value, **options) for module in (ours, torchs)]
    assert bool(work.launches) != options["need_weights"]
    assert_close(*results)
    assert_close(
        *(
            with_gradients(module, out, query, key, value)
            for module, (out, _) in zip((ours, torchs), results, strict=True)
        )
    )


def test_multihead_attention_drops_only_in_training():
    module, x = tf.MultiheadAttention(16, 2, dropout=0.5).to(DEVICE), randn(5, 2, 16)
    for training in (True, False):
        first, second = (module.train(training)(x, x, x, need_weights=False)[0] for _ in range(2))
        assert torch.equal(first, second) != training


def test_multihead_attention_names_a_misshapen_mask():
    x = randn(5, 2, 16)
    with pytest.raises(ValueError, match=r"key_padding_mask must have shape \(2, 5\)"):
        tf.MultiheadAttention(16, 2).to(DEVICE)(x, x, x, key_padding_mask=randn(5, 2))


@pytest.mark.parametrize("shape", [12, (3, 12)])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LayerNorm", {}),
        ("LayerNorm", {"bias": False}),
        ("LayerNorm", {"elementwise_affine": False}),
        ("RMSNorm", {}),
        ("RMSNorm", {"eps": 0.1}),
    ],
)
def test_norms(work, name, options, shape):
    x = randn(2, 3, 12).requires_grad_()
    assert_close(*(with_gradients(module, module(x), x) for module in twins(name, shape, **options)))
    assert work.launches["norm_backward"] == 1


def test_the_default_epsilon_of_rms_norm_is_torchs(dtype):
    x = randn(2, 12, dtype=dtype, scale=1e-3)
    torch.testing.assert_close(*(module.to(dtype)(x) for module in twins("RMSNorm", 12)))


@pytest.mark.filterwarnings("ignore:enable_nested_tensor", "ignore:The PyTorch API of nested")
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, nn.GELU("tanh"))])
def test_swap_moves_a_whole_transformer(work, training, norm_first, activation):
    original = nn.Transformer(16, 2, 1, 1, 32, 0.0, activation, batch_first=True, norm_first=norm_first)
    original = randomized(original).to(DEVICE)  # stays in training mode: torch's fast path drops GELU's "tanh"
    model = copy.deepcopy(original).train(training)
    parameters = list(model.parameters())
    assert tf.swap(model) is model
    assert all(before is after for before, after in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == list(original.state_dict())

    source, target, padding = randn(2, 6, 16), randn(2, 4, 16), arange(6) >= tensor([[6], [3]])
    masks = {
        "tgt_mask": model.generate_square_subsequent_mask(4, DEVICE),
        "src_key_padding_mask": padding,
        "memory_key_padding_mask": padding,
    }
    with torch.set_grad_enabled(training):
        ours, torchs = (module(source, target, **masks) for module in (model, original))
    assert work.launches == {"attention_decode": 3, "feed_forward_up": 2, "norm_forward": 7}
    assert_close(ours, torchs)
    if training:
        assert_close(with_gradients(model, ours), with_gradients(original, torchs))
    assert (
        torch.backends.mha.get_fastpath_enabled()
        and original.encoder.layers[0].activation_relu_or_gelu == (not norm_first) + 2 * norm_first
    )


def test_swap_keeps_hooks_even_on_layers_that_it_would_fuse(work):
    layer, calls = nn.TransformerEncoderLayer(16, 2, 32, 0.0).to(DEVICE), []
    layer.norm1.register_forward_hook(lambda *_: calls.append("norm"))
    tf.swap(layer)
    layer.linear1.register_forward_hook(lambda *_: calls.append("linear"))
    layer(randn(3, 1, 16))
    assert calls == ["norm", "linear"] and "feed_forward_up" not in work.launches


def test_swap_leaves_subclasses_and_unknown_activations_to_themselves():
    class Shifted(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x) + 1

    model = nn.Sequential(Shifted(16), nn.TransformerEncoderLayer(16, 2, 32, 0.0, torch.tanh)).to(DEVICE)
    x = randn(3, 1, 16)
    before = model(x)
    assert type(tf.swap(model)[0]) is Shifted
    assert_close(model(x), before)


def test_a_swapped_layer_compiles_whole(work):
    layer, x = tf.swap(nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True).to(DEVICE)), randn(2, 20, 16)
    result = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert set(work.launches) == {"attention_forward", "feed_forward_up", "norm_forward"}
    assert_close(result, layer(x))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@torch.no_grad()
def test_nested_tensors_go_to_torch():
    x = torch.nested.nested_tensor([randn(3, 16), randn(5, 16)])
    assert_close(*(module(x).unbind() for module in twins("LayerNorm", 16)))
    modules = twins("MultiheadAttention", 16, 2, batch_first=True)
    assert_close(*(module.eval()(x, x, x, need_weights=False)[0].unbind() for module in modules))


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("mode", ["training", "eval", "eval without gradients"])
def test_a_mask_overrules_the_causal_hint_wherever_it_does_in_torch(mode, padded):
    original = (
        randomized(nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)).to(DEVICE).train(mode == "training")
    )
    distance = arange(9)[:, None] - arange(9)
    options = {"src_mask": (distance < 0) | (distance > 2), "is_causal": True}
    if padded:
        options["src_key_padding_mask"] = arange(9) >= tensor([[9], [8]])
    x = randn(2, 9, 16)
    with torch.set_grad_enabled(mode != "eval without gradients"):
        assert_close(tf.swap(copy.deepcopy(original))(x, **options), original(x, **options))


def test_an_exported_swapped_layer_has_torchs_gradients(work):
    original = randomized(nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)).to(DEVICE)
    x = randn(2, 20, 16).requires_grad_()
    exported = torch.export.export(tf.swap(copy.deepcopy(original)), (x,)).module()
    results = []
    for module in (exported, original):
        module(x).sin().sum().backward()
        results.append(({name: each.grad for name, each in module.named_parameters()}, x.grad))
        x.grad = None
    assert_close(*results)
    assert {"attention_dkdv", "norm_backward", "feed_forward_backward"} <= set(work.launches)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*deprecated")
def test_older_tracers_work_or_name_the_limit():
    layer, x = tf.swap(nn.TransformerEncoderLayer(16, 2, 32, 0.0).to(DEVICE)), randn(5, 2, 16)
    with tf.backend("auto"):
        assert_close(torch.jit.trace(layer, x)(-x), layer(-x))
    for model in (layer, nn.Sequential(layer), nn.Sequential(layer.norm1)):
        for tracer, name in ((torch.jit.script, "jit.script"), (torch.fx.symbolic_trace, "fx.symbolic_trace")):
            with pytest.raises(RuntimeError, match=f"{name} cannot follow tritonformer"):
                tracer(model)


def test_global_hooks_see_the_layers_that_would_be_fused():
    layer, called = tf.swap(nn.TransformerEncoderLayer(16, 2, 32, 0.0).to(DEVICE)), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: called.append(module)):
        layer(randn(3, 1, 16))
    assert {layer.linear1, layer.dropout, layer.linear2} <= set(called)

"""What every op owes to autograd, torch.func, autocast, torch.compile and torch.export."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import tritonformer as tf
from tests.support import DEVICE, arange, assert_close, forbid_host_reads, padded_batch, randn, tensor, tiny
from tritonformer.ops.gating import gated_activation
from tritonformer.ops.rotary import rotary


def every_attention_option(x):
    heads, length = x[:, None], x.shape[1]
    out, lse = tf.attention(
        heads,
        heads,
        heads,
        causal=True,
        mask=arange(length) != 1,
        bias=x[0, :, :1],
        window=(9, None),
        relative_bias=x.flatten()[None, : 2 * length - 1],
        segment_ids=(arange(length) >= 12).int().expand(2, -1),
        cache_lengths=arange(2) + (length - 2),
        softcap=5.0,
        return_lse=True,
    )
    return out[:, 0] + lse[:, 0, :, None].exp()


def ragged_attention(x):
    heads, offsets = x.flatten(0, 1)[None, None], arange(4) * (x.shape[1] - 3) // 2
    return tf.attention(heads, heads, heads, causal=True, cu_seqlens=offsets, sinks=x[0, 0, :1]).view_as(x)


OPS = {
    "attention": lambda x: tf.attention(*[x[:, None]] * 3),
    "attention options": every_attention_option,
    "ragged attention": ragged_attention,
    "layer_norm": lambda x: tf.layer_norm(x, x[0, 0], x[0, 1]),
    "rms_norm residual": lambda x: torch.stack(tf.rms_norm(x, x[0, 0], residual=x)),
    "feed_forward": lambda x: tf.feed_forward(x, x[0], x[1].T, x[0, :, 0], w_gate=x[1]),
    "gating": lambda x: gated_activation(x, None, "silu"),
    "loss": lambda x: tf.linear_cross_entropy(x[0], x[1], arange(x.shape[1])),
    "token losses": lambda x: tf.linear_cross_entropy(
        x[0], x[1], arange(x.shape[1]), bias=x[0, :, 0], reduction="none", label_smoothing=0.1, softcap=3, z_loss=0.1
    ),
}
every_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


def with_gradient(op, x):
    x = x.detach().requires_grad_()
    out = op(x)
    return out, torch.autograd.grad(out.square().sum(), x)[0]


@every_op
def test_compiles_whole_at_any_length(work, op):
    torch.compiler.reset()
    compiled = torch.compile(op, fullgraph=True, backend="aot_eager")
    for length in (20, 23):
        x = randn(2, length, 16, scale=0.5)
        expected, eager_launches = with_gradient(op, x), work.launches.total()
        work.launches.clear()
        torch.testing.assert_close(with_gradient(compiled, x), expected)
        assert work.launches.total() == eager_launches > 0
        work.launches.clear()


def test_compiles_with_inductor(work):
    def all_ops(x):
        return sum(op(x).mean() for op in OPS.values())

    x = randn(2, 20, 16, scale=0.5)
    result = with_gradient(torch.compile(all_ops, fullgraph=True), x)
    assert {"attention_dkdv", "norm_backward", "feed_forward_backward", "cross_entropy_rows"} <= set(work.launches)
    torch.testing.assert_close(result, with_gradient(all_ops, x))


@every_op
def test_nothing_is_read_on_the_host(always_long, work, op):
    x = randn(2, 20, 16)
    with forbid_host_reads():
        with_gradient(op, x)
    assert work.launches


def second_derivative(op, x):
    x = x.detach().requires_grad_()
    (first,) = torch.autograd.grad(op(x).square().mean(), x, create_graph=True)
    return first, torch.autograd.grad(first, x, x.detach().cos())


def forward_mode(op, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(op(forward_ad.make_dual(x, x.cos()))))


def batched_gradients(op, x):
    out = op(x := x.detach().requires_grad_())
    return torch.autograd.grad(out, x, torch.stack((out.sin(), out.cos())).detach(), is_grads_batched=True)


TRANSFORMS = {
    "create_graph": second_derivative,
    "forward mode": forward_mode,
    "batched gradients": batched_gradients,
    "vmap": lambda op, x: torch.vmap(op)(torch.stack((x, x.flip(1)))),
    "jvp": lambda op, x: torch.func.jvp(op, (x,), (x.cos(),)),
    "per-sample grad": lambda op, x: torch.vmap(torch.func.grad(lambda x: op(x).sin().sum()))(torch.stack((x, -x))),
    "jit.trace": lambda op, x: torch.jit.trace(op, x)(x.flip(1)),
}


@every_op
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*deprecated")
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms_give_torchs_values_or_under_triton_name_the_limit(op, transform):
    x = randn(2, 20, 16, scale=0.5)
    with tf.backend("reference"):
        expected = transform(op, x)
    with tf.backend("auto"):
        assert_close(transform(op, x), expected)
    with pytest.raises(RuntimeError, match=r"cannot run the kernels: .*(no kernel|none) for"):
        transform(op, x)


def test_a_second_derivative_through_a_whole_model(work):
    model, (ids, mask) = tiny(tf.Decoder, positions="rotary", gated=True), padded_batch((6, 3))
    results = []
    for name in ("auto", "reference"):
        with tf.backend(name):
            first = torch.autograd.grad(model(ids, mask, labels=ids).loss, list(model.parameters()), create_graph=True)
            results.append(torch.autograd.grad(sum(each.square().sum() for each in first), list(model.parameters())))
    assert_close(*results)
    assert work.launches["attention_decode"] == work.launches["feed_forward_up"] == 1


def test_per_sample_gradients_of_a_padded_batch():
    model, (ids, mask) = tiny(tf.Decoder), padded_batch((6, 3))

    def loss(parameters, ids, mask):
        return torch.func.functional_call(model, parameters, (ids[None], mask[None]), {"labels": ids[None]}).loss

    with tf.backend("auto"):
        each = torch.vmap(torch.func.grad(loss), (None, 0, 0))(dict(model.named_parameters()), ids, mask)
    alone = torch.autograd.grad(model(ids[1:, :3], labels=ids[1:, :3]).loss, list(model.parameters()))
    assert_close([gradient[1] for gradient in each.values()], list(alone))


@pytest.mark.parametrize(
    "op",
    [
        lambda x: tf.attention(*[x[:, None]] * 3, dropout_p=0.5),
        lambda x: tf.feed_forward(x, x[0], x[1].T, dropout_p=0.5),
    ],
)
def test_a_second_derivative_under_dropout_is_refused(op):
    with tf.backend("auto"), pytest.raises(RuntimeError, match="cannot repeat the kernels' dropout"):
        second_derivative(op, randn(2, 20, 16))


class Module(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, x):
        return self.op(x)


@every_op
@pytest.mark.parametrize("decomposed", [False, True])
def test_an_exported_op_has_its_gradient_and_its_tangent(work, op, decomposed):
    x = randn(2, 20, 16, scale=0.5)
    program = torch.export.export(Module(op), (x,))
    exported = (program.run_decompositions() if decomposed else program).module()
    assert not work.launches
    result = with_gradient(exported, x)
    assert work.launches
    assert_close(result, with_gradient(op, x))
    with tf.backend("auto"):
        assert_close(forward_mode(exported, x), forward_mode(op, x))


def test_a_masked_call_exports_for_short_and_long_lengths_at_once(work):
    def masked(x):
        return tf.attention(x, x, x, mask=x[:, :, None, :, 0] > 0)

    lengths = ({2: torch.export.Dim("length", min=2)},)
    exported = torch.export.export(Module(masked), (randn(1, 1, 20, 8),), dynamic_shapes=lengths).module()
    for length in (20, 300):
        x = randn(1, 1, length, 8)
        result = with_gradient(exported, x)
        assert bool(work.launches["attention_block_lists"]) == (length == 300)
        assert_close(result, with_gradient(masked, x))


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ours = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "tritonformer":
            self.ours.append((op, args))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(
    "op", [*OPS.values(), lambda x: rotary(x[None], x[:1, :2], x[1:, :2], 7)], ids=[*OPS, "rotary"]
)
def test_every_operator_passes_opcheck(always_long, op):
    x = randn(2, 20, 16, scale=0.5)
    with Calls() as inference:
        op(x)
    with Calls() as training:
        with_gradient(op, x)
    (whole,), passes = inference.ours, training.ours
    assert passes
    for operator, args in (whole, *passes):
        trains = operator is whole[0]
        args = [each.detach().clone() if isinstance(each, torch.Tensor) else each for each in args]
        for argument, each in zip(operator._schema.arguments, args, strict=True):
            if (
                trains
                and isinstance(each, torch.Tensor)
                and each.is_floating_point()
                and argument.name not in ("cos", "sin")
            ):
                each.requires_grad_()
        torch.library.opcheck(operator, tuple(args))


def test_an_eager_call_skips_the_dispatcher(monkeypatch):
    monkeypatch.setattr(torch._ops.OpOverload, "__call__", None)
    assert with_gradient(OPS["attention"], randn(2, 20, 16))[1].isfinite().all()


@every_op
def test_backward_twice_changes_nothing(op):
    x = randn(2, 20, 16).requires_grad_()
    out = op(x)
    d_out = randn(*out.shape, dtype=out.dtype)
    before = [value.clone() for value in (x, out, d_out)]
    first, second = (torch.autograd.grad(out, x, d_out, retain_graph=True) for _ in range(2))
    torch.testing.assert_close([*first, x, out, d_out], [*second, *before], rtol=0, atol=0)


@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_the_dtypes_of_torchs_ops(input_dtype):
    x, w = randn(2, 1, 20, 16, dtype=input_dtype).requires_grad_(), randn(16, 16, scale=0.2).requires_grad_()
    target = tensor([3]).expand(2, 1, 20)
    with torch.autocast(DEVICE, torch.bfloat16):
        pairs = [
            (tf.attention(x, x, x), F.scaled_dot_product_attention(x, x, x)),
            (tf.layer_norm(x, w[0], w[1]), F.layer_norm(x, (16,), w[0], w[1])),
            (tf.rms_norm(x, w[0]), F.rms_norm(x, (16,), w[0], 1e-6)),
            (tf.feed_forward(x, w, w), F.linear(F.gelu(F.linear(x, w)), w)),
            (tf.linear_cross_entropy(x, w, target), F.cross_entropy(F.linear(x, w).flatten(0, 2), target.flatten())),
        ]
    for ours, torchs in pairs:
        torch.testing.assert_close(ours, torchs, atol=0.03, rtol=0.02)
    sum(ours.sum() for ours, _ in pairs).backward()
    assert (x.grad.dtype, w.grad.dtype) == (input_dtype, torch.float32)

"""What every op owes to autograd, autocast and torch.compile."""

import pytest
import torch
import torch.nn.functional as F

import tritonformer as tf
from tests.support import DEVICE, arange, forbid_host_reads, randn, tensor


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


OPS = {
    "attention": lambda x: tf.attention(*[x[:, None]] * 3),
    "attention options": every_attention_option,
    "layer_norm": lambda x: tf.layer_norm(x, x[0, 0], x[0, 1]),
    "rms_norm residual": lambda x: torch.stack(tf.rms_norm(x, x[0, 0], residual=x)),
    "feed_forward": lambda x: tf.feed_forward(x, x[0], x[1].T, x[0, :, 0], w_gate=x[1]),
    "loss": lambda x: tf.linear_cross_entropy(x[0], x[1], arange(x.shape[1])),
    "token losses": lambda x: tf.linear_cross_entropy(
        x[0], x[1], arange(x.shape[1]), bias=x[0, :, 0], reduction="none"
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


@every_op
def test_a_second_derivative_is_refused(op):
    x = randn(2, 20, 16).requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(op(x).sum(), x, create_graph=True)


def test_a_forward_mode_tangent_is_refused():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        tf.rms_norm(torch.autograd.forward_ad.make_dual(randn(2, 8), randn(2, 8)))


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

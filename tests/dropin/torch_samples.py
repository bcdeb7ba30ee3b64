"""Runs the drop-ins on the sample inputs in torch's wheel. Importing those freezes global flags, hence a process."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.common_methods_invocations import op_db

import tritonformer as tf
from tests.support import DEVICE, assert_accurate
from tritonformer import accuracy


def samples(name):
    (op,) = (op for op in op_db if op.name == f"nn.functional.{name}")
    return op.sample_inputs(DEVICE, torch.float32)


def check_attention(sample):
    inputs = dict(zip(("query", "key", "value"), (sample.input, *sample.args), strict=True))
    options = dict(sample.kwargs)
    if options.pop("dropout_p", 0):  # the masks differ from torch's
        assert tf.scaled_dot_product_attention(**inputs, **sample.kwargs).isfinite().all()
    if options.get("attn_mask") is not None and options["attn_mask"].is_floating_point():
        inputs["attn_mask"] = options.pop("attn_mask")

    def terms(arguments, upstream):
        q, k, v = (arguments[name].reshape(1, 1, -1, arguments[name].shape[-1]) for name in ("query", "key", "value"))
        sizes = accuracy.attention_terms({"q": q, "k": k, "v": v}, [upstream[0].reshape(1, 1, -1, v.shape[-1])])
        return {"d_query": sizes["d_q"], "d_key": sizes["d_k"], "d_attn_mask": sizes["d_bias"]}

    with sdpa_kernel(SDPBackend.MATH):
        assert_accurate(
            tf.scaled_dot_product_attention, torch.nn.functional.scaled_dot_product_attention, inputs, options, terms
        )


def check_layer_norm(sample):
    shape, *parameters = sample.args
    given = dict(zip(("weight", "bias"), parameters, strict=False)) | sample.kwargs
    eps = given.pop("eps", 1e-5)
    ours, torchs = (kind(shape, eps, elementwise_affine=False) for kind in (tf.LayerNorm, torch.nn.LayerNorm))
    for module in (ours, torchs):
        for name, value in given.items():
            setattr(module, name, None if value is None else torch.nn.Parameter(value))
    x = sample.input.requires_grad_()
    d_out = torch.randn_like(x)
    results = [
        (out := module(x), *torch.autograd.grad(out, [x, *module.parameters()], d_out)) for module in (ours, torchs)
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4, equal_nan=True)  # some have a negative eps


if __name__ == "__main__":
    with tf.backend("triton"):
        for name, check in (("scaled_dot_product_attention", check_attention), ("layer_norm", check_layer_norm)):
            print(name, len([check(sample) for sample in samples(name)]))

"""Runs the drop-ins on the sample inputs in torch's wheel. Importing those freezes global flags, hence a process."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.common_methods_invocations import op_db

import tritonformer as tf
from tests.support import DEVICE, assert_accurate, randn
from tritonformer.accuracy.noise import attention_noise
from tritonformer.dropin.sdpa import mask_or_bias


def samples(name):
    (op,) = (op for op in op_db if op.name == f"nn.functional.{name}")
    for sample in op.sample_inputs("cpu", torch.float32):
        yield sample.transform(lambda each: each.to(DEVICE) if isinstance(each, torch.Tensor) else each)


def noise(upstream, query, key, value, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    d_out = upstream[0] if upstream[0].dim() == 4 else upstream[0][None]
    q, k, v = (x.expand(len(d_out), *x.shape[-3:]) for x in (query, key, value))
    window = (None, q.shape[2] - k.shape[2]) if is_causal else None
    noises = attention_noise([d_out], q, k, v, window=window, scale=scale, **mask_or_bias(attn_mask))
    shapes = {"d_query": query.shape, "d_key": key.shape}
    gradients = {name: noises[name[:3]].square().sum_to_size(shape).sqrt() for name, shape in shapes.items()}
    return gradients | {"d_attn_mask": noises.get("d_bias", 0.0)}


def check_attention(sample):
    inputs = dict(zip(("query", "key", "value"), (sample.input, *sample.args), strict=True))
    options = dict(sample.kwargs)
    if options.pop("dropout_p", 0):  # the masks differ from torch's
        assert tf.scaled_dot_product_attention(**inputs, **sample.kwargs).isfinite().all()
    if options.get("attn_mask") is not None and options["attn_mask"].is_floating_point():
        inputs["attn_mask"] = options.pop("attn_mask")

    with sdpa_kernel(SDPBackend.MATH):
        assert_accurate(tf.scaled_dot_product_attention, F.scaled_dot_product_attention, inputs, options, noise)


def check_layer_norm(sample):
    shape, *parameters = sample.args
    given = dict(zip(("weight", "bias"), parameters, strict=False)) | sample.kwargs
    eps = given.pop("eps", 1e-5)
    ours, torchs = (kind(shape, eps, elementwise_affine=False) for kind in (tf.LayerNorm, torch.nn.LayerNorm))
    for module in (ours, torchs):
        for name, value in given.items():
            setattr(module, name, None if value is None else torch.nn.Parameter(value))
    x = sample.input.requires_grad_()
    d_out = randn(*x.shape)
    results = [
        (out := module(x), *torch.autograd.grad(out, [x, *module.parameters()], d_out)) for module in (ours, torchs)
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4, equal_nan=True)  # some have a negative eps


if __name__ == "__main__":
    with tf.backend("triton"):
        for name, check in (("scaled_dot_product_attention", check_attention), ("layer_norm", check_layer_norm)):
            print(name, len([check(sample) for sample in samples(name)]))

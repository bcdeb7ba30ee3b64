import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import DEVICE, DTYPES, assert_accurate, leaves, randn
from tritonformer import feed_forward, reference


def network(rows, width=24, hidden=72, gated=False, dtype=torch.float32):
    inputs = {"x": randn(*rows, width, dtype=dtype)}
    for name, shape in {"up": (hidden, width), "down": (width, hidden), "gate": (hidden, width)}.items():
        if gated or name != "gate":
            inputs |= {
                f"w_{name}": randn(*shape, dtype=dtype, scale=shape[1] ** -0.5),
                f"b_{name}": randn(shape[0], dtype=dtype),
            }
    return inputs


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_activations_across_tile_edges(dtype, activation, gated):
    assert_accurate(
        feed_forward, reference.feed_forward, network((270,), 72, 136, gated, dtype), {"activation": activation}
    )


@settings(max_examples=30)
@given(rng=st.randoms(use_true_random=True))
def test_any_shape_strides_and_choice_of_gradients(rng):
    torch.manual_seed(rng.getrandbits(32))
    rows = rng.choice([(), (rng.randint(1, 16),), (2, rng.randint(9, 150))])
    inputs = network(rows, rng.randint(2, 150), rng.randint(2, 150), rng.random() < 0.5, rng.choice(DTYPES))
    inputs = {name: value for name, value in inputs.items() if not name.startswith("b_") or rng.random() < 0.6}
    inputs = {
        name: torch.stack((value, value), -1)[..., 1] if rng.random() < 0.3 else value for name, value in inputs.items()
    }
    frozen = rng.sample(sorted(inputs), rng.randrange(len(inputs)))
    options = {"activation": rng.choice(list(reference.ACTIVATIONS))}
    assert_accurate(feed_forward, reference.feed_forward, inputs, options, frozen=frozen)


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
@pytest.mark.parametrize("reach", [0.01, 3, 40, 3000])
def test_activations_over_their_range(dtype, activation, reach):
    identity = torch.eye(32, dtype=dtype, device=DEVICE)
    x = torch.linspace(-reach, reach, 1024, device=DEVICE).view(32, 32).to(dtype)

    def bare(op):
        return lambda x: op(x, identity.to(x.dtype), identity.to(x.dtype), activation=activation)

    assert_accurate(bare(feed_forward), bare(reference.feed_forward), {"x": x})


@pytest.mark.parametrize("gated", [False, True])
def test_dropout_uses_one_mask_in_both_passes(dtype, gated):
    identity = torch.eye(72, device=DEVICE)
    keep = feed_forward(identity.new_ones(140, 72), identity, identity, dropout_p=0.3) != 0
    assert abs(keep.float().mean() - 0.7) < 0.02
    assert_accurate(feed_forward, reference.feed_forward, network((140,), gated=gated, dtype=dtype), {"dropout_p": 0.3})


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("trained", [(), ("w_down",), None], ids=["inference", "one weight", "all"])
def test_a_wide_layer_leaves_its_products_to_torch(work, monkeypatch, dtype, gated, trained):
    monkeypatch.setattr("tritonformer.kernels.feed_forward.MIN_WIDTH_FOR_CUBLAS", 24)
    inputs = network((260,), gated=gated, dtype=dtype)
    frozen = () if trained is None else set(inputs) - set(trained)
    assert_accurate(feed_forward, reference.feed_forward, inputs, {"dropout_p": 0.2}, frozen=frozen)
    assert work.launches["feed_forward_up"] and not work.flops


def test_offsets_past_32_bits():
    torch.use_deterministic_algorithms(False)  # it would touch every page
    storage = torch.empty(2**31 + 64, dtype=torch.float16, device=DEVICE)
    for strides in ((2**30, 1), (1, 2**30)):
        far = storage.as_strided((3, 3), strides).copy_(randn(3, 3))
        near = far.contiguous()
        assert torch.equal(feed_forward(far, far, near), feed_forward(near, near, near))


def test_no_rows():
    inputs = leaves(network((2, 0), gated=True))
    out = feed_forward(**inputs)
    out.sum().backward()
    assert out.shape == (2, 0, 24) and not any(value.grad.any() for value in inputs.values())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"w_up": randn(72, 23)}, ValueError, r"w_up must have shape \(72, 24\)"),
        ({"w_down": randn(72)}, ValueError, "2-D"),
        ({"b_down": randn(24).half()}, TypeError, "b_down must have dtype"),
        ({"b_gate": randn(72)}, ValueError, "without w_gate"),
        ({"activation": "swish"}, ValueError, "activation must be one of"),
        ({"dropout_p": -0.1}, ValueError, "dropout_p"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        feed_forward(**network((2,)) | change)

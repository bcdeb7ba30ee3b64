import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.offline.work import watch
from tests.support import DEVICE, DTYPES
from tritonformer import reference
from tritonformer.accuracy.workloads import Maker


@settings(max_examples=20)
@given(rng=st.randoms(use_true_random=True))
def test_any_rows_width_and_parts(rng):
    parts = [name for name in ("residual", "gain", "shift", "b_up", "w_gate") if rng.random() < 0.6]
    activation = rng.choice([*reference.ACTIVATIONS, *([] if "w_gate" in parts else [None])])
    rows, width = rng.randint(1, 16), rng.choice((24, 100, 256, 576))
    call = Maker(DEVICE).normed_projection(rng.choice(DTYPES), rows, width, *parts, activation=activation)
    with watch() as work:
        assert all(verdict.passed for verdict in call.verdicts().values())
    assert work.launches == {"normed_projection": 1}


def test_a_float16_stream_near_its_limit_does_not_overflow():
    call = Maker(DEVICE).normed_projection(torch.float16, 2, 64, "gain")
    call.inputs["x"][:, 3], call.inputs["gain"][3] = 60000, 4
    assert all(verdict.passed for verdict in call.verdicts().values())

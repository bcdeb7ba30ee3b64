import os

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # the workers already fill the cores

import pytest
import torch
from hypothesis import HealthCheck, settings

# Before anything imports Triton.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"

import tritonformer  # noqa: E402
from benchmarks.work import watch  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and INTERPRETING:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("interpreter") and not INTERPRETING:
        pytest.skip("work is counted in the interpreter")


@pytest.fixture(autouse=True)
def work():
    """Every test runs the kernels or fails, with stray accesses caught and torch.empty full of NaN."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    with tritonformer.backend("triton"), watch() as watched:
        yield watched


@pytest.fixture(params=[torch.float16, torch.bfloat16, torch.float32], ids=["float16", "bfloat16", "float32"])
def dtype(request):
    return request.param


@pytest.fixture
def always_long(monkeypatch):
    """Plans and TMA descriptors at the short lengths that the interpreter can afford."""
    monkeypatch.setattr("tritonformer.kernels.attention.rules.SHORT_CALL", 0)
    monkeypatch.setattr("tritonformer.kernels.attention.decode.MIN_KEYS_TO_PLAN", 1)

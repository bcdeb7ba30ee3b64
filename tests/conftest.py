import os
from contextlib import nullcontext

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # the workers already fill the cores

import pytest
import torch
from hypothesis import HealthCheck, settings

# The kernels run on the simulator if SIMULATE names a target, or else on the GPU, or else in the interpreter.
SIMULATED = os.environ.get("SIMULATE")
if not SIMULATED and not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"

import tritonformer  # noqa: E402
from benchmarks.offline import run_on  # noqa: E402
from benchmarks.offline.compilers import Compilers  # noqa: E402
from benchmarks.offline.work import watch  # noqa: E402
from tritonformer.kernels.attention import selection  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")


def pytest_report_header():
    return "kernels: " + (f"simulated {SIMULATED}" if SIMULATED else "interpreted" if INTERPRETING else "on the GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (INTERPRETING or SIMULATED):
        pytest.skip("needs a GPU")
    if item.get_closest_marker("interpreter") and not INTERPRETING:
        pytest.skip("needs the interpreter")


@pytest.fixture(autouse=True)
def work(monkeypatch):
    """Every test runs the kernels or fails, with stray accesses caught and torch.empty full of NaN."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    # That is set for its NaN alone: the default backward pass is to be tested too.
    monkeypatch.setattr(selection, "are_deterministic_algorithms_enabled", lambda: False)
    with run_on(SIMULATED) if SIMULATED else nullcontext(), tritonformer.backend("triton"), watch() as watched:
        yield watched


@pytest.fixture(scope="session")
def compiler():
    """Calls a function in a process without the interpreter."""
    with Compilers(1) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


@pytest.fixture(params=[torch.float16, torch.bfloat16, torch.float32], ids=["float16", "bfloat16", "float32"])
def dtype(request):
    return request.param


@pytest.fixture
def always_long(monkeypatch):
    """Block masks and TMA descriptors at the short lengths that the interpreter can afford."""
    monkeypatch.setattr("tritonformer.kernels.attention.block_mask.SHORT_CALL", 0)
    monkeypatch.setattr("tritonformer.kernels.attention.block_mask.MIN_KEYS_TO_SKIP", 1)

"""The interpreter accepts what the compiler refuses, so every kernel is also compiled for real targets."""

import pytest

from benchmarks.compilers import Compilers, compile_workload
from benchmarks.offline import TARGETS
from benchmarks.workloads import WORKLOADS
from tests.kernels import compile_probes

# Between them these launch every kernel.
QUICK = (
    "attention half 64",
    "attention half 128",
    "attention half 64 mask and relative bias",
    "attention one key",
    "decode half 128",
    "norm 1024",
    "feed_forward half 512",
    "feed_forward half_gated 16",
    "loss half 1201",
    "rotary",
)
HOT = (
    "attention half 64",
    "attention half 128",
    "attention float16 dense",
    "attention grouped",
    "attention mask",
    "attention half 64 mask and relative bias",
    "attention half 128 mask and relative bias",
    "feed_forward half 512",
    "feed_forward half_gated 512",
    "feed_forward dropout",
)
HELPERS = {"attention_cells", "attention_plan", "partial_sums"}


@pytest.fixture(scope="module")
def compiler():
    with Compilers(1) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


def case(target, name):
    """sm_90 has a table of its own, and sm_86 stands for the portable one."""
    main_target = target in ("sm_90", "sm_86")
    marks = {2: [], 1: [pytest.mark.slow], 0: [pytest.mark.exhaustive]}[main_target + (name in QUICK)]
    return pytest.param(target, name, marks=marks, id=f"{target}-{name}")


@pytest.mark.parametrize(("target", "name"), [case(target, name) for target in TARGETS for name in WORKLOADS])
def test_compiles_and_fits(compiler, target, name):
    kernels = compiler(compile_workload, target, name)
    assert kernels
    assert not [kernel for kernel in kernels if kernel.shared_memory > TARGETS[target].shared_memory]

    if target == "sm_90" and name in HOT:
        for kernel in (kernel for kernel in kernels if kernel.name not in HELPERS):
            assert kernel.spilled_bytes == 0, kernel
            assert kernel.loops and all(loop.wgmma and loop.tma_loads for loop in kernel.loops), kernel
            # Serialised, a loop waits after every wgmma.
            assert all(loop.waits < loop.wgmma for loop in kernel.loops), kernel


def test_the_quick_workloads_launch_every_kernel(compiler):
    assert compiler(compile_probes.launched_by, QUICK) == compile_probes.kernels_in_the_source()


def test_the_unmasked_loop_of_the_forward_pass_stays_lean(compiler):
    forward = compiler(compile_workload, "sm_90", "attention half 128")[0]
    scores_per_thread = 64
    assert forward.loops[0].instructions <= 8.5 * scores_per_thread


def test_lengths_share_their_kernels(compiler):
    assert max(compiler(compile_probes.variants_over_64_lengths).values()) <= 4


def test_float32_uses_tf32_only_when_torch_does(compiler):
    assert compiler(compile_probes.uses_tf32, "highest") == [False, False]
    assert compiler(compile_probes.uses_tf32, "high") == [True, True]

"""The interpreter runs a kernel's Python. These tests run, or else inspect, what the compiler makes of it.

Compiling for a target fails if a kernel does not fit there, or if the hazard scan finds that ptxas broke it.
"""

import ast
import subprocess
import sys
from itertools import product

import pytest

from benchmarks.offline import TARGETS
from benchmarks.offline.compilers import compile_workload
from tests.kernels import compile_probes
from tests.support import environment_without_interpreter
from tritonformer.accuracy.workloads import CHECKED, FULLEST, HOPPER, UNDER_TF32, WORKLOADS

# Between them these launch every kernel.
QUICK = (
    "attention half 64",
    "attention short",
    "decode half 128",
    "attention soft mask",
    "cache update",
    "hopper 128",
    "norm 1024",
    "feed_forward half 512",
    "loss 1024 classes",
    "rotary",
    "gated activation",
    "step gated",
)
HOT = (
    "attention half 64",
    "attention half 128",
    "attention float16 dense",
    "attention grouped",
    "attention mask",
    "ragged",
    "hopper 64",
    "hopper 128",
    "hopper 256",
    "hopper 96 mask",
    "hopper ragged",
    "attention half 64 mask and relative bias",
    "attention half 128 mask and relative bias",
    "feed_forward half 512",
    "feed_forward half_gated 512",
    "feed_forward dropout",
)
RUN = ("sm_90", "sm_86")  # sm_90 has a table of its own, and sm_86 stands for the portable one
SLOW, EXHAUSTIVE = [pytest.mark.slow], [pytest.mark.exhaustive]


def pairs_for(targets):
    return [(target, name) for target, name in product(targets, WORKLOADS) if target == "sm_90" or name not in HOPPER]


def is_simulated_in_ci(target, name):
    """On sm_86, every portable tile, and the paths that load differently without TMA."""
    if target == "sm_90":
        return name in CHECKED | HOPPER
    return name in FULLEST or name in ("ragged", "paged prefill", "attention tf32", "feed_forward tf32")


def case(*values, marks):
    return pytest.param(*values, marks=marks, id="-".join(map(str, values)))


@pytest.mark.parametrize(
    ("target", "name"),
    [
        case(target, name, marks=[] if name in QUICK else SLOW if is_simulated_in_ci(target, name) else EXHAUSTIVE)
        for target, name in pairs_for(RUN)
    ],
)
def test_on_the_simulator(compiler, target, name):
    failures, launched = compiler(compile_probes.simulate, target, name)
    assert launched and not failures
    assert ({"attention_hopper_forward", "attention_hopper_backward"} <= launched) == (name in HOPPER)


def in_ci(target, name):
    if target == "sm_86":  # which has the least shared memory of those that the portable tiles are sized for
        return name in UNDER_TF32 or name.endswith(("every option", " 512", "attention half 128", "half 256"))
    return name in UNDER_TF32 if target == "sm_90" else name in (*QUICK[1:], "attention half 128")


@pytest.mark.parametrize(
    ("target", "name"), [case(*pair, marks=SLOW if in_ci(*pair) else EXHAUSTIVE) for pair in pairs_for(TARGETS)]
)
def test_compiles_and_fits(compiler, target, name):
    assert compiler(compile_workload, target, name)


@pytest.mark.parametrize("name", [case(name, marks=[] if name in QUICK else SLOW) for name in HOT])
def test_hot_loops_neither_spill_nor_stall(compiler, name):
    for kernel, (spilled_bytes, loops) in compiler(compile_probes.tensor_core_loops, name).items():
        # In a ragged batch or at a head of 256, a few offsets wait in memory until the loops are over.
        assert loops and spilled_bytes <= (32 if name.endswith(("ragged", "256")) else 0), kernel
        # Serialised, a loop waits after every wgmma.
        assert all(
            waits < wgmma / 2 and (tma or name in HOPPER) and not spills for _, wgmma, waits, tma, spills in loops
        ), (kernel, loops)


def test_the_unmasked_loop_of_the_forward_pass_stays_lean(compiler):
    _, loops = compiler(compile_probes.tensor_core_loops, "attention half 128")["attention_forward"]
    scores_per_thread = 64
    assert loops[0][0] <= 8.5 * scores_per_thread


# One head size for each width of tile, none of which fills it. The first three once broke ptxas 12.8.
SWEPT = {
    "short": [(40, 24), (72, 24), (24, 8), (8, 72), (136, 40)],
    "unaligned": [(40, 24), (24, 40)],
    "long": [(24, 8), (136, 72)],
    "decoding": [(40, 24), (72, 24), (24, 8), (136, 72)],
}


@pytest.mark.parametrize(
    ("size", "v_size", "layout"),
    [
        case(*sizes, layout, marks=SLOW if sizes in chosen else EXHAUSTIVE)
        for layout, chosen in SWEPT.items()
        for sizes in product((8, 24, 40, 72, 136), repeat=2)
    ],
)
def test_no_hazard_at_any_pair_of_head_sizes(compiler, size, v_size, layout):
    assert compiler(compile_probes.scan_attention, size, v_size, layout) or layout == "decoding"


@pytest.mark.slow
def test_the_scan_finds_the_fault_that_a_narrow_v_brings_out(compiler):
    fault, ptxas = compiler(compile_probes.fault_with_a_narrow_v)
    if ptxas != "12.8":
        pytest.skip("it takes Triton 3.6's ptxas")
    assert "the compiler has broken attention_forward" in fault


SIMULATED_SEEDS = {
    "test_any_mix_of_lengths_equals_each_sequence_alone": (0, 5),
    "test_any_mix_of_pages_equals_each_sequence_alone": (0, 1),
    "test_bad_values_on_the_device_never_reach_outside_the_tensors": (0,),
}


@pytest.mark.slow
def test_one_switch_runs_the_op_tests_on_the_simulator():
    selection = [
        f"tests/ops/test_ragged.py::{test}[{seed}]" for test, seeds in SIMULATED_SEEDS.items() for seed in seeds
    ]
    environment = environment_without_interpreter() | {"SIMULATE": "sm_90", "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output([sys.executable, "-m", "pytest", *selection], env=environment, text=True)
    assert f"{len(selection)} passed" in output and "kernels: simulated sm_90" in output


def test_the_quick_workloads_launch_every_kernel(compiler):
    assert compiler(compile_probes.launched_by, QUICK) == compile_probes.kernels_in_the_source()


def test_each_kernel_follows_its_helpers():
    """`entry_point` takes a kernel's hash as it is defined, which would miss a helper further down its file."""
    kernels = set()
    for path in (compile_probes.ROOT / "kernels").rglob("*.py"):
        functions = [node for node in ast.parse(path.read_bytes()).body if isinstance(node, ast.FunctionDef)]
        for index, function in enumerate(functions):
            if any("entry_point" in ast.unparse(decorator) for decorator in function.decorator_list):
                kernels.add(function.name)
                used = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
                assert not used & {later.name for later in functions[index + 1 :]}, function.name
    assert kernels == compile_probes.kernels_in_the_source()


def test_lengths_share_their_kernels(compiler):
    assert max(compiler(compile_probes.variants_over_64_lengths).values()) <= 4


def test_float32_uses_tf32_only_when_torch_does(compiler):
    assert compiler(compile_probes.uses_tf32, "highest") == [False, False]
    assert compiler(compile_probes.uses_tf32, "high") == [True, True]

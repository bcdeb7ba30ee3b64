"""The simulator gives torch's results for sound PTX, and notices each safeguard that is taken out of it."""

import pytest
import torch

from benchmarks.offline import Fault, run_on
from benchmarks.offline.hazards import broken_descriptors, overlong_operands, overwritten_operands
from benchmarks.offline.sass import Op
from tests.benchmarks import simulator_probes as probes


@pytest.mark.parametrize(("target", "tma"), [("sm_86", False), ("sm_90", False), ("sm_90", True)])
def test_products_and_their_work(compiler, target, tma, dtype):
    if target == "sm_86" and dtype is torch.float32:
        target = "sm_80"  # which has room for these tiles
    flops, loaded = (dtype is not torch.float32) * 2 * 256 * 64 * 320, (256 + 2 * 64) * 320 * dtype.itemsize
    assert compiler(probes.multiply, target, dtype, tma) == (True, flops, loaded + 256 * 64 * 4)


@pytest.mark.parametrize(
    ("target", "tma", "removed"),
    [
        ("sm_86", False, r"bar\.sync\s+0;"),
        ("sm_86", False, r"cp\.async\.wait_group\s+\d+;"),
        ("sm_90", True, r"bar\.sync\s+0;"),
        ("sm_90", True, r"wgmma\.wait_group\S*\s+[1-9];"),
        ("sm_90", True, r"mbarrier\.try_wait.*;"),
        ("sm_90", True, r"@\S+ mbarrier\.arrive\.expect_tx.*;"),
    ],
)
def test_a_missing_safeguard_shows(compiler, target, tma, removed):
    assert compiler(probes.without, removed, probes.multiply, target, torch.float16, tma) != "right"


def test_a_missing_proxy_fence_shows_with_its_line(compiler):
    assert compiler(probes.square, "sm_90") == (True,)
    fault = compiler(probes.without, r"fence\.proxy\.async.*;", probes.square, "sm_90")
    assert "fence" in fault and "simulator_probes.py:" in fault


def test_stray_and_misaligned_loads(compiler):
    assert compiler(probes.shifted_copy, 1, False)
    with pytest.raises(Fault, match="outside"):
        compiler(probes.shifted_copy, 2, False)
    with pytest.raises(Fault, match="misaligned"):
        compiler(probes.shifted_copy, 1, True)


@pytest.mark.parametrize("target", ["sm_90", "sm_86"])
def test_batching_changes_no_bit(compiler, target):
    assert compiler(probes.batching_changes_nothing, target, "attention short")


def test_the_model_tells_a_busy_tensor_core_from_an_idle_one(compiler):
    (share,) = compiler(probes.modelled_tensor_shares, torch.float16)
    assert 0.5 < share <= 1 and compiler(probes.modelled_tensor_shares, torch.float32) == []


def test_a_target_that_cannot_be_simulated_is_refused():
    with pytest.raises(ValueError, match="sm_80, sm_86, sm_90"), run_on("sm_100"):
        pass


def assembled(*lines):
    parts = (line.partition(" ") for line in lines)
    return [Op(16 * n, False, opcode, rest.split(", "), 0) for n, (opcode, _, rest) in enumerate(parts)]


WGMMA, WAIT = "HGMMA.64x64x16.F32 R24, R8, gdesc[UR4], R24, gsb0", "WARPGROUP.DEPBAR.LE gsb0, 0x0"


@pytest.mark.parametrize(("depth", "run", "found"), [(16, 8, True), (16, 4, False), (32, 8, False)])
def test_the_scan_finds_runs_too_long_for_their_product(depth, run, found):
    operand = f"tensor<32x{depth}xf16, #ttg.dot_op<{{opIdx = 0, parent = #mma, kWidth = {run}}}>>"
    assert bool(list(overlong_operands(f"%3 = tt.dot %0, %1, %2 : {operand} * ..."))) == found


def test_the_scan_finds_an_operand_overwritten_in_flight():
    assert list(overwritten_operands(assembled(WGMMA, "MOV R10, RZ", WAIT)))
    assert not list(overwritten_operands(assembled(WGMMA, "MOV R12, RZ", WAIT, "MOV R10, RZ")))


@pytest.mark.parametrize(
    ("first", "found"), [("UMOV UR9, URZ", None), ("UMOV UR9, 0x5", "stale"), ("NOP", "nothing wrote")]
)
def test_the_scan_finds_a_broken_descriptor(first, found):
    ops = assembled(first, "UMOV UR6, 0x40", "UIADD3.X UR7, UR9, 0x40000040, URZ, UP0, !UPT", WGMMA)
    assert [found in hazard for hazard in broken_descriptors(ops)] == [True] * bool(found)

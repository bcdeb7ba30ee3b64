"""The Hopper kernels, which the interpreter cannot run. Each test also shows which implementation ran."""

import pytest
import torch

from tests.kernels import hopper_probes as probes
from tritonformer.kernels.attention.selection import persistent_programs

HOPPER = {"attention_hopper_forward", "attention_hopper_backward"}
PORTABLE = {"attention_forward", "attention_dq", "attention_dkdv"}


def assert_right_on_hopper(result):
    failures, launched = result
    assert not failures and launched >= HOPPER and not launched & PORTABLE


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.slow if seed < 6 else pytest.mark.exhaustive) for seed in range(36)]
)
def test_any_mix_of_shapes_and_options(compiler, seed):
    assert_right_on_hopper(compiler(probes.any_mix, seed))


@pytest.mark.parametrize(
    "name",
    ["one tile", "ragged ends", "more tiles than stages", "no visible tile", "nothing visible", "very low scores"],
)
def test_edges(compiler, name):
    assert_right_on_hopper(compiler(probes.edge, name))


@pytest.mark.slow
def test_a_nan_stays_in_its_sequence(compiler):
    finite, launched = compiler(probes.finite_tokens_beside_a_nan)
    assert finite == [True] * 100 + [False] * 70 + [True] * 130 and launched >= HOPPER


@pytest.mark.slow
@pytest.mark.parametrize(("how", "count"), [("dense", 7), ("mask", 7 / 4), ("ragged", 7 / 4)])
def test_seven_products_and_none_for_hidden_tiles(compiler, how, count):
    assert compiler(probes.products, how) == count


@pytest.mark.parametrize(
    ("how", "kernels"),
    [
        ("by default", {"hopper_forward", "hopper_backward"}),
        *[
            (how, {"hopper_forward", "dq", "dkdv"})
            for how in ("deterministic", "torch's switch", "flash-attn's switch")
        ],
        *[
            (how, {"forward", "dq", "dkdv"})
            for how in ("our switch", "an unknown Triton", "another GPU", "float32", "additive mask")
        ],
    ],
)
def test_selection(compiler, how, kernels):
    assert compiler(probes.selected, how) == kernels


@pytest.mark.slow
def test_deterministic_gradients_repeat(compiler):
    assert compiler(probes.repeats_when_deterministic)


@pytest.mark.interpreter
@pytest.mark.parametrize(("length", "programs"), [(1024, 131), (128, 132), (4096, 64 * 32)])
def test_programs_are_persistent_where_rows_are_short_and_do_not_keep_to_the_same_rows(length, programs):
    class Call:
        q, n_slots, cu_seqlens_k = torch.empty(64, 1 + 3 * (length == 128), 0, 0), length, None

    assert persistent_programs(Call, Call.q.shape[:2].numel() * length // 128) == programs

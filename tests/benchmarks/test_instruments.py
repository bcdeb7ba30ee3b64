"""The checks that the other tests lean on must themselves be able to fail."""

import re
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

from benchmarks.counts import measure, peak_bytes


@triton.jit
def copy(target, source, shift, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)
    tl.store(target + offsets, tl.load(source + shift + offsets))


@pytest.mark.interpreter
@pytest.mark.parametrize(("programs", "shift", "message"), [(1, 1, "out of bounds"), (2, 0, "stored to one address")])
def test_stray_accesses_are_caught(programs, shift, message):
    with pytest.raises(Exception, match=message):
        copy[(programs,)](torch.zeros(8), torch.zeros(16)[:8], shift, 8)


@pytest.mark.interpreter
def test_work_is_counted_exactly():
    a, b = torch.ones(2, 4), torch.ones(4, 4)
    counts = measure(lambda: copy[(1,)](torch.empty(8), a @ b, 0, 8))
    assert counts == (2 * 2 * 4 * 4, 4 * (8 + 16 + 8) + 4 * (8 + 8), 2)
    assert peak_bytes(lambda: [(a + 1).sum() for _ in range(3)]) == 4 * (8 + 3)


def test_unwritten_outputs_hold_nan():
    assert torch.empty(3).isnan().all()


def test_no_test_draws_on_the_device():
    """A GPU's random stream would give it inputs that no run without one has seen."""
    draw = re.compile(r"torch\.rand\w*\((?:[^()]|\([^()]*\))*device=|torch\.rand\w*_like\(")
    assert not [path.name for path in Path(__file__).parents[1].rglob("*.py") if draw.search(path.read_text("utf-8"))]

"""The order in which a program visits tiles: one loop for each phase.

FULL tiles need no masking. EDGE tiles do. FAINT tiles hold nothing but a bias like finfo.min, and matter only
to a row with no ordinary key. Under causality, a window and cache lengths alone, the tiles of each phase follow
from the band. Masks, biases and segments need a plan (plan.py), which lists them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..tiles import wide
from .rules import Rules, Scope

FULL, EDGE, FAINT = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Plan(NamedTuple):
    """int32 [batch, head, line, phase, slot]. A phase's first slot counts the steps that the others list."""

    pointer: tl.tensor
    batch_stride: tl.tensor
    head_stride: tl.tensor
    line_stride: tl.tensor
    phase_stride: tl.tensor


class Walk(NamedTuple):
    """One program's share of a plan or, without one, of a band."""

    plan: Plan
    scope: Scope
    line: tl.tensor
    band: tl.tuple


@triton.jit
def _listing(walk: Walk, PHASE: tl.constexpr) -> tl.tensor:
    plan, scope = walk.plan, walk.scope
    start = plan.pointer + wide(scope.batch) * plan.batch_stride + wide(scope.head) * plan.head_stride
    return start + wide(walk.line) * plan.line_stride + PHASE * plan.phase_stride


@triton.jit
def _full_in_band(rules: Rules, walk: Walk) -> tl.tensor:
    if rules.mask is None and rules.bias is None and rules.key_ids is None:
        return walk.band[2] - walk.band[1]
    else:
        return 0  # only a plan could tell; the constant removes the loop


@triton.jit
def count_steps(rules: Rules, walk: Walk, PHASE: tl.constexpr) -> tl.tensor:
    if walk.plan is not None:
        return tl.load(_listing(walk, PHASE))
    elif PHASE == FULL:
        return _full_in_band(rules, walk)
    else:
        return walk.band[3] - walk.band[0] - _full_in_band(rules, walk)


@triton.jit
def peek(walk: Walk, step: tl.tensor, PHASE: tl.constexpr) -> tl.tensor:
    """The plan's entry for `step`. Reading it a step early keeps its latency out of the load pipeline."""
    if walk.plan is None:
        return step
    else:
        return tl.load(_listing(walk, PHASE) + 1 + step)


@triton.jit
def advance(rules: Rules, walk: Walk, step: tl.tensor, peeked: tl.tensor, PHASE: tl.constexpr) -> tl.tuple:
    """The tile to visit at `step`, and what to pass as `peeked` at the next."""
    if walk.plan is not None:
        return peeked, peek(walk, step + 1, PHASE)
    elif PHASE == FULL:
        return walk.band[1] + step, peeked
    else:
        tile = walk.band[0] + step
        return tl.where(tile < walk.band[1], tile, tile + _full_in_band(rules, walk)), peeked

"""Named barriers, mbarriers, fences, and the groups in which asynchronous work is awaited."""

from collections.abc import Callable
from dataclasses import dataclass, field

from .machine import Condition, Fault, Mask, Step, Warp, builds
from .program import Address, Instruction
from .registers import writer


@dataclass
class MemoryBarrier:
    count: int
    pending: int
    bytes_due: int = 0
    phase: int = 0
    copies: list[Callable[[], None]] = field(default_factory=list)  # they land only when a warp waits here

    def update(self, arrivals: int = 0, n_bytes: int = 0) -> None:
        self.pending -= arrivals
        self.bytes_due += n_bytes
        if self.pending < 0:
            raise Fault("more arrivals than the mbarrier counts")
        if self.pending == 0 and self.bytes_due == 0:
            self.phase, self.pending = self.phase + 1, self.count


def shared_address(warp: Warp, mask: Mask, address: Address) -> int:
    return warp.scalar(address.base, mask, "s32") + address.offset


def mbarrier_at(warp: Warp, mask: Mask, address: Address) -> MemoryBarrier:
    barrier = warp.block.mbarriers.get(shared_address(warp, mask, address))
    if barrier is None:
        raise Fault("the mbarrier is not initialised")
    return barrier


def group_step(instruction: Instruction, kind: str) -> Step | None:
    """commit_group and wait_group mean the same for each kind of asynchronous work."""
    if "commit_group" in instruction.modifiers:
        return lambda warp, mask: warp.groups[kind].append([])
    if "wait_group" in instruction.modifiers:
        return lambda warp, mask: warp.finish_groups(kind, warp.scalar(instruction.operands[0], mask))
    return None


@builds("mbarrier")
def _memory_barrier(instruction: Instruction) -> Step:
    action, operands = instruction.modifiers[0], instruction.operands

    def initialise(warp: Warp, mask: Mask) -> None:
        count = warp.scalar(operands[1], mask)
        warp.block.mbarriers[shared_address(warp, mask, operands[0])] = MemoryBarrier(count, count)

    def invalidate(warp: Warp, mask: Mask) -> None:
        barrier = warp.block.mbarriers.pop(shared_address(warp, mask, operands[0]), None)
        if barrier is not None and barrier.copies:
            raise Fault("an mbarrier is invalidated with a copy in flight")

    def arrive(warp: Warp, mask: Mask) -> None:
        barrier, amount = mbarrier_at(warp, mask, operands[1]), warp.scalar(operands[2], mask) if operands[2:] else 1
        for _ in range(32 if mask is None else mask.sum()):
            barrier.update(*((1, amount) if "expect_tx" in instruction.modifiers else (amount, 0)))

    def wait(warp: Warp, mask: Mask) -> Condition:
        barrier, parity = mbarrier_at(warp, mask, operands[1]), warp.scalar(operands[2], mask) & 1
        writer(operands[0], "pred")(warp, mask, True)

        def flipped() -> bool:
            while barrier.phase & 1 == parity and barrier.copies:
                barrier.copies.pop(0)()
            return barrier.phase & 1 != parity

        return flipped

    steps: dict[str, Step] = {"init": initialise, "inval": invalidate, "arrive": arrive, "try_wait": wait}
    if action not in steps:
        raise NotImplementedError(instruction.text)
    return steps[action]


@builds("bar", "barrier")
def _barrier(instruction: Instruction) -> Step:
    if "warp" in instruction.modifiers:
        return lambda warp, mask: None
    if {"red", "cluster"} & set(instruction.modifiers):
        raise NotImplementedError(instruction.text)

    def arrive(warp: Warp, mask: Mask) -> Condition | None:
        block, (name, *threads) = warp.block, (warp.scalar(row, mask) for row in instruction.operands)
        joined = block.rounds[name]
        block.arrived[name] += 1

        def released() -> bool:
            if block.arrived[name] >= (threads[0] // 32 if threads else block.live_warps):
                block.arrived[name], block.rounds[name] = 0, block.rounds[name] + 1
            return block.rounds[name] > joined

        released()
        return None if "arrive" in instruction.modifiers else released

    return arrive


@builds("fence")
def _fence(instruction: Instruction) -> Step:
    return lambda warp, mask: warp.block.shared.unfenced.fill(False) if "async" in instruction.modifiers else None

"""Warps, blocks and their scheduling. A warp runs until it blocks, so a missing barrier gives wrong values."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from .program import JUMPS, Instruction, Program, Row
from .spaces import Fault as Fault
from .spaces import GlobalMemory, SharedMemory

LANES = np.arange(32)
ALL, NONE = np.ones(32, bool), np.zeros(32, bool)

Mask = np.ndarray | None  # [lane] or, for a batch, [instruction, lane]; None means every lane
Condition = Callable[[], bool]
Step = Callable[["Warp", Mask], Any]  # may return a Condition for the warp to wait on
Builder = TypeVar("Builder", bound=Callable[[Instruction], Step])

BUILDERS: dict[str, Callable[[Instruction], Step]] = {}
BATCHED: set[str] = set()

_CODES = {"b": "u", "u": "u", "s": "i"}
_VIEWS = {f"{kind}{8 * size}": f"{code}{size}" for kind, code in _CODES.items() for size in (1, 2, 4, 8)}
_VIEWS |= {"pred": "?", "f32": "f4", "f64": "f8"}


def builds(*names: str, batched: bool = False) -> Callable[[Builder], Builder]:
    """Registers what turns an instruction into its step. If `batched`, that also takes arrays of rows."""

    def register(builder: Builder) -> Builder:
        BUILDERS.update(dict.fromkeys(names, builder))
        BATCHED.update(names if batched else ())
        return builder

    return register


@dataclass
class Grid:
    """What the blocks of one launch share."""

    arguments: list[Any]
    memory: GlobalMemory
    tensor_flops: int = 0


class Block:
    def __init__(self, grid: Grid, shared_bytes: int, n_warps: int) -> None:
        self.grid, self.shared, self.live_warps = grid, SharedMemory(shared_bytes), n_warps
        self.mbarriers: dict[int, Any] = {}
        # For each named barrier: the warps that are there, and how often it has opened.
        self.arrived: Counter[int] = Counter()
        self.rounds: Counter[int] = Counter()


class Warp:
    def __init__(self, program: Program, block: Block, index: int, specials: dict[str, Any]) -> None:
        self.program, self.block, self.index, self.pc = program, block, index, 0
        file = np.full((len(program.rows), 32), 2**64 - 1, np.uint64)  # NaN in every floating-point type
        file[list(program.constants)] = np.array(list(program.constants.values()), np.uint64)[:, None]
        for name, value in (specials | {"%tid.x": 32 * index + LANES, "%laneid": LANES}).items():
            if name in program.rows:
                file[program.rows[name]] = value
        self.bytes = file.view(np.uint8).reshape(len(file), 32, 8)
        self.registers = {name: self.bytes.view(code)[:, :, 0] for name, code in _VIEWS.items()}
        self.registers["pair"] = self.bytes.view(np.uint16)[:, :, :2]
        # For each kind of asynchronous work: its committed groups, then the open one.
        self.groups: dict[str, list[list[Callable[[], None]]]] = defaultdict(lambda: [[]])

    def finish_groups(self, kind: str, leave: int) -> None:
        groups = self.groups[kind]
        while len(groups) - 1 > leave:
            for finish in groups.pop(0):
                finish()

    def run(self) -> Iterator[Condition]:
        """Yields each condition that it must wait on. Lanes that branch apart run lowest address first."""
        code, predicates = self.program.instructions, self.registers["u8"]
        active: Mask = None
        parked: dict[int, np.ndarray] = {}
        while True:
            if parked and min(parked) <= self.pc:
                if active is not None:
                    parked[self.pc] = parked.get(self.pc, NONE) | active
                self.pc = min(parked)
                active = parked.pop(self.pc)
                active = None if active.all() else active
            instruction, mask = code[self.pc], active
            if instruction.guard is not None:
                guards = predicates[instruction.guard]
                holds = guards == 0 if instruction.negated else guards != 0
                holds = holds if active is None else holds & active
                n_lanes = np.count_nonzero(holds)
                if n_lanes == 0:
                    self.pc += 1
                    continue
                mask = None if n_lanes == holds.size else holds

            if instruction.name not in JUMPS:
                if instruction.step is None:
                    if instruction.name not in BUILDERS:
                        raise NotImplementedError(instruction.text)
                    instruction.step = BUILDERS[instruction.name](instruction)
                condition = instruction.step(self, mask)
                if condition is not None and not condition():
                    yield condition
                self.pc += 1
                continue

            staying = NONE if mask is None else (ALL if active is None else active) & ~mask
            if instruction.targets:
                choice = self.scalar(instruction.operands[0], mask) if instruction.name == "brx" else 0
                target = instruction.targets[choice]
                if mask is None:
                    self.pc = target
                    continue
                parked[target] = parked.get(target, NONE) | mask
            if staying.any():
                parked[self.pc + 1] = parked.get(self.pc + 1, NONE) | staying
            if not parked:
                return
            active, self.pc = None, len(code)

    def scalar(self, row: Row, mask: Mask = None, kind: str = "u32") -> int:
        """A value that is the same in every active lane."""
        return self.registers[kind].item(row, 0 if mask is None else int(mask.argmax()))

    def place(self) -> str:
        instruction = self.program.instructions[self.pc]
        return f"warp {self.index} at {instruction.source} `{' '.join(instruction.text.split())[:90]}`"


def run_block(program: Program, block: Block, specials: dict[str, Any], backwards: bool) -> None:
    warps = [Warp(program, block, index, specials) for index in range(block.live_warps)]
    waiting: dict[Warp, tuple[Iterator[Condition], Condition]] = {
        warp: (warp.run(), lambda: True) for warp in (warps[::-1] if backwards else warps)
    }
    while waiting:
        warp = next((warp for warp, (_, ready) in waiting.items() if ready()), None)
        if warp is None:
            raise Fault(f"{program.name} hangs: " + "; ".join(warp.place() for warp in waiting))
        steps = waiting[warp][0]
        try:
            condition = next(steps, None)
        except Fault as fault:
            raise Fault(f"{program.name}, block {specials['%ctaid.x']}, {warp.place()}: {fault}") from None
        if condition is not None:
            waiting[warp] = steps, condition
            continue
        del waiting[warp]
        block.live_warps -= 1
        if any(warp.groups["bulk"]):
            raise Fault(f"{program.name}, {warp.place()}: a bulk store is still reading shared memory")

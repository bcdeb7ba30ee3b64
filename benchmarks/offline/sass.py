"""An NVIDIA kernel's machine code, through the cuobjdump that Triton ships."""

import re
import subprocess
import tempfile
from functools import cached_property, lru_cache
from typing import NamedTuple

import triton
from triton.compiler import CompiledKernel

INSTRUCTION_BYTES = 16
# The address, guard, opcode and operands, then the encoding's two halves.
_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+\s+)?([\w.]+)(.*?);\s*/\* 0x\w+ \*/\s*/\* (0x\w+) \*/")


class Op(NamedTuple):
    address: int
    guarded: bool
    opcode: str
    operands: list[str]
    control: int  # the scheduling bits that ptxas encoded

    @property
    def stall(self) -> int:
        return self.control & 15

    @property
    def signals(self) -> tuple[int, int]:
        """The scoreboards set for its result and for its operands; 7 is none."""
        return (self.control >> 5) & 7, (self.control >> 8) & 7

    @property
    def waits(self) -> list[int]:
        return [board for board in range(6) if (self.control >> (11 + board)) & 1]

    @property
    def target(self) -> int | None:
        """The index of the instruction that a branch goes to."""
        return int(self.operands[-1], 16) // INSTRUCTION_BYTES if self.opcode.startswith("BRA") else None

    def __str__(self) -> str:
        return f"{self.address:#x} `{self.opcode} {', '.join(self.operands)}`"


def count(ops: list[Op], opcode: str) -> int:
    return sum(opcode in op.opcode for op in ops)


class MachineCode:
    """Disassembling takes about a second, so it waits until `ops` or `loops` is read."""

    def __init__(self, cubin: bytes) -> None:
        self._cubin = cubin
        usage = dict(re.findall(r"\b(REG|STACK):(\d+)", self._dump("-res-usage")))
        self.registers, self.spilled_bytes = int(usage["REG"]), int(usage["STACK"])

    def _dump(self, option: str) -> str:
        tool = triton.knobs.nvidia.cuobjdump.path
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self._cubin)
            file.flush()
            environment = {"NVDISASM_PATH": tool.removesuffix("cuobjdump")}
            return subprocess.check_output(
                [tool, option, file.name], text=True, env=environment, stderr=subprocess.PIPE
            )

    @cached_property
    def ops(self) -> list[Op]:
        ops = [
            Op(int(address, 16), bool(guard), opcode, [each.strip() for each in rest.split(",")], int(high, 16) >> 41)
            for address, guard, opcode, rest, high in _LINE.findall(self._dump("-sass"))
        ]
        if not ops or ops[-1].address != (len(ops) - 1) * INSTRUCTION_BYTES:
            raise RuntimeError("cuobjdump's listing was not understood, so a scan of it would prove nothing")
        return ops

    @cached_property
    def loops(self) -> list[list[Op]]:
        """The innermost loops that use the tensor cores."""
        ops, spans = self.ops, []
        for end, op in enumerate(ops):
            # The retry of a failed wait lies at the end of the code, and also branches back.
            if op.target is not None and (op.guarded or not count(ops[max(end - 4, 0) : end], "TRYWAIT")):
                spans += [(op.target, end)] if count(ops[op.target : end], "MMA") else []
        return [ops[a : b + 1] for a, b in spans if not any(a <= c and d <= b and (a, b) != (c, d) for c, d in spans)]


@lru_cache(maxsize=64)
def machine_code(kernel: CompiledKernel) -> MachineCode:
    return MachineCode(kernel.asm["cubin"])

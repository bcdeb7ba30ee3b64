"""Known ways in which compilers break a kernel. Two are ptxas's, on sm_90, and the simulator cannot see those."""

import re
from collections import defaultdict
from collections.abc import Iterator

from triton.compiler import CompiledKernel

from .sass import Op, count, machine_code

_NO_RESULT = ("ST", "BRA", "BRX", "BAR", "RED.", "REDG", "WARPSYNC", "LDGSTS", "UTMA", "NANOSLEEP", "RET")
_PREDICATE_FIRST = ("SHFL", "LOP3", "ULOP3", "ATOM", "ELECT", "R2UR")
_RESULT_WIDTHS = {r"\.128|LDSM.*\.4": 4, r"\.64|\.WIDE|LDSM.*\.2|CS2R": 2, "": 1}
_DESCRIPTOR_UPPER_HALF = r"0x400000\w\w|-0x[37]fffff\w\w"
Registers = frozenset[int]


def _written(op: Op, prefix: str) -> set[int]:
    """The registers that `op` writes: ordinary ones for the prefix R, and uniform ones for UR."""
    result = op.operands[0]
    if op.opcode.startswith(_PREDICATE_FIRST):
        result = next((name for name in op.operands[:2] if not re.match(r"!?U?P[T\d]", name)), "")
    register = re.fullmatch(prefix + r"(\d+)", result)
    if register is None or op.opcode.startswith(_NO_RESULT):
        return set()
    width = next(width for pattern, width in _RESULT_WIDTHS.items() if re.search(pattern, op.opcode))
    return set(range(int(register[1]), int(register[1]) + width))


def _successors(ops: list[Op], index: int) -> list[int]:
    op, following = ops[index], [index + 1] if index + 1 < len(ops) else []
    if op.target is not None:
        return [op.target, *following] if op.guarded or len(op.operands) > 1 else [op.target]
    if op.opcode.startswith("BRX"):  # into the partitions of a warp-specialised kernel: any code after a jump
        jumps = (n for n, jump in enumerate(ops[:-1]) if jump.opcode.startswith(("BRA", "BRX", "EXIT")))
        return [n + 1 for n in jumps if not ops[n].guarded and not count(ops[n + 1 : n + 4], "TRYWAIT")]
    return [] if op.opcode == "EXIT" and not op.guarded else following


def overwritten_operands(ops: list[Op]) -> Iterator[str]:
    """triton#11781: a register is reused while a wgmma that reads it is in flight."""
    # An instruction, the registers that each committed group reads there, and those of the open group.
    todo: list[tuple[int, tuple[Registers, ...], Registers]] = [(0, (), frozenset())]
    seen = set()
    while todo:
        state = todo.pop()
        if state in seen:
            continue
        seen.add(state)
        index, groups, issuing = state
        op = ops[index]
        if "GMMA" in op.opcode:
            if first := re.fullmatch(r"R(\d+)", op.operands[1]):
                issuing |= set(range(int(first[1]), int(first[1]) + 4))
            if "gsb0" in op.operands:
                groups, issuing = (*groups, issuing)[-4:], frozenset()
        elif op.opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[max(len(groups) - int(op.operands[-1], 16), 0) :]
        elif (in_flight := issuing.union(*groups)) and _written(op, "R") & in_flight:
            yield f"{op} overwrites an operand of a wgmma in flight"
        todo += [(after, groups, issuing) for after in _successors(ops, index)]


def _uniform_reads(op: Op) -> set[int]:
    if "GMMA" in op.opcode:
        first = int(re.findall(r"gdesc\[UR(\d+)", str(op))[0])
        return set(range(first + 2 * op.operands[1].startswith("R"), first + 4))
    if op.opcode.startswith("U") and _written(op, "UR"):
        return {int(number) for number in re.findall(r"\bUR(\d+)", " ".join(op.operands[1:]))}
    return set()


def broken_descriptors(ops: list[Op]) -> Iterator[str]:
    """triton#11366, ptxas 12.8 and 12.9: a wgmma descriptor is built from an unwritten or stale uniform register."""
    writes = [_written(op, "UR") for op in ops]
    known: dict[int, Registers] = {0: frozenset()}  # what some path to each instruction has written
    predecessors, todo = defaultdict(set), [0]
    while todo:
        index = todo.pop()
        written = known[index] | writes[index]
        for after in _successors(ops, index):
            predecessors[after].add(index)
            if after not in known or not written <= known[after]:
                known[after] = known.get(after, frozenset()) | written
                todo.append(after)

    def last_writers(index: int, register: int) -> Iterator[Op]:
        stack, visited = list(predecessors[index]), set()
        while stack:
            if (earlier := stack.pop()) not in visited:
                visited.add(earlier)
                if register in writes[earlier]:
                    yield ops[earlier]
                else:
                    stack += predecessors[earlier]

    for index, written in known.items():
        op = ops[index]
        if _uniform_reads(op) - written:
            yield f"{op} reads a uniform register that nothing wrote"
        # A descriptor's upper half is a constant added to a register, which must hold zero.
        if op.opcode == "UIADD3.X" and re.fullmatch(_DESCRIPTOR_UPPER_HALF, op.operands[2]):
            zero = re.fullmatch(r"UR(\d+)", op.operands[1])
            writers = last_writers(index, int(zero[1])) if zero else ()
            if any(writer.opcode != "UMOV" or writer.operands[1] not in ("URZ", "0x0") for writer in writers):
                yield f"{op} builds a descriptor from a stale register"


def overlong_operands(ttgir: str) -> Iterator[str]:
    """Four threads hold a row of an mma's left operand, each in runs of kWidth."""
    for depth, run in re.findall(r"tt\.dot .* : tensor<\d+x(\d+)x\w+, #ttg\.dot_op<[^>]*kWidth = (\d+)", ttgir):
        if 4 * int(run) > int(depth):
            yield f"a product of depth {depth} has its operand in runs of {run}"


def hazards(kernel: CompiledKernel) -> list[str]:
    ptx = kernel.asm.get("ptx", "")
    ops = machine_code(kernel).ops if "wgmma" in ptx else []
    found = {*overwritten_operands(ops), *broken_descriptors(ops)} if ops else set()
    return sorted(found | set(overlong_operands(kernel.asm["ttgir"]) if "mma.sync" in ptx else ()))

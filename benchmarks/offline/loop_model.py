"""A model of an sm_90 kernel's inner loops: one of a processor's four schedulers, playing its warps' machine code.

It obeys the stall counts and scoreboards that ptxas encoded. Latencies are the H100 measurements published in
FlashGPU-Sim's configuration. Asynchronous copies are taken to arrive in time, and forward branches to fall through.
Its figures rank designs and locate stalls. They are never timings.
"""

import re
from collections import Counter, defaultdict, deque
from functools import cache
from typing import NamedTuple

from triton.compiler import CompiledKernel

from .sass import Op, count, machine_code

# Cycles for which an instruction holds its pipe, and until a scoreboard sees its result. The rest use the ALU.
_PIPES = {
    r"FFMA|FMUL|FADD": ("float", 1, 4),
    r"IMAD\.(WIDE|HI)": ("float", 4, 6),
    r"IMAD|H(FMA|ADD|MUL)2": ("float", 2, 5),
    r"MUFU|F2F\.|F2I|I2F\b": ("special", 8, 18),
    r"HMMA": ("tensor", 6, 22),
    r"LDG\b|ATOMG": ("memory", 4, 300),
    r"(STS|LDGSTS|STL|LDL|STG|REDG?)\S*\.128|(LDSM|STSM)\S*\.4": ("memory", 16, 40),
    r"(LDS\.128|STS\.64|(LDSM|STSM)\S*\.2)": ("memory", 8, 33),
    r"LDS|STS|LDG|STG|RED|LDL|STL|SHFL|LDC|S2U?R": ("memory", 4, 29),
    r"SYNCS|UTMA|FENCE|MEMBAR": ("memory", 2, 36),
    r"U[A-Z]|R2UR": ("uniform", 2, 12),
    r"HGMMA|QGMMA|WARPGROUP|BAR|BRA|NOP|DEPBAR|BSSY|BSYNC|WARPSYNC": ("control", 1, 1),
}
_WGMMA_QUEUE, _WGMMA_TAIL, _BARRIER, _BACK_EDGE = 6, 66, 30, 12
_PORT_PRESSURE = 1.2  # a running wgmma takes register ports from the other instructions
_ITERATIONS, _WARM_UP = 24, 4


class ModelledLoop(NamedTuple):
    """`cycles` is one iteration of every warp on a scheduler; the shares are of those cycles."""

    tensor_share: float
    cycles: float
    flops_per_cycle: float  # for a processor, which can do 4096 in half precision
    programs: int  # resident on a processor
    instructions: int
    other_shares: dict[str, float]


@cache
def _cost(opcode: str) -> tuple[str, int, int]:
    return next((cost for pattern, cost in _PIPES.items() if re.match(pattern, opcode)), ("alu", 2, 6))


def _product(op: Op) -> tuple[float, float, int]:
    """A product's cycles of arithmetic, the cycles that its shared operands allow, and a warpgroup's FLOPs."""
    if op.opcode.startswith("HMMA"):
        return 6, 6, 4 * 2 * 16 * 8 * 16
    if "GMMA" not in op.opcode:
        return 0, 0, 0
    m, n, k = map(int, re.findall(r"\d+", op.opcode)[:3])
    shared_rows = n + m * op.operands[1].startswith("gdesc")
    return n / 2, max(n / 2, shared_rows * 32 / 128), 2 * m * n * k


class _Warp:
    def __init__(self, program: int, start: float) -> None:
        self.program, self.ready, self.step, self.at_barrier = program, start, 0, False
        # The cycles at which each scoreboard clears, each group of wgmma ends, and each iteration ended.
        self.boards = [0.0] * 8
        self.groups: list[float] = []
        self.laps: list[float] = []


def _play(body: list[Op], programs: int, warpgroups: int) -> float:
    """Cycles for an iteration in the steady state. Warps that no barrier joins start out of step."""
    lone = sum(max(op.stall, 1) + _product(op)[1] for op in body) / (programs * warpgroups)
    warps = [_Warp(index // warpgroups, index * lone) for index in range(programs * warpgroups)]
    free: dict[str, float] = defaultdict(float)
    queue: deque[float] = deque([0.0] * _WGMMA_QUEUE, _WGMMA_QUEUE)

    def earliest(warp: _Warp) -> float:
        op = body[warp.step]
        time = max(warp.ready, free["issue"], free[_cost(op.opcode)[0]], *(warp.boards[board] for board in op.waits))
        if "GMMA" in op.opcode:
            return max(time, queue[0])
        if op.opcode.startswith("WARPGROUP.DEPBAR"):
            return max([time, *warp.groups[: len(warp.groups) - int(op.operands[-1], 16)][-1:]])
        return time

    while min(len(warp.laps) for warp in warps) <= _ITERATIONS:
        warp = min((warp for warp in warps if not warp.at_barrier), key=lambda warp: (earliest(warp), warp.ready))
        op, now = body[warp.step], earliest(warp)
        pipe, hold, latency = _cost(op.opcode)
        pressure = _PORT_PRESSURE if now < queue[-1] else 1
        free["issue"], free[pipe], warp.ready = now + pressure, now + hold * pressure, now + max(op.stall, 1)
        for board, delay in zip(op.signals, (latency, min(latency, 10)), strict=True):
            warp.boards[board] = max(warp.boards[board], now + delay)
        if "GMMA" in op.opcode:
            queue.append(max(now, queue[-1]) + _product(op)[1])
            if "gsb0" in op.operands:
                warp.groups.append(queue[-1] + _WGMMA_TAIL)
        elif op.opcode.startswith("BAR.SYNC"):
            alone = op.operands[1:] == ["0x80"]  # 128 threads
            joined = [warp] if alone else [other for other in warps if other.program == warp.program]
            warp.at_barrier = True
            if all(other.at_barrier for other in joined):
                for other in joined:
                    other.at_barrier, other.ready = False, now + _BARRIER
        warp.step = (warp.step + 1) % len(body)
        if warp.step == 0:
            warp.ready += _BACK_EDGE
            warp.laps.append(now)
    steady = (warp.laps[_WARM_UP:] for warp in warps)
    return len(warps) / sum((len(laps) - 1) / (laps[-1] - laps[0]) for laps in steady)


def model_loops(kernel: CompiledKernel) -> list[ModelledLoop]:
    """Each inner loop that multiplies, in the order of the machine code.

    In a warp-specialised kernel, every warpgroup but one is taken to run the loop.
    """
    code = machine_code(kernel)
    warps, shared = kernel.metadata.num_warps, kernel.metadata.shared
    registers = -(-code.registers // 8) * 8 * 32 * warps
    programs = min(65536 // registers, 228 * 1024 // (shared + 1024), 64 // warps)
    warpgroups = max(warps // 4, 1) - bool(count(code.ops, "USETMAXREG"))
    loops = []
    for body in code.loops:
        cycles = _play(body, programs, warpgroups)
        per_cycle = programs * warpgroups / cycles
        held = Counter({"issue": len(body)})
        for op in body:
            pipe, hold, _ = _cost(op.opcode)
            held[pipe] += hold
        shares = {pipe: round(held[pipe] * per_cycle, 2) for pipe in ("issue", "float", "alu", "special", "memory")}
        tensor, _, flops = (sum(column) * per_cycle for column in zip(*map(_product, body), strict=True))
        loops.append(ModelledLoop(round(tensor, 3), round(cycles), round(flops), programs, len(body), shares))
    return loops

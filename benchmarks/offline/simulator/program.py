"""PTX text as a list of instructions whose operands are rows of a register file."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

SHARED_BASE = 1024  # the driver keeps the first kilobyte
PARAMETER_BASE = 1 << 30  # a parameter's address is this plus its index
JUMPS = ("bra", "brx", "ret", "exit")

_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+)\s*:(?!:)|([^;]+);)")
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?([\w.:]+)(.*)", re.DOTALL)
_TOKEN = re.compile(r"[\[\]{}]|[^\s,\[\]{}|+]+")
_INTEGER = re.compile(r"-?(0[xX][0-9a-fA-F]+|\d+)U?")
_FLOAT = re.compile(r"0[fFdD][0-9a-fA-F]{8,16}")

Row = Any  # an index into the register file; in a batch of instructions (batching.py), an array of them


class Address(NamedTuple):
    base: Row
    offset: Any
    coordinates: list[int] | None = None  # of a TMA box


@dataclass(slots=True)
class Instruction:
    text: str
    source: str  # file:line of the kernel's Python
    name: str
    modifiers: list[str]
    operands: list[Any]  # each a row, a list of rows or an Address
    guard: Row | None
    negated: bool
    targets: list[int] = field(default_factory=list)  # of a branch
    step: Any = None  # built when first run


@dataclass
class Program:
    name: str
    n_parameters: int
    instructions: list[Instruction] = field(default_factory=list)
    rows: dict[str, int] = field(default_factory=dict)
    constants: dict[int, int] = field(default_factory=dict)  # immediates and symbols have rows too

    def row(self, token: str) -> int:
        if token not in self.rows:
            self.rows[token] = len(self.rows)
            value = self._value(token)
            if value is not None:
                self.constants[self.rows[token]] = value % 2**64
        return self.rows[token]

    def _value(self, token: str) -> int | None:
        if _INTEGER.fullmatch(token):
            return int(token.removesuffix("U"), 0)
        if _FLOAT.fullmatch(token):
            return int(token[2:], 16)
        if token.startswith(f"{self.name}_param_"):
            return PARAMETER_BASE + int(token.rpartition("_")[2])
        return SHARED_BASE if token == "global_smem" else None

    def operands(self, text: str) -> list[Any]:
        stack: list[list[Any]] = [[]]
        for token in _TOKEN.findall(text):
            if token in "[{":
                stack.append([])
            elif token in "]}":
                items = stack.pop()
                stack[-1].append(items if token == "}" else self._address(*items))
            else:
                stack[-1].append(self.row(token))
        return stack[0]

    def _address(self, base: int, extra: Any = None) -> Address:
        if isinstance(extra, list):
            return Address(base, 0, extra)
        return Address(base, 0 if extra is None else (self.constants[extra] + 2**63) % 2**64 - 2**63)


def parse(ptx: str) -> Program:
    files = dict(re.findall(r'\.file\s+(\d+)\s+"(?:.*/)?(.*?)"', ptx))
    ptx = re.sub(r"//.*", "", ptx)
    ptx = re.sub(r"\.loc\s+(\d+) (\d+).*", lambda at: f".at {files.get(at[1])}:{at[2]};", ptx)
    entry = re.search(r"\.entry (\w+)\((.*?)\)[^{]*", ptx, re.DOTALL)
    assert entry is not None
    program = Program(entry[1], entry[2].count(".param "))

    scopes: list[dict[str, Any]] = []  # inline assembly reuses its labels, each time in braces
    branches, source = [], "?"
    for statement in _STATEMENT.finditer(ptx, entry.end()):
        brace, label, text = statement.groups()
        if brace == "{":
            scopes.append({})
        elif brace == "}":
            scopes.pop()
            if not scopes:
                break
        elif label:
            scopes[-1][label] = len(program.instructions)
        elif text.startswith(".at "):
            source = text[4:]
        elif text.startswith(".branchtargets"):
            scopes[-1][next(reversed(scopes[-1]))] = re.findall(r"[\w$]+", text)[1:]
        elif not text.startswith("."):
            parts = _INSTRUCTION.fullmatch(text)
            assert parts is not None, text
            negated, guard, opcode, rest = parts.groups()
            name, *modifiers = opcode.split(".")
            if name in ("bra", "brx"):
                rest, _, target = rest.rpartition(",")
                branches.append((len(program.instructions), target.strip(), scopes[::-1]))
            guard = None if guard is None else program.row(guard)
            operands = program.operands(rest)
            program.instructions.append(Instruction(text, source, name, modifiers, operands, guard, bool(negated)))

    for index, target, visible in branches:
        found = next(scope[target] for scope in visible if target in scope)
        is_table = isinstance(found, list)
        program.instructions[index].targets = [visible[0][label] for label in found] if is_table else [found]
    return program

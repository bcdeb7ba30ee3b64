"""Reading off what a function computes, by running it on symbols, and matching that with formulas of ours.

Code that branches on a symbol, or leaves a result unused, has no formula. So a match is a proof, up to rounding.
"""

from collections.abc import Callable
from functools import partial, reduce
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

Bindings = dict[str, Any]

_COMMUTATIVE = ("add", "mul", "eq")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _terms_in(value: Any) -> list["Term"]:
    if isinstance(value, (tuple, list)):
        return [term for each in value for term in _terms_in(each)]
    return [value] if isinstance(value, Term) else []


def _operator(op: str) -> Callable[..., Any]:
    return lambda *args: Term(op, *args)


class Term:
    """A value known only by the operation that makes it. A leaf is an "input", an "attribute" or a "variable"."""

    device = None

    def __init__(self, op: str, *args: Any, dtype: torch.dtype | None = None) -> None:
        self.op, self.args, operands = op, args, _terms_in(args)
        self.uses: list[Term] = []
        dtypes = [term.dtype for term in operands if term.dtype is not None]
        self.dtype: torch.dtype | None = dtype or (reduce(torch.promote_types, dtypes) if dtypes else None)
        if dtypes:  # a trace's terms, which come from tensors; patterns and indices have no dtype, and keep nothing
            for term in operands:
                term.uses.append(self)

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __floordiv__, __neg__, __abs__ = (_operator(op) for op in ("sub", "floordiv", "neg", "abs"))
    __le__, __ge__, __gt__, __eq__ = (_operator(op) for op in ("le", "ge", "gt", "eq"))
    __and__, __or__, __call__ = (_operator(op) for op in ("and", "or", "call"))

    def __getitem__(self, index: Any) -> "Term":
        def part(axis: Any) -> Any:
            return Term("slice", axis.start, axis.stop, axis.step) if isinstance(axis, slice) else axis

        return Term("getitem", self, tuple(map(part, index)) if isinstance(index, tuple) else part(index))

    def __iter__(self) -> Any:
        if self.op != "chunk":
            raise TypeError("a symbol has no length")
        return iter([self[index] for index in range(self.args[1])])

    def __bool__(self) -> bool:
        raise TypeError("a symbol has no value")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Term":
        return Term(function.__name__, *args, *(kwargs or {}).values())

    def _method(self, name: str, *args: Any, **kwargs: Any) -> "Term":
        return Term(name, self, *args, *kwargs.values())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not callable(getattr(Tensor, name, None)):
            raise AttributeError(name)
        return partial(self._method, name)

    @property
    def shape(self) -> "Term":
        return Term("shape", self)

    def to(self, *args: Any, **kwargs: Any) -> "Term":
        targets = [each.dtype if isinstance(each, Term) else each for each in (*args, *kwargs.values())]
        dtype = next(iter([each for each in targets if isinstance(each, torch.dtype)]), None)
        return self if dtype is None else Term("cast" if dtype in _FLOATS else "convert", self, dtype=dtype)

    type_as = to

    def float(self) -> "Term":
        return self.to(torch.float32)


def variables(names: str) -> list[Any]:
    """In a pattern, each stands for a module's attribute, or for anything that is no symbol."""
    return [Term("variable", name) for name in names.split()]


def inputs(names: str, dtype: torch.dtype | None = None) -> list[Any]:
    return [Term("input", name, dtype=dtype) for name in names.split()]


def match(pattern: Any, term: Any, bound: Bindings) -> Bindings | None:
    """`bound`, with what the pattern's variables must be for it to equal `term`; or None if it cannot."""
    while isinstance(term, Term) and term.op == "cast":
        term = term.args[0]
    if isinstance(pattern, (tuple, list)):
        if not isinstance(term, (tuple, list)) or len(term) != len(pattern):
            return None
        for part, other in zip(pattern, term, strict=True):
            if (extended := match(part, other, bound)) is None:
                return None
            bound = extended
        return bound
    if not isinstance(pattern, Term):
        return bound if not isinstance(term, (Term, Tensor)) and term == pattern else None
    if pattern.op == "variable":
        if isinstance(term, Term) and term.op != "attribute":
            return None
        name, value = pattern.args[0], term.args[0] if isinstance(term, Term) else term
        return bound | {name: value} if name not in bound or bound[name] is value else None
    if not isinstance(term, Term) or term.op != pattern.op:
        return None
    found = match(pattern.args, term.args, bound)
    return match(pattern.args, term.args[::-1], bound) if found is None and term.op in _COMMUTATIVE else found


class _StandIn:
    """A module as its own `forward` sees it, with symbols for its parts, tensors and floats. It cannot be changed."""

    __slots__ = ("_dtype", "_leaves", "_module", "training")

    def __init__(self, module: nn.Module, leaves: list[Term], dtype: torch.dtype, training: bool) -> None:
        self._module, self._leaves, self._dtype, self.training = module, leaves, dtype, training

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        if isinstance(value, MethodType) and value.__self__ is self._module:
            return MethodType(value.__func__, self)
        if not isinstance(value, (nn.Module, Tensor, float)):
            return value
        self._leaves.append(Term("attribute", name, dtype=self._dtype if isinstance(value, Tensor) else None))
        return self._leaves[-1]


def formula_of(function: Callable[..., Any], leaves: list[Term], *arguments: Any) -> Any:
    """What `function` returns, or None if that does not tell all that it did with `leaves`."""
    try:
        result = function(*arguments)
    except Exception:  # whatever it needed, a symbol was not enough
        return None
    ends, open_terms = {id(term) for term in _terms_in(result)}, {id(term): term for term in leaves}
    seen = set(open_terms)
    while open_terms:
        _, term = open_terms.popitem()
        if not term.uses and id(term) not in ends:
            return None
        open_terms |= {id(use): use for use in term.uses if id(use) not in seen}
        seen |= open_terms.keys()
    return result


def forward_formula(module: nn.Module, x_dtype: torch.dtype, weight_dtype: torch.dtype, training: bool) -> Any:
    """Of a module that takes one tensor, the input "x"."""
    leaves = inputs("x", x_dtype)
    return formula_of(type(module).forward, leaves, _StandIn(module, leaves, weight_dtype, training), leaves[0])

"""Reading causality, windows and packed documents off one of transformers' mask functions."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .terms import Term, inputs, match, variables


class Structure(NamedTuple):
    """A query at p sees the keys from p − left to p + right that lie in its document."""

    left: int | None = None
    right: int | None = None
    documents: Tensor | None = None  # [B, L]


class _IndexingBySymbols(TorchFunctionMode):
    """torch.compile hands a symbolic index to a mode, but not to the symbol."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return Term("getitem", *args) if function is Tensor.__getitem__ else function(*args, **kwargs or {})


def _patterns() -> list[tuple[str, Term]]:
    (row, query, key), (size, positions, ids) = inputs("row query key"), variables("size positions ids")
    patterns = [("documents", ids[row, query] == ids[row, key])]
    # In a packed row they compare positions. Within a document, those differ as the indices do.
    for q, k in ((query, key), (positions[row, query], positions[row, key])):
        patterns += [("causal", k <= q), ("all", q >= 0), ("behind", k > q - size), ("around", abs(q - k) <= size)]
    return patterns


def _conditions(term: Term) -> list[Term]:
    if term.op == "and":
        return _conditions(term.args[0]) + _conditions(term.args[1])
    return [] if term.op == "new_ones" else [term]


def structure_of(mask_function: Callable[..., Any]) -> Structure | None:
    """None if the function says anything more."""
    try:
        with _IndexingBySymbols():
            conditions = _conditions(mask_function(*inputs("row head query key")))
    except Exception:  # an operation that no pattern has
        return None
    found: dict[str, Any] = {}
    patterns = _patterns()
    for condition in conditions:
        for kind, pattern in patterns:
            if kind not in found and (bound := match(pattern, condition, {})) is not None:
                found[kind] = bound
                break
        else:
            return None
    if "documents" not in found and any("positions" in bound for bound in found.values()):
        return None
    around = [found["around"]["size"]] if "around" in found else []
    lefts = around + ([found["behind"]["size"] - 1] if "behind" in found else [])
    if not all(isinstance(side, int) and side >= 0 for side in lefts):
        return None
    right = 0 if "causal" in found else around[0] if around else None
    return Structure(min(lefts) if lefts else None, right, found["documents"]["ids"] if "documents" in found else None)

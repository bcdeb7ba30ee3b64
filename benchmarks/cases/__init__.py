"""The registry of benchmark cases, in parts, the most valuable first."""

from collections.abc import Callable, Iterable, Iterator

from . import attention, fine_tuning, layers, models, ragged
from .case import OURS, Case, Problem

_TOPICS = {
    "dense": attention.dense_cases,
    "masks": attention.mask_cases,
    "bias": attention.bias_cases,
    "decode": attention.decode_cases,
    "ragged": ragged.ragged_cases,
    "norm": layers.norm_cases,
    "products": layers.product_cases,
    "generation": models.generation_cases,
    "swap": fine_tuning.fine_tuning_cases,
    "training": models.training_cases,
    "encoder": models.encoder_cases,
}


def _headline_cases(toy: bool) -> Iterator[Case]:
    return (case for topic in _TOPICS.values() for case in topic(toy) if case.headline)


PARTS: dict[str, Callable[[bool], Iterator[Case]]] = {"headline": _headline_cases, **_TOPICS}


def cases_of(parts: Iterable[str], toy: bool) -> list[Case]:
    """Those that bear on a target come first."""
    cases = {case.name: case for part in parts for case in PARTS[part](toy)}
    return sorted(cases.values(), key=lambda case: case.target is None)


__all__ = ["OURS", "PARTS", "Case", "Problem", "cases_of"]

"""How kernels are judged, and the calls on which `tritonformer check`, the tests and the tuner judge them."""

from .rule import Standard, Verdict, compare, run_with_standards

__all__ = ["Standard", "Verdict", "compare", "run_with_standards"]

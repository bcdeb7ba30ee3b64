"""Runs the PTX that Triton compiles, on CPU tensors. docs/simulator.md says what it sees and what it cannot."""

from .launcher import Launch, launch
from .machine import Fault

__all__ = ["Fault", "Launch", "launch"]

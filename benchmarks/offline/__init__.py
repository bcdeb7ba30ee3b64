"""Everything that checks or measures kernels without a GPU. docs/simulator.md describes it."""

from .gpus import TARGETS, Target, compile_for, run_on
from .sass import machine_code
from .simulator import Fault

__all__ = ["TARGETS", "Fault", "Target", "compile_for", "machine_code", "run_on"]

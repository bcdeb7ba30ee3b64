import os
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--toy", action="store_true", help="tiny sizes, to check that the suite runs")
    parser.addoption("--part", action="append", help="a key of benchmarks.cases.PARTS; all by default")
    parser.addoption("--results", type=Path, help="the folder for results; benchmarks/results by default")
    parser.addoption("--resume", action="store_true", help="skip the cases already measured at this commit")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("toy") and config.getoption("results") is None:
        raise pytest.UsageError("--toy needs --results, to keep its numbers apart from real ones")
    if not config.getoption("toy") and os.environ.get("TRITON_INTERPRET") == "1":
        raise pytest.UsageError("timing needs a GPU; `make bench` prints the counts that hold without one")

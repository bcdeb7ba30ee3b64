"""Times every peer of every case, after checking its result: pytest benchmarks/suite.py"""

import gc
from typing import Any

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

import tritonformer as tf

from . import records, timing
from .cases import OURS, PARTS, Case, Problem

LARGEST_ERROR = 0.03  # of the result's norm: a few roundings to bfloat16
SECONDS_PER_PEER = 0.2


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    toy = metafunc.config.getoption("toy")
    cases = [case for part in metafunc.config.getoption("part") or PARTS for case in PARTS[part](toy)]
    metafunc.parametrize("case", cases, ids=[case.name for case in cases])


def _allocated() -> int:
    gc.collect()
    return torch.cuda.memory_allocated() if timing.DEVICE == "cuda" else 0


def _measure(case: Case, problem: Problem, peer: str, benchmark: BenchmarkFixture, toy: bool) -> records.Record:
    before = _allocated()
    run = problem.peers[peer]()
    result, unchecked = run(), _allocated()
    error = problem.error(result)
    before += _allocated() - unchecked  # the expected result is kept, and is no peer's memory
    del result
    if not error <= LARGEST_ERROR:
        return {"status": "wrong", "reason": f"relative error {error:.2g}"}
    run()  # torch.compile's CUDA graphs are recorded on a later call

    peak = 0
    if timing.DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    first = timing.seconds_of(run)
    if timing.DEVICE == "cuda":
        peak = torch.cuda.max_memory_allocated() - before
    calls = 1 if toy else timing.calls_per_round(first)
    rounds = 1 if toy else max(3, min(int(SECONDS_PER_PEER / (calls * first)), 20))
    host = timing.host_seconds(run, rounds)
    timed = timing.without_host_time(run) if case.graphed else run
    benchmark.pedantic(timed, iterations=calls, rounds=rounds, warmup_rounds=0 if toy else 1)
    stats = benchmark.stats.stats  # type: ignore[union-attr]
    return {"status": "ok", "median": stats.median, "spread": stats.iqr, "host": host, "peak_bytes": peak}


def _fixture_for(peer: str, case: Case, request: pytest.FixtureRequest) -> BenchmarkFixture:
    """A pytest-benchmark fixture times one function, and a case has several."""
    session: Any = request.config._benchmarksession  # type: ignore[attr-defined]
    options = session.options | {"timer": type(session.options["timer"])(timing.settled_clock), "group": case.name}
    fixture = BenchmarkFixture(
        request.node,
        add_stats=session.benchmarks.append,
        logger=session.logger,
        warner=request.node.warn,
        disabled=False,
        **options,
    )
    fixture.name = peer
    return fixture


def test_case(case: Case, request: pytest.FixtureRequest) -> None:
    toy, path = (
        request.config.getoption("toy"),
        records.file_for(request.config.getoption("results") or records.RESULTS),
    )
    done = [old for old in records.read(path) if old["case"] == case.name and records.stamp().items() <= old.items()]
    if request.config.getoption("resume") and done and len(done) == done[0]["n_peers"]:
        pytest.skip("already measured")
    torch.manual_seed(0)
    torch.compiler.reset()
    problem = case.build()
    common = {
        "case": case.name,
        "series": case.series,
        "length": case.length,
        "target": case.target,
        "toy": toy,
        "n_peers": len(problem.peers),
        "flops": problem.flops,
        "bytes": problem.bytes_moved,
        "ceilings": timing.ceilings(),
        **records.stamp(),
    }
    outcomes = {}
    for peer in problem.peers:
        try:
            with tf.backend("triton"):
                outcome = _measure(case, problem, peer, _fixture_for(peer, case, request), toy)
        except Exception as error:  # a peer may refuse in any way that it likes
            kinds = ((ModuleNotFoundError, "not installed"), (torch.OutOfMemoryError, "out of memory"))
            status = next((name for kind, name in kinds if isinstance(error, kind)), "refused")
            outcome = {"status": status, "reason": str(error).strip().partition("\n")[0][:200]}
        outcomes[peer] = outcome
        records.store(path, common | {"peer": peer} | outcome)
    assert outcomes[OURS]["status"] == "ok", outcomes[OURS]

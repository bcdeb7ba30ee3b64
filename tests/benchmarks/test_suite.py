"""The benchmark runner, on cases whose peers go wrong."""

import os
import sys
from functools import partial
from types import ModuleType

import pytest
import torch
import typer

from benchmarks import measure, records, suite, timing
from benchmarks.cases import OURS, Case, Problem, attention, layers
from benchmarks.cases.case import NotInstalled, installed
from tests.support import DEVICE
from tritonformer import reference


def raising(error):
    def peer():
        raise error

    return peer


def case_with(**peers):
    def right():
        return lambda: torch.ones(1)

    return Case("case", lambda: Problem({OURS: right, **peers, "last": right}, lambda result: abs(result.item() - 1)))


def statuses(folder):
    return {row["peer"]: row["status"] for row in records.read(records.file_for(folder))}


def test_only_known_ways_of_declining_are_excused(tmp_path):
    case = case_with(
        sdpa=raising(RuntimeError("No available kernel. Aborting execution.")),
        absent=lambda: installed("no_such_package.ops", "f"),
        greedy=raising(torch.OutOfMemoryError()),
        broken=raising(TypeError("unexpected keyword")),
        off=lambda: lambda: torch.tensor([1.04]),
        nan=lambda: lambda: torch.tensor([torch.nan]),
    )
    suite.run_case(case, records.file_for(tmp_path), toy=True, quick=False)
    expected = ["ok", "refused", "not installed", "out of memory", "crashed", "wrong", "wrong", "ok"]
    assert list(statuses(tmp_path).values()) == expected


def test_a_package_that_fails_to_import_is_not_merely_absent(tmp_path, monkeypatch):
    (tmp_path / "half_installed.py").write_text("import its_missing_extension")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError):
        installed("half_installed", "f")
    with pytest.raises(NotInstalled):
        installed("math", "f")


def test_an_interrupted_run_goes_on_from_where_it_stopped(tmp_path):
    path = records.file_for(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        suite.run_case(case_with(compiled=raising(AssertionError), slow=raising(KeyboardInterrupt)), path, True, True)
    assert statuses(tmp_path) == {OURS: "ok", **dict.fromkeys(("compiled", "slow", "last"), records.PENDING)}
    ours = records.read(path)[0]
    suite.run_case(case_with(compiled=raising(TypeError), slow=raising(TypeError)), path, True, False)
    assert statuses(tmp_path) == {OURS: "ok", "compiled": "crashed", "slow": "crashed", "last": "ok"}
    assert records.read(path)[0] == ours


def run_a_case_whose_peer_dies(parts, path, toy, quick):
    suite.run_case(case_with(dies=partial(os._exit, 1)), path, toy, quick)


@pytest.mark.slow
def test_a_peer_that_kills_the_process_is_a_failure_every_time(tmp_path, monkeypatch):
    monkeypatch.setattr(suite, "_run_parts", run_a_case_whose_peer_dies)
    monkeypatch.setattr(suite, "cases_of", lambda *_: [case_with()])
    for _ in range(2):
        with pytest.raises(typer.Exit) as stop:
            suite.main(None, toy=True, quick=False, results=tmp_path)
        assert stop.value.exit_code == 1 and statuses(tmp_path) == {OURS: "ok", "dies": "crashed", "last": "ok"}


def test_l2_is_flushed_before_every_timed_call(monkeypatch):
    events = []
    monkeypatch.setattr(timing, "flush_l2", lambda: events.append("flush"))
    assert len(timing.device_seconds(lambda: events.append("call"), 3)) == 3 and events == ["flush", "call"] * 3


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
    window = tuple(None if side < 0 else side for side in window_size)
    heads = (x.transpose(1, 2) for x in (q, k, v))
    return reference.attention(*heads, causal=causal, window=window, dropout_p=dropout_p).transpose(1, 2)


def varlen(q, k, v, query_offsets, key_offsets, longest_query, longest_key, *, window_size):
    lengths = query_offsets.diff().tolist()
    assert query_offsets.dtype is torch.int32 and max(lengths) == longest_query
    documents = zip(*(x[None].split(lengths, 1) for x in (q, k, v)), strict=True)
    return torch.cat([flash_attn_func(*document, window_size=window_size) for document in documents], 1)[0]


def liger_add_and_norm(x, residual, weight, eps, offset=0.0, casting_mode="llama", in_place=True):
    return reference.rms_norm(x, weight, eps=eps, residual=residual)


STAND_INS = {
    "flash_attn": {"flash_attn_func": flash_attn_func, "flash_attn_varlen_func": varlen},
    "flash_attn_interface": {"flash_attn_func": flash_attn_func},
    "flash_attn.cute": {"flash_attn_func": lambda *heads, **options: (flash_attn_func(*heads, **options), None)},
    "torch.nn.attention.varlen": {"varlen_attn": varlen},
    "liger_kernel.transformers.functional": {
        "liger_fused_add_rms_norm": liger_add_and_norm,
        "liger_layer_norm": lambda x, weight, bias, eps: reference.layer_norm(x, weight, bias, eps=eps),
        "liger_swiglu": lambda gate, up: torch.nn.functional.silu(gate) * up,
        "liger_fused_linear_cross_entropy": reference.linear_cross_entropy,
    },
}


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU runs the real ones")
def test_peers_that_need_a_gpu_are_called_in_their_own_layouts(monkeypatch):
    for name, functions in STAND_INS.items():
        monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
        vars(module).update(functions)
    topics = (attention.dense_cases, attention.mask_cases, attention.decode_cases, layers.norm_cases)
    measured = set()
    for case in (case for topic in (*topics, layers.product_cases) for case in topic(True)):
        problem = case.build()
        for peer in problem.peers:
            if peer.startswith(("Flash", "Liger", "torch's varlen")) and "dropout" not in case.name:
                assert problem.error(problem.peers[peer]()()) <= measure.LARGEST_ERROR, (case.name, peer)
                measured.add(peer)
    assert len(measured) == 6

"""The tuner's choices and its file, on a clock that stands in for a GPU's."""

import json
import os
import sys
import time

import pytest
import torch
from typer.testing import CliRunner

from tritonformer.accuracy import isolation
from tritonformer.accuracy.isolation import Crash, run_isolated
from tritonformer.cli import app
from tritonformer.kernels import configs, tuned_tiles
from tritonformer.kernels.tile_tables import NO_TILES, Tiles, table_of
from tritonformer.tuning import search, summary

KEY, CPU = "norm_forward/any/1024", torch.device("cpu")
GPU = configs.H100._replace(name="Some GPU / 80GB")
SHIPPED = table_of("sm_90")


def tiles_in_use():
    return configs.tiles_for(CPU, "norm_forward", "any", 1024)


@pytest.fixture
def path(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(configs, "gpu_of", lambda device: GPU)
    configs.table_for.cache_clear()
    yield tuned_tiles.tuned_path(GPU.name)
    configs.table_for.cache_clear()


@pytest.fixture
def run(monkeypatch, path):
    """Four rows are fastest but wrong, and eight warps come next."""

    def in_this_process(function, jobs, *_, **__):
        return ((key, function(*arguments)) for key, arguments in jobs.items())

    def seconds_of(call):
        call()
        return 0.001 if tiles_in_use().rows == 4 else 0.002 if tiles_in_use().warps == 8 else 0.004

    is_right = search.is_right
    monkeypatch.setattr(
        search, "is_right", lambda key, table, device: is_right(key, table, device) and table[key].rows != 4
    )
    monkeypatch.setattr(search, "seconds_of", seconds_of)
    monkeypatch.setattr(search, "run_isolated", in_this_process)
    monkeypatch.setattr(isolation, "run_isolated", in_this_process)
    monkeypatch.setattr(summary, "CASES", {"toy": summary.Case(1, 20, 20, 8, documents=2)})
    monkeypatch.setattr(sys.modules["tritonformer.cli.tune"], "_gpu", lambda: CPU)
    return lambda *arguments: CliRunner().invoke(app, ["tune", *map(str, arguments)], catch_exceptions=False).output


@pytest.mark.interpreter
def test_it_keeps_the_fastest_right_shape_and_later_calls_use_it(work, run, path):
    output = run(KEY, "--most", 5)
    assert f"{KEY}: [2, 1024, 0, 8, 1, 1], of 4 timed; 2.00× as fast as before" in output
    assert str(path) in output and "SDPA, ms" in output and "1.00×" in output and work.launches["attention_dkdv"]
    configs.table_for.cache_clear()
    assert tiles_in_use() == Tiles(2, 1024, 0, 8, 1)
    assert path.parent.name == "tritonformer" and "Some-GPU-80GB-triton-3." in path.name


@pytest.mark.interpreter
def test_it_can_write_a_checkouts_table_instead(run, path, tmp_path):
    run(KEY, "--most", 5, "--tables", tmp_path)
    assert json.loads((tmp_path / "sm_90.json").read_bytes()) == {KEY: [2, 1024, 0, 8, 1, 1]} and not path.exists()


def test_an_unknown_key_is_refused(run):
    with pytest.raises(ValueError, match="no key of the tile tables starts with 'conv'"):
        run("conv")


def test_it_needs_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "needs a GPU" in str(CliRunner().invoke(app, ["tune"]).exception)


def test_a_new_shape_must_win_by_more_than_the_noise():
    assert search.winner({"old": 1.0, "new": 0.99}, "old") == "old"
    assert search.winner({"old": 1.0, "new": 0.9}, "old") == "new"


def test_near_shapes_come_first_and_the_portable_kernels_compete_with_hoppers():
    for key, shipped in SHIPPED.items():
        shapes = tuned_tiles.candidates(key, shipped)
        assert shapes[0] == shipped and (shapes[1] == NO_TILES) == ("hopper" in key)
    assert tuned_tiles.candidates("attention_forward/half/64", Tiles(128, 64, 0, 4, 3))[1] == Tiles(128, 64, 0, 4, 4)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:40], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace(KEY, "other"), "damaged"),
        (lambda text: text.replace("0, 8, 1, 1", "0, 3, 1, 1"), "not a possible shape"),
        (lambda text: text.replace("0, 8, 1, 1", "0, 8.0, 1, 1"), "not a possible shape"),
        (lambda text: text.replace('"kernels": "', '"kernels": "0'), "another version"),
    ],
)
def test_a_damaged_or_stale_file_is_ignored_with_a_message(path, spoil, message):
    tuned_tiles.write_tuned(path, {KEY: Tiles(2, 1024, 0, 8, 1)})
    path.write_text(spoil(path.read_text()))
    with pytest.warns(UserWarning, match=f"ignores .*{message}"):
        assert tiles_in_use() == SHIPPED[KEY]


@pytest.mark.slow
def test_a_job_that_crashes_dies_or_hangs_costs_only_its_own_result(monkeypatch):
    monkeypatch.setattr(isolation, "LONGEST_JOB", 25)
    code = {"raises": "1 / 0", "dies": "__import__('os').abort()", "hangs": "__import__('time').sleep(999)"}
    jobs = {name: (text,) for name, text in (code | {"works": "__import__('os').getpid()"}).items()}
    results = dict(run_isolated(eval, jobs, CPU))
    assert results.pop("works") != os.getpid()
    assert results == {
        "raises": Crash("ZeroDivisionError: division by zero"),
        "dies": Crash("its process died"),
        "hangs": Crash("it did not end within 25 seconds"),
    }


def test_no_job_starts_after_the_time_is_up():
    assert not list(run_isolated(time.sleep, {"late": (999,)}, CPU, seconds=0))

import subprocess
import sys

import pytest

from benchmarks import gpu_report, records, report
from benchmarks.cases import OURS, PARTS, cases_of
from benchmarks.markdown import PAGE
from benchmarks.offline.efficiency import modelled_efficiency
from benchmarks.offline.python_time import python_time
from benchmarks.targets import TARGETS


def run(module, *arguments):
    return subprocess.check_output([sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)], text=True)


def record(case, peer, median=None, **fields):
    common = {"series": case, "length": 4096, "target": "dense", "flops": 1e12, "bytes": 0, "ceilings": {"flops": 8e14}}
    timing = {"status": "ok", "median": median, "spread": 0, "host": 1e-5, "peak_bytes": 2**20} if median else {}
    return {"case": case, "peer": peer, **records.stamp(), **common, **timing, **fields}


def test_the_report_puts_losses_first_and_shows_refusals():
    results = [
        record("win", OURS, 0.002),
        record("win", "SDPA flash", 0.004),
        record("win", "naive", status="out of memory"),
        record("loss", OURS, 0.004),
        record("loss", "SDPA flash", 0.005),
        record("loss", "SDPA cuDNN", 0.002),
        record("loss", "stale", 0.001, commit="older"),
    ]
    lines = report.cases_table(results).splitlines()[2:]
    assert [cell.strip() for cell in lines[0].split("|")[1:7]] == [
        "loss",
        "0.50×",
        OURS,
        "4.000 ± 0.000",
        "250 TFLOP/s",
        "31%",
    ]
    assert "out of memory" in lines[-1] and len({line.count("|") for line in lines}) == 1
    summary = report.targets_table(results).splitlines()[2:]
    assert "1.25× to 2.00×" in summary[0] and "not measured" in summary[1]


def test_a_crashed_peer_marks_every_ratio_that_it_might_have_changed():
    results = [record("a", OURS, 0.002), record("a", "SDPA flash", 0.004), record("a", "SDPA cuDNN", status="crashed")]
    assert "2.00× (some crashed)" in report.cases_table(results).splitlines()[2]
    assert "2.00× (some crashed)" in report.targets_table(results).splitlines()[4]


def test_the_gpu_report_starts_with_values_graphs_and_headlines_and_keeps_to_its_limits(tmp_path):
    first, *_ = gpu_report.plan([], tmp_path, toy=False)
    assert [step.module[0] for step in first] == ["tritonformer", "pytest", "benchmarks.suite", "benchmarks.suite"]
    headlines = {case.target for case in cases_of(["headline"], False)}
    assert headlines == {"dense", "mask", "relative bias", "norm", "feed-forward 768", "decode", "generation"}
    assert gpu_report.SECONDS_PER_PART + 20 < 8 * 60 and gpu_report.SECONDS_IN_ALL + 20 < 25 * 60


@pytest.mark.parametrize(
    ("module", "seconds", "outcome"),
    [
        (["this"], 60, "passed"),
        (["no_such_module"], 60, "FAILED"),
        (["timeit", "-n1", "import time; time.sleep(99)"], 0.5, "cut short"),
        (["this"], 0, "not reached"),
    ],
)
def test_only_a_step_that_ends_well_has_passed(tmp_path, module, seconds, outcome):
    assert gpu_report.run(gpu_report.Step("step", module, seconds), tmp_path / "log", float("inf")) == outcome


def test_every_target_has_cases_and_every_case_its_own_name():
    cases = [case for name, part in PARTS.items() if name != "headline" for case in part(False)]
    assert {case.target for case in cases} - {None} == {target.key for target in TARGETS}
    assert len({case.name for case in cases}) == len(cases)


def test_the_docs_show_what_the_committed_results_say():
    files = sorted(records.RESULTS.glob("*.jsonl"))
    tables = [report.targets_table(records.read(file)) for file in files] or [report.targets_table([])]
    assert any(table in PAGE.read_text(encoding="utf-8") for table in tables)


@pytest.mark.slow
def test_the_suite_and_the_report_at_toy_sizes(tmp_path):
    run("gpu_report", "--toy", "--results", tmp_path)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".jsonl", ".log", ".md"]
    (file,) = tmp_path.glob("*.jsonl")
    results = records.read(file)
    timed = {(row["case"], row["peer"]) for row in results if row["status"] == "ok"}
    assert {case for case, peer in timed if peer == OURS} == {case.name for case in cases_of(PARTS, True)}
    assert {"FlexAttention", "SDPA flash"} <= {peer for _, peer in timed}
    # What a CPU cannot run, or this environment lacks. Anything else is a fault in the case.
    excuses = (
        "No available kernel",
        "No viable backend",
        "backward on CPU",
        "'CPU' backend",
        "no dropout",
        "there is no",
    )
    assert not [row for row in results if row["status"] != "ok" and not any(each in row["reason"] for each in excuses)]

    page = tmp_path / "page.md"
    page.write_text("<!-- timings -->\n<!-- end of timings -->\n")
    run("report", file, "--write", "--page", page)
    assert "BERT, 60% padding" in page.read_text(encoding="utf-8") and (tmp_path / "speed.png").exists()


@pytest.mark.slow
def test_the_counts():
    output = run("counts", "--target", "sm_90", "--no-modelled")
    assert "attention_dkdv" in output and "reference" in output


@pytest.mark.slow
def test_the_model_ranks_the_hopper_kernels_above_the_portable_ones(compiler):
    portable, hopper = (compiler(modelled_efficiency, "Dense, head 64", hopper) for hopper in (False, True))
    assert 0.4 < portable < 7 / 9 and portable < hopper <= 1


def test_the_python_time_is_taken_without_a_driver(compiler):
    assert all(seconds > 0 for seconds in compiler(python_time, "Causal forward, length 32"))

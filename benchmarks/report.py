"""Turn one GPU's results into tables, worst ratio first, and plots.

python -m benchmarks.report [RESULTS.jsonl] [--write]
"""

import math
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer
from matplotlib.figure import Figure

from . import records
from .markdown import PAGE, publish, table
from .records import OURS, PENDING, Record
from .targets import TARGETS, Peers, share_of_ceiling, speedup


def _grouped(rows: list[Record], field: str) -> dict[str, list[Record]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[field]].append(row)
    return groups


def _that_ran(rows: list[Record]) -> Peers:
    """Ours, and the peers that were timed beside it. A run cut short leaves older lines among the new."""
    ours = next((row for row in rows if row["peer"] == OURS and row["status"] == "ok"), None)
    stamp = ("commit", "torch", "triton", "transformers")
    return {
        row["peer"]: row
        for row in rows
        if ours and row["status"] == "ok" and all(row[key] == ours[key] for key in stamp)
    }


def _caveat(rows: list[Record]) -> str:
    """What keeps figures from these rows from being the whole truth."""
    gaps = {row["status"] for row in rows if row["status"] == PENDING or records.is_failure(row)}
    return f" (some {', '.join(sorted(gaps))})" if gaps else ""


def targets_table(results: list[Record]) -> str:
    lines = []
    for target in TARGETS:
        rows = [row for row in results if row["target"] == target.key]
        figures = (target.figure(peers) for case in _grouped(rows, "case").values() if (peers := _that_ran(case)))
        known = sorted(figure for figure in figures if figure is not None)
        span = " to ".join(dict.fromkeys(target.style.format(figure) for figure in known[:1] + known[-1:]))
        measured = (span or "not measured") + _caveat(rows)
        lines.append([target.work, target.measure, target.first_step, target.goal, measured])
    return table(["Work", "Measure", "First step", "Goal", "Measured"], lines)


def _peer_cells(row: Record, ours: Record | None) -> list[str]:
    if row["status"] != "ok":
        return [row["peer"], row["status"], *[""] * 5]
    share, seconds = share_of_ceiling(row), row["median"]
    rate = (
        f"{row['flops'] / seconds / 1e12:.0f} TFLOP/s" if row["flops"] else f"{row['bytes'] / seconds / 1e9:.0f} GB/s"
    )
    return [
        row["peer"],
        f"{seconds * 1e3:.3f} ± {row['spread'] * 1e3 / 2:.3f}",
        *(("", "") if share is None else (rate, f"{share:.0%}")),
        f"{row['peak_bytes'] / 2**20:,.0f}",
        f"{row['host'] * 1e6:,.0f}",
        "" if ours is None or row is ours else f"{seconds / ours['median']:.2f}×",
    ]


def cases_table(results: list[Record]) -> str:
    def ratio(rows: list[Record]) -> float:
        peers = _that_ran(rows)
        return (speedup(peers) or math.inf) if peers else 0.0

    lines = []
    for rows in sorted(_grouped(results, "case").values(), key=ratio):
        peers, best = _that_ran(rows), ratio(rows)
        verdict = ("none" if best in (0, math.inf) else f"{best:.2f}×") + _caveat(rows)
        ordered = sorted(rows, key=lambda row: (row["peer"] != OURS, row.get("median", math.inf)))
        for index, row in enumerate(ordered):
            heading = ["", ""] if index else [row["case"], verdict]
            lines.append(heading + _peer_cells(row, peers.get(OURS) if row["peer"] in peers else None))
    header = ["Case", "Over the best peer", "Peer", "ms", "Rate", "Of ceiling", "Peak MiB", "Host µs", "Ours is"]
    return table(header, lines)


def tables(results: list[Record]) -> str:
    if not results:
        return targets_table(results)
    stamp = "{gpu}, torch {torch}, Triton {triton}, transformers {transformers}, commit {commit}"
    heading = f"Measured on {'; '.join(sorted({stamp.format(**row) for row in results}))}."
    if ceilings := [row["ceilings"] for row in results if row["status"] == "ok"]:
        heading += f" Ceilings: {ceilings[-1]['flops'] / 1e12:.0f} TFLOP/s and {ceilings[-1]['bytes'] / 1e9:.0f} GB/s."
    return "\n\n".join((heading, targets_table(results), cases_table(results)))


def plot(results: list[Record], path: Path) -> bool:
    """Speed and memory against length, for each series that has several. False if none has."""
    timed = sorted((row for row in results if row["status"] == "ok" and row["length"]), key=lambda row: row["length"])
    series = {name: rows for name, rows in _grouped(timed, "series").items() if len(_grouped(rows, "length")) > 1}
    if not series:
        return False
    peers = sorted(
        _grouped([row for rows in series.values() for row in rows], "peer"), key=lambda peer: (peer != OURS, peer)
    )
    figure = Figure(figsize=(10, 2.8 * len(series) + 0.8), layout="constrained")
    lines = {}
    for (speed, memory), (name, rows) in zip(
        figure.subplots(len(series), 2, squeeze=False), series.items(), strict=True
    ):
        unit, divisor, label = ("flops", 1e12, "TFLOP/s") if rows[0]["flops"] else ("bytes", 1e9, "GB/s")
        for peer, points in _grouped(rows, "peer").items():
            lengths = [point["length"] for point in points]
            style = {"color": f"C{peers.index(peer)}", "marker": "o", "linewidth": 3 if peer == OURS else 1.2}
            (lines[peer],) = speed.plot(lengths, [point[unit] / point["median"] / divisor for point in points], **style)
            memory.plot(lengths, [max(point["peak_bytes"], 1) / 2**20 for point in points], **style)
        speed.set(ylabel=label, ylim=(0, None))
        memory.set(ylabel="peak MiB", yscale="log")
        for axes in (speed, memory):
            axes.set(title=name, xlabel="length", xscale="log")
            ticks = sorted({row["length"] for row in rows})
            axes.set_xticks(ticks, map(str, ticks))
            axes.set_xticks([], minor=True)
    figure.legend(list(lines.values()), list(lines), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=100)
    return True


def main(
    results: Annotated[
        Path | None, typer.Argument(help="By default this GPU's file, or else the first there is.")
    ] = None,
    write: Annotated[bool, typer.Option(help="Also put the tables and the plot in the page.")] = False,
    page: Path = PAGE,
) -> None:
    if results is not None and not results.is_file():
        raise typer.BadParameter(f"{results} does not exist")
    candidates = [records.file_for(records.RESULTS), *sorted(records.RESULTS.glob("*.jsonl"))]
    rows = records.read(results or next((path for path in candidates if path.exists()), candidates[0]))
    if write and page == PAGE and any(row["toy"] for row in rows):
        raise typer.BadParameter("results at toy sizes say nothing of speed, and stay out of the docs")

    sections = [tables(rows)]
    if write and plot(rows, page.with_name("speed.png")):
        sections.append("![Speed and peak memory against length](speed.png)")
    publish("timings", "\n\n".join(sections), write, page)


if __name__ == "__main__":
    typer.run(main)

"""What the page's tables say, as plain text."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from megafp8.console import size_text
from megafp8.report.history import History, MetricsRow, number

MEMORY_PARTS = ("peak", "parameter", "gradient", "optimizer", "activation")
MOST_EVENTS = 200
MOST_TENSORS = 6


class Table(NamedTuple):
    title: str
    heads: Sequence[str]
    rows: Sequence[Sequence[object]]  # Without any, the table is left out.


def overview(runs: Sequence[History]) -> Table:
    rows = []
    for run in runs:
        name = run.name
        if run.unreadable_lines:
            name += f" ({run.unreadable_lines} unreadable lines passed over)"
        steps = run.rows["train"][-1]["iteration"] if run.rows["train"] else 0
        losses = [_formatted(_last_loss(run, kind), ".4f") for kind in ("train", "valid", "test")]
        speeds = [speed for _, speed in run.series("train", "tokens_per_second") if speed]
        median_speed = statistics.median(speeds) if speeds else None
        rollbacks = sum(event.name == "rollback" for event in run.events)
        rows.append([name, f"{steps:,}", *losses, _formatted(median_speed, ",.0f"), _skipped_steps(run), rollbacks])
    heads = ("run", "steps", "last loss", "validation", "test", "median tokens/s", "skipped steps", "rollbacks")
    return Table(title="", heads=heads, rows=rows)


def events(runs: Sequence[History]) -> Table:
    rows = []
    for run in runs:
        notable = [event for event in run.events if (event.name, event.reason) != ("save", "--save-interval")]
        if len(notable) > MOST_EVENTS:
            rows.append([run.name, "", "", f"{len(notable) - MOST_EVENTS:,} earlier events are in the metrics file"])
        for event in notable[-MOST_EVENTS:]:
            steps = f"{event.first}" if event.first == event.last else f"{event.first} to {event.last}"
            rows.append([run.name, steps, event.name, event.reason])
    return Table("Events, apart from periodic saves", heads=("run", "step", "event", "reason"), rows=rows)


def memory(runs: Sequence[History]) -> Table:
    rows = []
    for run in runs:
        if run.rows["memory"]:
            latest = run.rows["memory"][-1]
            sizes = [size_text(number(latest, f"{part}_bytes") or 0) for part in MEMORY_PARTS]
            rows.append([run.name, *sizes])
    return Table("Memory of the rank that uses most", heads=("run", *MEMORY_PARTS), rows=rows)


def fp8_tensors(runs: Sequence[History]) -> Table:
    rows = []
    for run in runs:
        measured = run.rows["fp8"]
        latest = [row for row in measured if row["iteration"] == measured[-1]["iteration"]]
        latest.sort(key=_share_lost, reverse=True)
        for row in latest[:MOST_TENSORS]:
            amax = _formatted(number(row, "amax"), ".3g")
            shares = [_formatted(number(row, name), ".3%") for name in ("underflow", "saturated")]
            rows.append([run.name, row.get("layer"), row.get("tensor"), amax, *shares])
    heads = ("run", "layer", "tensor", "amax", "underflow", "saturated")
    return Table("FP8 tensors that lose most, when last measured", heads=heads, rows=rows)


def _last_loss(run: History, kind: str) -> float | None:
    return number(run.rows[kind][-1], "lm_loss") if run.rows[kind] else None


def _skipped_steps(run: History) -> int:
    """A step that was skipped again after a rollback counts once."""
    steps: set[float] = set()
    for event in run.events:
        if event.name == "skip":
            count = round(event.last - event.first) + 1
            steps.update(event.first + offset for offset in range(count))
    return len(steps)


def _share_lost(row: MetricsRow) -> float:
    return (number(row, "underflow") or 0) + (number(row, "saturated") or 0)


def _formatted(value: float | None, form: str) -> str:
    return "none" if value is None else format(value, form)

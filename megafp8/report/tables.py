"""What the page's tables say, as plain text."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from megafp8.console import size_text
from megafp8.report.history import History, number

MEMORY_PARTS = ("peak", "parameter", "gradient", "optimizer", "activation")
MOST_VALUE_CHARS = 200


class Table(NamedTuple):
    title: str
    heads: Sequence[str]
    rows: Sequence[Sequence[object]]  # Without any, the table is left out.


def overview(runs: Sequence[History]) -> Table:
    """Older files do not count tokens."""
    counts_tokens = any(run.train.last("consumed_tokens") is not None for run in runs)
    rows = []
    for run in runs:
        name = run.name
        if run.unreadable_lines:
            name += f" ({run.unreadable_lines} unreadable lines passed over)"
        lengths = [f"{run.train.last_step if run.train else 0:,.0f}"]
        if counts_tokens:
            lengths.append(_formatted(run.train.last("consumed_tokens"), ",.0f"))
        losses = [_formatted(series.last("lm_loss"), ".4f") for series in (run.train, run.valid, run.test)]
        speed = _formatted(run.train.median("tokens_per_second"), ",.0f")
        rows.append([name, *lengths, *losses, speed, run.events.skipped_steps, run.events.counts["rollback"]])
    lengths = ["steps", "tokens"] if counts_tokens else ["steps"]
    heads = ("run", *lengths, "last loss", "validation", "test", "median tokens/s", "skipped steps", "rollbacks")
    return Table(title="", heads=heads, rows=rows)


def differing_flags(runs: Sequence[History]) -> Table:
    known = [run for run in runs if run.flags]
    rows = []
    for name in dict.fromkeys(name for run in known for name in run.flags):
        values = [run.flags.get(name) for run in known]
        if any(value != values[0] for value in values[1:]):
            rows.append([name, *(json.dumps(value, ensure_ascii=False)[:MOST_VALUE_CHARS] for value in values)])
    return Table("Flags that differ, at each run's last launch", ("flag", *(run.name for run in known)), rows)


def changes(runs: Sequence[History]) -> Table:
    rows: list[list[object]] = []
    for run in runs:
        if earlier := run.events.counts["change"] - len(run.events.changes):
            rows.append([run.name, "", f"{earlier:,} earlier changes are in the metrics file"])
        rows += [[run.name, change.first, change.reason] for change in run.events.changes]
    return Table("Changes on resuming", heads=("run", "step", "change"), rows=rows)


def events(runs: Sequence[History]) -> Table:
    rows = []
    for run in runs:
        if earlier := run.events.counts["notable"] - len(run.events.notable):
            rows.append([run.name, "", "", f"{earlier:,} earlier events are in the metrics file"])
        for event in run.events.notable:
            steps = f"{event.first}" if event.first == event.last else f"{event.first} to {event.last}"
            rows.append([run.name, steps, event.name, event.reason])
    return Table("Events, apart from periodic saves", heads=("run", "step", "event", "reason"), rows=rows)


def memory(runs: Sequence[History]) -> Table:
    rows = []
    for run in runs:
        if run.memory:
            sizes = [size_text(number(run.memory, f"{part}_bytes") or 0) for part in MEMORY_PARTS]
            rows.append([run.name, *sizes])
    return Table("Memory of the rank that uses most", heads=("run", *MEMORY_PARTS), rows=rows)


def fp8_tensors(runs: Sequence[History]) -> Table:
    rows = []
    for run in runs:
        for row in run.worst_tensors:
            amax = _formatted(number(row, "amax"), ".3g")
            shares = [_formatted(number(row, name), ".3%") for name in ("underflow", "saturated")]
            rows.append([run.name, row.get("layer"), row.get("tensor"), amax, *shares])
    heads = ("run", "layer", "tensor", "amax", "underflow", "saturated")
    return Table("FP8 tensors that lose most, when last measured", heads=heads, rows=rows)


def _formatted(value: float | None, form: str) -> str:
    return "none" if value is None else format(value, form)

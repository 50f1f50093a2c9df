"""What the page's tables say, as plain text."""

import itertools
import json
import os
from collections.abc import Sequence
from typing import NamedTuple

from megafp8.console import size_text
from megafp8.report.events import MOST_LISTED
from megafp8.report.history import History, number
from megafp8.report.sources import SourceLoss, shown_name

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
            rows.append([name, *_where_they_differ([json.dumps(value, ensure_ascii=False) for value in values])])
    title = "Flags that differ, at each run's last launch"
    if unknown := [run.name for run in runs if not run.flags]:
        title += f" (not recorded by {', '.join(unknown)})"
    return Table(title, ("flag", *(run.name for run in known)), rows)


def _where_they_differ(texts: list[str]) -> list[str]:
    """Two long blends may share their first thousand paths."""
    start = 0
    if max(map(len, texts)) > MOST_VALUE_CHARS:
        shared = os.path.commonprefix(texts)  # noqa: RUF071 (characters are meant)
        start = max(0, len(shared) - MOST_VALUE_CHARS // 2)
    end = start + MOST_VALUE_CHARS
    return [f"{'...' if start else ''}{text[start:end]}{'...' if text[end:] else ''}" for text in texts]


def source_losses(sources: dict[str, list[SourceLoss]]) -> Table:
    rows: list[list[object]] = []
    for name, losses in itertools.islice(sources.items(), MOST_LISTED):
        for run, valid, test in losses:
            cells = ["none"] * 4
            if valid:
                cells = [f"{valid.step:,.0f}", f"{valid.last:.4f}", f"{valid.lowest:.4f}", f"{valid.rise:+.4f}"]
            rows.append([shown_name(name), run, *cells, _formatted(test.last if test else None, ".4f")])
    if len(sources) > MOST_LISTED:
        rows.append([f"{len(sources) - MOST_LISTED:,} more sources are in the metrics file"])
    return Table("Loss by source", ("source", "run", "step", "validation", "lowest", "rise", "test"), rows)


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

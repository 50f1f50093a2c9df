"""Read a metrics file, which may span kills and rollbacks, as one run's history."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megafp8.errors import UserError

MetricsRow = dict[str, Any]
Point = tuple[float, float | None]  # None breaks a line.
KINDS = ("train", "valid", "test", "memory", "fp8")


@dataclass
class Event:
    name: str
    first: int  # Like events at consecutive steps are joined.
    last: int
    reason: str  # The first one's.


@dataclass
class History:
    name: str
    rows: dict[str, list[MetricsRow]] = field(default_factory=lambda: {kind: [] for kind in KINDS})
    undone: list[list[MetricsRow]] = field(default_factory=list)  # Stretches of training that the run went back over.
    events: list[Event] = field(default_factory=list)
    unreadable_lines: int = 0

    def series(self, kind: str, name: str) -> list[Point]:
        return points(self.rows[kind], name)

    def add(self, row: MetricsRow) -> None:
        """A training step that comes a second time undoes all that was recorded from that step on."""
        kind = row["kind"]
        step = row["iteration"]
        train = self.rows["train"]
        if kind == "train" and train and train[-1]["iteration"] >= step:
            self.undone.append(self._drop("train", step))
            for other in ("valid", "test", "fp8"):
                self._drop(other, step)
        if kind in KINDS:
            self.rows[kind].append(row)
        elif kind in ("event", "warning"):
            self._add_event(name=str(row.get("event", kind)), step=step, reason=str(row.get("reason", "")))

    def _add_event(self, name: str, step: int, reason: str) -> None:
        if self.events:
            latest = self.events[-1]
            is_alike = latest.name == name and _gist(latest.reason) == _gist(reason)
            if is_alike and latest.last == step - 1:
                latest.last = step
                return
        self.events.append(Event(name, first=step, last=step, reason=reason))

    def _drop(self, kind: str, step: int) -> list[MetricsRow]:
        """Remove the rows from `step` on, and return them."""
        rows = self.rows[kind]
        dropped = []
        while rows and rows[-1]["iteration"] >= step:
            dropped.append(rows.pop())
        return dropped[::-1]


def _gist(reason: str) -> str:
    """A reason without its figures, which follow a comma or a bracket."""
    return reason.partition(",")[0].partition("(")[0]


def points(rows: list[MetricsRow], name: str) -> list[Point]:
    return [(row["iteration"], number(row, name)) for row in rows]


def number(row: MetricsRow, name: str) -> float | None:
    value = row.get(name)
    return float(value) if isinstance(value, int | float) and abs(value) < 1e100 else None


def read_history(path: Path, name: str) -> History:
    """A line that is no row, as a kill can leave, is counted and passed over."""
    history = History(name)
    found = False
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            for line in filter(str.strip, file):
                if row := _row(line):
                    history.add(row)
                    found = True
                else:
                    history.unreadable_lines += 1
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Name the file that --metrics-file wrote.") from None
    if not found:
        raise UserError(f"{path} holds no metrics rows. Name the file that --metrics-file wrote.")
    return history


def _row(line: str) -> MetricsRow | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    whole = isinstance(row, dict) and isinstance(row.get("kind"), str) and number(row, "iteration") is not None
    return row if whole else None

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
        kind, step, train = row["kind"], row["iteration"], self.rows["train"]
        if kind == "train" and train and train[-1]["iteration"] >= step:
            self.undone.append(self._drop("train", step))
            for other in ("valid", "test", "fp8"):
                self._drop(other, step)
        if kind in KINDS:
            self.rows[kind].append(row)
        elif kind in ("event", "warning"):
            name, reason = str(row.get("event", kind)), str(row.get("reason", ""))
            latest = self.events[-1] if self.events else None
            if latest and (latest.name, _gist(latest.reason), latest.last) == (name, _gist(reason), step - 1):
                latest.last = step
            else:
                self.events.append(Event(name, step, step, reason))

    def _drop(self, kind: str, step: int) -> list[MetricsRow]:
        rows, dropped = self.rows[kind], []
        while rows and rows[-1]["iteration"] >= step:
            dropped.append(rows.pop())
        return dropped[::-1]


def _gist(reason: str) -> str:
    return reason.partition(",")[0].partition("(")[0]


def points(rows: list[MetricsRow], name: str) -> list[Point]:
    return [(row["iteration"], number(row, name)) for row in rows]


def number(row: MetricsRow, name: str) -> float | None:
    value = row.get(name)
    return float(value) if isinstance(value, int | float) and abs(value) < 1e100 else None


def read_history(path: Path, name: str) -> History:
    """A line that is no row, as a kill can leave, is counted and passed over."""
    history, found = History(name), False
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

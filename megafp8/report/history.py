"""Read a metrics file, which may span kills and rollbacks, as one run's history."""

import io
import json
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from megafp8.errors import UserError
from megafp8.report.curves import Curves
from megafp8.report.events import Events
from megafp8.report.layers import Layers
from megafp8.report.series import LARGEST, Record, Series

MetricsRow = dict[str, Any]

MAX_ROW_CHARS = 20_000_000  # The longest is a launch's flags, with every path of its blend.
MOST_TENSORS = 6
_TRAIN_FIELDS = ("lm_loss", "grad_norm", "learning_rate", "tokens_per_second", "consumed_tokens")
# Any other field of a row of losses is taken for a loss that the run adds.
_STANDARD_FIELDS = {"kind", "iteration", *_TRAIN_FIELDS, "consumed_samples", "step_seconds", "sources"}
_KNOWN_KINDS = {
    "train",
    "valid",
    "test",
    "fp8",
    "layer_stats",
    "fp8_audit",
    "experts",
    "memory",
    "config",
    "event",
    "warning",
}
_parse_start = json.JSONDecoder().raw_decode


class History:
    """It holds no row for long, so a million steps take no more memory than a few thousand."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.train = Series(*_TRAIN_FIELDS)
        self.undone = Series(*_TRAIN_FIELDS)  # Stretches of training that the run went back over, with gaps between.
        self.valid = Series("lm_loss")
        self.test = Series("lm_loss")
        self.added_train, self.added_valid = Curves(), Curves()  # The losses beside the language loss.
        self.valid_sources, self.test_sources = Curves(), Curves()  # The language loss on each dataset.
        self.fp8 = Series("underflow", "saturated")  # In percent, each of the tensor where it is largest.
        self.worst_tensors: list[MetricsRow] = []  # Those that lost most, when last measured.
        self.layers = Layers()
        self.memory: MetricsRow | None = None
        self.flags: dict[str, Any] = {}  # Of the latest launch.
        self.events = Events()
        self.unreadable_lines = 0
        self._may_go_back = False  # Whether a resume or a rollback has come since the last step.

    def add(self, row: MetricsRow) -> None:
        kind = row["kind"]
        step = row["iteration"]
        self._follow(row)
        if kind == "train":
            self.train.push(_record(row, _TRAIN_FIELDS))
            if not row.keys() <= _STANDARD_FIELDS:
                self.added_train.add(step, _added_losses(row))
        elif kind == "valid":
            self.valid.push(_record(row, self.valid.names))
            self.added_valid.add(step, _added_losses(row))
            self.valid_sources.add(step, _sources(row))
        elif kind == "test":
            self.test.push(_record(row, self.test.names))
            self.test_sources.add(step, _sources(row))
        elif kind == "fp8":
            self._add_tensor(row)
        elif kind == "layer_stats":
            self.layers.add_statistics(row)
        elif kind == "experts":
            self.layers.add_experts(row)
        elif kind == "fp8_audit":
            self.layers.add_audit(row)
        elif kind == "memory":
            self.memory = row
        elif kind == "config":
            self.flags = row["flags"] if isinstance(row.get("flags"), dict) else {}
        elif row.get("event") == "change" and isinstance(row.get("changes"), list):
            self.events.add_changes(step, [str(change) for change in row["changes"]])
        else:
            self.events.add(name=str(row.get("event", kind)), step=step, reason=str(row.get("reason", "")))

    def _follow(self, row: MetricsRow) -> None:
        """A step that comes a second time, taken or passed over, undoes all that was recorded from that step on."""
        event = row.get("event") if row["kind"] == "event" else None
        if event in ("resume", "rollback"):
            self._may_go_back = True
        elif row["kind"] == "train" or (event == "skip" and self._may_go_back):
            self._may_go_back = False
            if self.train.last_step >= row["iteration"]:
                self._undo_from(row["iteration"])

    def _undo_from(self, step: int) -> None:
        gap = (self.train.last_step + 0.5, *(math.nan for _ in _TRAIN_FIELDS))
        self.undone.push(gap)
        while self.train.last_step >= step:
            self.undone.push(self.train.pop())
        curves = self.added_train, self.added_valid, self.valid_sources, self.test_sources
        for series in self.valid, self.test, self.fp8, *(each.series for each in curves):
            while series.last_step >= step:
                series.pop()
        self.layers.undo_from(step)

    def _add_tensor(self, row: MetricsRow) -> None:
        step = row["iteration"]
        shares = [100 * (number(row, name) or 0.0) for name in self.fp8.names]
        if self.fp8.last_step == step:
            shares = list(map(max, shares, self.fp8.pop()[1:]))
        else:
            self.worst_tensors = []
        self.fp8.push((step, *shares))
        worst = self.worst_tensors
        if len(worst) < MOST_TENSORS or _share_lost(row) > _share_lost(worst[-1]):
            self.worst_tensors = sorted([*worst, row], key=_share_lost, reverse=True)[:MOST_TENSORS]


def _added_losses(row: MetricsRow) -> MetricsRow:
    return {name: value for name, value in row.items() if name not in _STANDARD_FIELDS}


def _sources(row: MetricsRow) -> MetricsRow:
    return row["sources"] if isinstance(row.get("sources"), dict) else {}


def _share_lost(row: MetricsRow) -> float:
    return (number(row, "underflow") or 0) + (number(row, "saturated") or 0)


def _record(row: MetricsRow, names: tuple[str, ...]) -> Record:
    """As `number` for each name, but without its call, which would take seconds over a million rows."""
    record = [row["iteration"]]
    for value in map(row.get, names):
        record.append(value if isinstance(value, (float, int)) and -LARGEST < value < LARGEST else math.nan)
    return record


def number(row: MetricsRow, name: str) -> float | None:
    value = row.get(name)
    return float(value) if isinstance(value, (float, int)) and abs(value) < LARGEST else None


def read_history(path: Path, name: str) -> History:
    """A line that is no row, as a kill can leave, is counted and passed over. Later releases may add kinds of rows."""
    history = History(name)
    found = False
    try:
        for line in _lines(path):
            row = _parsed(line)
            if row is not None and row["kind"] not in _KNOWN_KINDS:
                continue
            if row is None or number(row, "iteration") is None:
                history.unreadable_lines += 1
            else:
                history.add(row)
                found = True
    except OSError as error:
        raise UserError(
            f"Cannot write to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a folder with room."
        ) from None
    if not found:
        raise UserError(f"{path} holds no metrics rows. Name the file that --metrics-file wrote.")
    return history


def _lines(path: Path) -> Iterator[str]:
    """Those that are not blank. One pass, so the file may be a pipe."""
    try:
        with open(path, "rb") as raw, _decoding(raw) as file:
            while line := file.readline(MAX_ROW_CHARS + 1):
                line = line.strip("\0 \t\r\n\ufeff")  # A crash can leave zeros where rows were lost.
                if len(line) > MAX_ROW_CHARS:
                    raise UserError(
                        f"{path} has a line of more than {MAX_ROW_CHARS:,} characters, which is no metrics row. "
                        "Name the file that --metrics-file wrote."
                    )
                if line:
                    yield line
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Name the file that --metrics-file wrote.") from None


def _decoding(raw: io.BufferedReader) -> IO[str]:
    encoding = json.detect_encoding(raw.peek(4)[:4].lstrip(b"\0"))
    return io.TextIOWrapper(raw, encoding, errors="replace")


def _parsed(line: str) -> MetricsRow | None:
    try:
        row, end = _parse_start(line)
    except (ValueError, RecursionError):
        return None
    return row if end == len(line) and isinstance(row, dict) and isinstance(row.get("kind"), str) else None

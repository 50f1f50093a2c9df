"""What a run measured of each layer: its statistics, its experts' loads, and the errors that the FP8 audit found."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from megafp8.report.series import LARGEST, Series

COLUMNS = 240  # Of a map: one for every two pixels.
MOST_ROWS = 160  # Of a map. In a deeper model, neighbouring layers share one.
MOST_KINDS = 12  # Of linear layer.
# A block's place is its number. These two lie below the first block and above the last.
EMBEDDING, OUTPUT = -1, 10**6
_STATISTICS = ("activation_rms", "activation_amax", "activation_grad_rms", "grad_norm", "underflow", "saturated")
_OF_EXPERTS = ("peak_load", "idle_experts", "dropped")
_WITHIN_BLOCK = re.compile(r"layers\.([0-9]{1,5})(?:\.(.+))?", re.DOTALL)

Places = Callable[[list[float]], list[float]]  # Where steps lie on the axis.


class LayerMap(NamedTuple):
    """One figure of one run, as layers against time."""

    cells: np.ndarray  # [rows, COLUMNS], from the lowest layer. NaN where there is none, and infinite for a `null`.
    span: tuple[float, float]  # On the axis.
    lowest: int  # The place of the first row.
    highest: int  # Of the last, where the output's is one more than the last block's.
    has_output: bool


class ByLayer:
    """Records of a step, a layer's place, and some figures."""

    def __init__(self, *names: str) -> None:
        self.series = Series("place", *names)

    def add(self, step: float, place: int, figures: Mapping[str, Any]) -> None:
        self.series.push((step, place, *(_cell(figures, name) for name in self.series.names[1:])))

    def drop_after(self, step: float) -> None:
        while self.series.last_step > step:
            self.series.pop()

    def map_of(self, name: str, places_of: Places) -> LayerMap | None:
        """A cell has the largest of its values, so that no spike is lost. It reaches back to the measurement before."""
        steps, layers = self._extent(name)
        if not layers:
            return None
        first, second, last = places_of([steps[0], steps[min(1, len(steps) - 1)], steps[-1]])
        start = max(0.0, 2 * first - second) if second > first else 0.0
        width = max(last - start, 1.0, 1e-9 * abs(last))
        above_blocks = max((layer for layer in layers if layer != OUTPUT), default=EMBEDDING) + 1
        lowest, highest = min(layers[0], above_blocks), min(layers[-1], above_blocks)
        count = highest - lowest + 1
        cells = np.full((min(count, MOST_ROWS), COLUMNS), np.nan)
        for records in self._chunks(name):
            rows = (np.minimum(records[:, 1], above_blocks) - lowest) * len(cells) // count
            columns = np.ceil((np.array(places_of(records[:, 0].tolist())) - start) / width * COLUMNS) - 1
            np.fmax.at(cells, (rows.astype(np.int64), columns.clip(0, COLUMNS - 1).astype(np.int64)), records[:, 2])
        for column in reversed(range(COLUMNS - 1)):
            if np.isnan(cells[:, column]).all():
                cells[:, column] = cells[:, column + 1]
        return LayerMap(cells, (start, start + width), lowest, highest, has_output=layers[-1] == OUTPUT)

    def largest(self, name: str) -> tuple[int, float] | None:
        """The place and the value, when last measured."""
        best = (-math.inf, -math.inf, 0.0)
        for records in self._chunks(name):
            best = max([best, *map(tuple, records[records[:, 0] == records[:, 0].max()][:, [0, 2, 1]].tolist())])
        step, value, place = best
        return (int(place), value) if math.isfinite(step) else None

    def _extent(self, name: str) -> tuple[list[float], list[int]]:
        """The first two steps and the last, and the layers' places, each in order."""
        steps, layers = np.empty(0), np.empty(0)
        for records in self._chunks(name):
            steps, layers = np.union1d(steps, records[:, 0]), np.union1d(layers, records[:, 1])
            steps = np.union1d(steps[:2], steps[-1:])
        return steps.tolist(), layers.astype(np.int64).tolist()

    def _chunks(self, name: str) -> Iterator[np.ndarray]:
        """Each is `[records, 3]`: the step, the place and the value, of some records that have one."""
        field = 1 + self.series.names.index(name)
        for chunk in self.series.chunks():
            if len(records := chunk[~np.isnan(chunk[:, field])][:, [0, 1, field]]):
                yield records


class Layers:
    def __init__(self) -> None:
        self.statistics = ByLayer(*_STATISTICS, "update_ratio")
        self.experts = ByLayer(*_OF_EXPERTS)
        self.errors: dict[str, ByLayer] = {}  # By the linear layer's name within its block.
        self.loss_gap = Series("loss_gap")

    def __bool__(self) -> bool:
        return bool(self.statistics.series or self.experts.series or self.errors)

    def with_figure(self, name: str) -> ByLayer:
        return self.experts if name in _OF_EXPERTS else self.statistics

    def add_statistics(self, row: Mapping[str, Any]) -> None:
        place = _place(str(row.get("layer")))
        if place is None:
            return
        figures = dict(row)
        if (weights := _cell(row, "weight_norm")) > 0 and "update_norm" in row:
            figures["update_ratio"] = _cell(row, "update_norm") / weights
        self.statistics.add(row["iteration"], place, figures)

    def add_experts(self, row: Mapping[str, Any]) -> None:
        if (place := _place(str(row.get("layer")))) is not None:
            self.experts.add(row["iteration"], place, row)

    def add_audit(self, row: Mapping[str, Any]) -> None:
        step, errors, gap = row["iteration"], row.get("errors"), _cell(row, "loss_gap")
        self._drop_audits_after(step - 1)
        self.loss_gap.push((step, gap if math.isfinite(gap) else math.nan))
        for name, error in errors.items() if isinstance(errors, dict) else ():
            block, kind = match.groups() if (match := _WITHIN_BLOCK.fullmatch(name)) else (None, None)
            if kind and kind not in self.errors and len(self.errors) < MOST_KINDS:
                self.errors[kind] = ByLayer("error")
            if block and kind in self.errors:
                self.errors[kind].add(step, int(block), {"error": error})

    def undo_from(self, step: float) -> None:
        """A step's audit comes before its `train` row, so that of this step is the new one already."""
        self.statistics.drop_after(step - 1)
        self.experts.drop_after(step - 1)
        self._drop_audits_after(step)

    def _drop_audits_after(self, step: float) -> None:
        while self.loss_gap.last_step > step:
            self.loss_gap.pop()
        for errors in self.errors.values():
            errors.drop_after(step)


def layer_name(place: int) -> str:
    return {EMBEDDING: "embedding", OUTPUT: "output"}.get(place, f"layers.{place}")


def _place(layer: str) -> int | None:
    if match := _WITHIN_BLOCK.fullmatch(layer):
        return int(match[1])
    return {"embedding": EMBEDDING, "output": OUTPUT}.get(layer)


def _cell(figures: Mapping[str, Any], name: str) -> float:
    """A `null` stands for a value that was not finite, which is worth showing."""
    value = figures.get(name, math.nan)
    if not isinstance(value, (float, int)):
        return math.inf if value is None else math.nan
    return math.inf if abs(value) >= LARGEST else value

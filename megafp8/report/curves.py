"""Values by step under names that only the rows tell: an extension's losses, or each dataset's."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from megafp8.report.series import LARGEST, Point, Series

MOST_NAMES = 100_000  # As many as a list of datasets has.


class Trend(NamedTuple):
    """Of one name's finite values."""

    step: float  # Of the last.
    last: float
    lowest: float

    @property
    def rise(self) -> float:
        return self.last - self.lowest


class Curves:
    """All share one series, with a record for each value. So thousands of names take one file, and little memory."""

    def __init__(self) -> None:
        self.indices: dict[str, int] = {}  # By name, in the order in which they came.
        self.is_cut = False  # Whether names past the first `MOST_NAMES` were passed over.
        self.series = Series("index", "value")

    def add(self, step: float, values: Mapping[str, object]) -> None:
        """Anything but a finite number is a gap in its curve."""
        for name, value in values.items():
            if name not in self.indices and len(self.indices) == MOST_NAMES:
                self.is_cut = True
                continue
            index = self.indices.setdefault(name, len(self.indices))
            finite = value if isinstance(value, (float, int)) and -LARGEST < value < LARGEST else math.nan
            self.series.push((step, index, finite))

    def points(self, name: str) -> list[Point]:
        own = Series("value")
        if name in self.indices:
            for chunk in self.series.chunks():
                for record in chunk[chunk[:, 1] == self.indices[name]][:, [0, 2]].tolist():
                    own.push(record)
        return own.points("value")

    def trends(self) -> dict[str, Trend]:
        """Of each name that has a finite value."""
        newest = np.full((len(self.indices), 2), np.nan)  # The step and the value.
        lowest = np.full(len(self.indices), np.nan)
        for chunk in self.series.chunks():
            newest_first = chunk[~np.isnan(chunk[:, 2])][::-1]
            indices = newest_first[:, 1].astype(np.int64)
            np.fmin.at(lowest, indices, newest_first[:, 2])
            present, places = np.unique(indices, return_index=True)
            newest[present] = newest_first[places][:, [0, 2]]
        trends = map(Trend._make, np.column_stack([newest, lowest]).tolist())
        return {name: trend for name, trend in zip(self.indices, trends, strict=True) if not math.isnan(trend.last)}

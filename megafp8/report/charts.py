"""Line charts as inline SVG. Their size does not grow with the length of the run."""

import itertools
import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from megafp8.report.history import Event, Point

LEFT, RIGHT, TOP, BOTTOM = 52, 14, 10, 26  # Margins, in pixels.
MARKED = ("save", "skip", "warning", "stop", "rollback")  # The later are drawn on top.


class Line(NamedTuple):
    label: str
    points: Sequence[Point]
    colour: int
    style: str = "line"  # Or "dots", or "undone".


class Axis(NamedTuple):
    low: float
    high: float
    start: float  # In pixels.
    end: float

    def place(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low)
        return round(self.start + min(max(share, 0), 1) * (self.end - self.start), 1)

    def ticks(self, count: int, least_step: float = 0.0) -> list[float]:
        rough = max((self.high - self.low) / count, least_step)
        step = next(s for m in (1, 2, 5, 10) if (s := m * 10 ** math.floor(math.log10(rough))) >= rough)
        return [index * step for index in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


def chart(title: str, lines: list[Line], events: list[Event], wide: bool = False, log: bool = False) -> str:
    """A figure, or nothing if there is no point to draw."""
    if log:
        lines = [
            line._replace(points=[(x, math.log10(y) if y and y > 0 else None) for x, y in line.points])
            for line in lines
        ]
    drawn = [(x, y) for line in lines for x, y in line.points if y is not None]
    if not drawn:
        return ""
    width, height = (1120, 300) if wide else (540, 200)
    steps = [x for line in lines for x, _ in line.points] + [event.last for event in events]
    x_axis = Axis(min(steps) - 1, max(steps) + 1e-9 * abs(max(steps)), LEFT, width - RIGHT)
    y_axis = _value_axis([y for _, y in drawn], height)
    parts = [*_grid(x_axis, y_axis, log), *_marks(events, x_axis, y_axis)]
    parts += [_drawn(line, x_axis, y_axis) for line in lines]
    svg = f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    return f'<figure class="{"wide" * wide}"><figcaption>{escape(title)}</figcaption>{svg}</figure>'


def _value_axis(values: list[float], height: int) -> Axis:
    low, high = min(values), max(values)
    margin = max(0.05 * (high - low), 0.001 * abs(high), 1e-30) if high or low else 1.0
    return Axis(max(low - margin, 0) if low >= 0 else low - margin, high + margin, height - BOTTOM, TOP)


def _grid(x_axis: Axis, y_axis: Axis, log: bool) -> list[str]:
    parts, ticks = [], y_axis.ticks(6)
    if log and y_axis.high - y_axis.low > 0.6:
        decades = range(math.floor(y_axis.low), math.ceil(y_axis.high) + 1)
        round_values = [d + math.log10(m) for d in decades for m in ((1, 2, 5) if len(decades) < 5 else (1,))]
        inside = [tick for tick in round_values if y_axis.low <= tick <= y_axis.high]
        ticks = inside[:: len(inside) // 8 + 1]
    for tick in ticks:
        y, label = y_axis.place(tick), f"{10**tick:.3g}" if log else _short(tick)
        parts.append(f'<path class="grid" d="M{x_axis.start} {y}H{x_axis.end}"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y + 4}" text-anchor="end">{label}</text>')
    for tick in x_axis.ticks(round((x_axis.end - x_axis.start) / 70), least_step=1):
        parts.append(
            f'<text x="{x_axis.place(tick)}" y="{y_axis.start + 18}" text-anchor="middle">{_short(tick)}</text>'
        )
    return parts


def _short(value: float) -> str:
    if 1e4 <= abs(value) < 1e6:
        return f"{value / 1e3:.4g}k"
    return f"{value / 1e6:.4g}M" if 1e6 <= abs(value) < 1e10 else f"{value:.4g}"


def _marks(events: list[Event], x_axis: Axis, y_axis: Axis) -> list[str]:
    """One of a kind for each pixel. Saves are short ticks, so that they do not hide the rest."""
    parts = []
    for name in MARKED:
        places = {round(x_axis.place(event.first)): event for event in events if event.name == name}
        for x, event in places.items():
            height = 6 if name == "save" else y_axis.start - y_axis.end
            box = f'x="{x}" y="{y_axis.start - height}" width="{max(x_axis.place(event.last) - x, 1.5):.1f}"'
            note = escape(f"{name} at step {event.first}: {event.reason[:300]}")
            parts.append(f'<rect class="{name}" {box} height="{height}"><title>{note}</title></rect>')
    return parts


def _drawn(line: Line, x_axis: Axis, y_axis: Axis) -> str:
    path = []
    for known, stretch in itertools.groupby(line.points, key=lambda point: point[1] is not None):
        placed = [(x_axis.place(x), y_axis.place(y)) for x, y in stretch if y is not None]
        if known:
            kept = []
            for _, group in itertools.groupby(placed, key=lambda point: int(point[0])):
                column = list(group)  # Its extremes are kept, in order, so no spike is lost.
                extremes = min(column, key=lambda point: point[1]), max(column, key=lambda point: point[1])
                kept += sorted(set(extremes), key=column.index)
            joint = "h0M" if line.style == "dots" else "L"
            path.append("M" + joint.join(f"{x} {y}" for x, y in kept) + "h0")
    shape = "".join(dict.fromkeys(path))
    return f'<path class="{line.style} c{line.colour % 8}" d="{shape}"><title>{escape(line.label)}</title></path>'

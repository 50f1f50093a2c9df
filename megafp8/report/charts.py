"""Line charts, drawn by matplotlib as inline SVG. Their size does not grow with the length of the run."""

import io
import itertools
import math
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple
from xml.etree import ElementTree

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from megafp8.report.events import MARKED, Event
from megafp8.report.series import Point

RUN_COLOURS = ("#2f6fde", "#d9730d", "#1a9b6c", "#a04fd6", "#0e9bb5", "#d1478c", "#8a8a1f", "#7d8590")
EVENT_COLOURS = {
    "save": "#7d8590",
    "skip": "#e3c34177",
    "warning": "#a08ccf55",
    "resume": "#0e9bb588",
    "stop": "#555555dd",
    "change": "#1a9b6c",
    "rollback": "#e5484d",
}

# Greys on no background suit both a light and a dark page.
_STYLE = {
    "svg.fonttype": "none",  # Labels stay text.
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 11,
    "figure.frameon": False,
    "axes.facecolor": "none",
    "axes.edgecolor": "none",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": "#88888833",
    "xtick.bottom": False,
    "xtick.labelcolor": "#7d8590",
    "ytick.left": False,
    "ytick.labelcolor": "#7d8590",
    "lines.linewidth": 1.1,
    "lines.solid_capstyle": "round",
    "path.simplify": False,  # `_thinned` has done that.
}
_PIXELS_PER_INCH = 72  # As matplotlib's SVG counts them.
_LEFT_MARGIN = 62
_RIGHT_MARGIN = 18
_TOP_MARGIN = 10
_BOTTOM_MARGIN = 26
_MOST_JOINED_DOTS = 100  # More would only thicken their line.
_SVG = "http://www.w3.org/2000/svg"
ElementTree.register_namespace("", _SVG)  # An HTML parser knows only these two prefixes.
ElementTree.register_namespace("xlink", "http://www.w3.org/1999/xlink")

Style = Literal["line", "dots", "joined", "undone"]


class Line(NamedTuple):
    label: str
    points: Sequence[Point]
    run: int  # The run's place on the page, which gives the colour.
    style: Style = "line"


class Mark(NamedTuple):
    """An event, and where it lies on the axis."""

    event: Event
    start: float
    end: float


class Chart(NamedTuple):
    title: str
    svg: str  # Markup, in which users' text is escaped.
    wide: bool
    note: str = ""  # After the title.


class _Note(NamedTuple):
    """What to add to a line in the SVG."""

    artist: Artist
    css_class: str
    tooltip: str


def chart(title: str, lines: list[Line], marks: list[Mark], wide: bool = False, log: bool = False) -> Chart | None:
    """None if there is no point to draw."""
    if log:
        lines = [line._replace(points=_positive(line.points)) for line in lines]
    values = [value for line in lines for _, value in line.points if value is not None]
    if not values:
        return None
    places = [place for line in lines for place, _ in line.points]
    places += [place for mark in marks for place in (mark.start, mark.end)]
    left = min(places) - 1
    # The margin keeps the two ends apart where a float cannot tell a step from the next.
    right = max(places) + 1e-9 * abs(max(places))

    with styled(title):
        figure, axes = empty_figure(wide)
        axes.set_xlim(left, right)
        units_per_pixel = (right - left) / axes.bbox.width
        notes = [_draw_line(axes, line, units_per_pixel) for line in lines if line.points]
        _scale_values(axes, min(values), max(values), log=log)
        rectangles = _rectangles(axes, marks, units_per_pixel)
        return Chart(title, svg=as_svg(figure, title, notes, rectangles), wide=wide)


def styled(title: str) -> AbstractContextManager[None]:
    """The salt makes the ids differ between charts, and stay the same from one call to the next."""
    return matplotlib.style.context(["default", _STYLE, {"svg.hashsalt": title}])


def run_colour(run: int) -> str:
    return RUN_COLOURS[run % len(RUN_COLOURS)]


def _positive(points: Sequence[Point]) -> list[Point]:
    return [(step, value if value is not None and value > 0 else None) for step, value in points]


def empty_figure(wide: bool, right_margin: int = _RIGHT_MARGIN) -> tuple[Figure, Axes]:
    width = 1120 if wide else 540
    height = 300 if wide else 200
    figure = Figure(figsize=(width / _PIXELS_PER_INCH, height / _PIXELS_PER_INCH), dpi=_PIXELS_PER_INCH)
    figure.subplots_adjust(
        left=_LEFT_MARGIN / width,
        right=1 - right_margin / width,
        bottom=_BOTTOM_MARGIN / height,
        top=1 - _TOP_MARGIN / height,
    )
    axes = figure.add_subplot()
    axes.xaxis.set_major_locator(MaxNLocator(nbins=width // 80, steps=[1, 2, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(_tick_label)
    return figure, axes


def _scale_values(axes: Axes, low: float, high: float, log: bool) -> None:
    if log:
        axes.set_yscale("log")
    elif axes.get_ylim()[0] < 0 <= low:  # The margin should not suggest negative values.
        axes.set_ylim(bottom=0)
    value_ticks(axes, low, high, log)


def value_ticks(axes: Axes, low: float, high: float, log: bool) -> None:
    if log:
        multiples = (1, 2, 5) if high < 100 * low else (1,)
        axes.yaxis.set_major_locator(LogLocator(subs=multiples, numticks=8))
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.yaxis.set_major_locator(MaxNLocator(nbins=6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(_tick_label)


def _tick_label(value: float, _position: float) -> str:
    if 1e4 <= abs(value) < 1e6:
        return f"{value / 1e3:.4g}k"
    for suffix, size in ("M", 1e6), ("B", 1e9), ("T", 1e12):
        if size <= abs(value) < 1e3 * size:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"


def _rectangles(axes: Axes, marks: list[Mark], units_per_pixel: float) -> list[ElementTree.Element]:
    """One of a kind for each pixel. Saves are short ticks, so that they do not hide the rest.

    They are plain rectangles, since matplotlib would take seconds for a long run's thousands of saves.
    """
    box = axes.bbox.frozen()
    left = axes.get_xlim()[0]
    rectangles = []
    for name in MARKED:
        height = 6 if name == "save" else box.height
        by_length = sorted((each for each in marks if each.event.name == name), key=lambda each: each.end - each.start)
        by_pixel = {round(mark.start / units_per_pixel): mark for mark in by_length}
        for event, start, end in by_pixel.values():
            place = {
                "x": box.x0 + (start - left) / units_per_pixel,
                "y": _TOP_MARGIN + box.height - height,
                "width": max((end - start) / units_per_pixel, 1.5),
                "height": height,
            }
            rectangle = ElementTree.Element(f"{{{_SVG}}}rect", {key: f"{value:.1f}" for key, value in place.items()})
            rectangle.attrib |= {"class": name, "fill": EVENT_COLOURS[name]}
            tooltip = ElementTree.SubElement(rectangle, f"{{{_SVG}}}title")
            tooltip.text = f"{name} at step {event.first}: {event.reason[:300]}"
            rectangles.append(rectangle)
    return rectangles


def _draw_line(axes: Axes, line: Line, units_per_pixel: float) -> _Note:
    points = _thinned(line.points, units_per_pixel)
    places = [float(place) for place, _ in points]
    values = [math.nan if value is None else value for _, value in points]
    (artist,) = axes.plot(places, values, color=run_colour(line.run))
    if line.style == "dots":
        artist.set(linestyle="none", marker="o", markersize=7)
    elif line.style == "joined" and len(points) <= _MOST_JOINED_DOTS:
        artist.set(marker="o", markersize=4)
    elif line.style == "undone":
        artist.set(alpha=0.3)
    return _Note(artist, css_class=f"{line.style} c{line.run}", tooltip=line.label)


def _thinned(points: Sequence[Point], units_per_pixel: float) -> list[Point]:
    """Keep the lowest and the highest point of each column of pixels, so that no spike is lost.

    A lone point is both, and so becomes a line of no length, which still shows. A gap shows only at a column's edge.
    """
    kept = []
    for _, group in itertools.groupby(points, key=lambda point: point[0] // units_per_pixel):
        column = list(group)
        values = {index: value for index, (_, value) in enumerate(column) if value is not None}
        indices = [index for index in (0, len(column) - 1) if index not in values]
        if values:
            indices += [min(values, key=values.__getitem__), max(values, key=values.__getitem__)]
        kept += [column[index] for index in sorted(indices)]
    return kept


def as_svg(figure: Figure, title: str, notes: Sequence[_Note] = (), marks: Sequence[ElementTree.Element] = ()) -> str:
    """matplotlib has no tooltips, so each noted artist gets an id, by which it is found in the SVG's tree."""
    for artist in figure.findobj():
        artist.set_clip_on(False)  # Everything is within the axes' limits.
    notes_by_id = {f"note-{number}": note for number, note in enumerate(notes)}
    for name, note in notes_by_id.items():
        note.artist.set_gid(name)
    output = io.StringIO()
    figure.savefig(output, format="svg", metadata={"Creator": None, "Date": None, "Format": None, "Type": None})

    # Indentation and millionths of a pixel would double the page's size.
    root = ElementTree.fromstring(re.sub(r">\s+<", "><", output.getvalue()))
    for path in root.iter(f"{{{_SVG}}}path"):
        rounded = re.sub(r"(\.\d)\d+", r"\1", path.get("d", ""))
        path.set("d", re.sub(r"\s*([A-Za-z])\s*", r"\1", rounded))
    for group in root.iter(f"{{{_SVG}}}g"):
        name = group.attrib.pop("id", "")  # They would repeat from chart to chart.
        if name in notes_by_id:
            group.set("class", notes_by_id[name].css_class)
            ElementTree.SubElement(group, f"{{{_SVG}}}title").text = notes_by_id[name].tooltip
    root[:0] = marks  # Under the lines.
    root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": title}  # The page sets the size.
    return ElementTree.tostring(root, encoding="unicode")

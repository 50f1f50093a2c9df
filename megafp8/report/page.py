"""Choose the page's charts, and fill its template, which escapes every text from a file or its name."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import jinja2

from megafp8.report import tables
from megafp8.report.charts import EVENT_COLOURS, Chart, Line, chart, run_colour
from megafp8.report.history import History, Point, points


class KeyEntry(NamedTuple):
    name: str
    colour: str


def page(runs: Sequence[History]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("megafp8.report", package_path="."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template("page.html").render(
        overview=tables.overview(runs),
        key=_key(runs),
        has_undone_steps=any(run.undone for run in runs),
        charts=_charts(runs),
        tables=[tables.events(runs), tables.memory(runs), tables.fp8_tensors(runs)],
    )


def _key(runs: Sequence[History]) -> list[KeyEntry]:
    entries = [KeyEntry(run.name, run_colour(index)) for index, run in enumerate(runs)]
    happened = {event.name for run in runs for event in run.events}
    return entries + [KeyEntry(name, colour) for name, colour in EVENT_COLOURS.items() if name in happened]


def _charts(runs: Sequence[History]) -> list[Chart]:
    events = [event for run in runs for event in run.events]
    losses = _undone_lines(runs, "lm_loss") + _lines(runs, "train", "lm_loss")
    losses += _lines(runs, "valid", "lm_loss", style="dots")
    norms = _undone_lines(runs, "grad_norm") + _lines(runs, "train", "grad_norm")
    charts = [
        chart("Loss by step; dots are validation", losses, events, wide=True),
        chart("Gradient norm", norms, events, log=True),
        chart("Learning rate", _lines(runs, "train", "learning_rate"), events),
        chart("Tokens per second", _lines(runs, "train", "tokens_per_second"), events),
        chart("FP8: % of values that underflow, in the worst tensor", _worst_lines(runs, "underflow"), events),
        chart("FP8: % of values that saturate, in the worst tensor", _worst_lines(runs, "saturated"), events),
    ]
    return [each for each in charts if each is not None]


def _lines(runs: Sequence[History], kind: str, name: str, style: Literal["line", "dots"] = "line") -> list[Line]:
    return [
        Line(f"{run.name}: {kind}", run.series(kind, name), run=index, style=style) for index, run in enumerate(runs)
    ]


def _undone_lines(runs: Sequence[History], name: str) -> list[Line]:
    """One line for each run, with a gap after each stretch of steps that it went back over."""
    lines = []
    for index, run in enumerate(runs):
        undone: list[Point] = []
        for rows in run.undone:
            gap = (rows[0]["iteration"], None)
            undone += [*points(rows, name), gap]
        lines.append(Line(f"{run.name}: undone", undone, run=index, style="undone"))
    return lines


def _worst_lines(runs: Sequence[History], name: str) -> list[Line]:
    """At each step, the largest share among the FP8 tensors, in percent."""
    lines = []
    for index, run in enumerate(runs):
        worst: dict[float, float] = {}
        for step, share in run.series("fp8", name):
            worst[step] = max(worst.get(step, 0.0), 100 * (share or 0.0))
        lines.append(Line(run.name, list(worst.items()), run=index))
    return lines

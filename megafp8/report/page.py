"""Choose the page's charts, and fill its template, which escapes every text from a file or its name."""

from collections.abc import Sequence
from typing import NamedTuple

import jinja2

from megafp8.report import tables
from megafp8.report.charts import EVENT_COLOURS, Chart, Line, chart, run_colour
from megafp8.report.history import History


class KeyEntry(NamedTuple):
    name: str
    colour: str


def is_page(start: bytes) -> bool:
    """Whether a file that starts so is a page that some release wrote."""
    return b"<title>megafp8 report</title>" in start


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
        tables=[
            tables.differing_flags(runs),
            tables.changes(runs),
            tables.events(runs),
            tables.memory(runs),
            tables.fp8_tensors(runs),
        ],
    )


def _key(runs: Sequence[History]) -> list[KeyEntry]:
    entries = [KeyEntry(run.name, run_colour(index)) for index, run in enumerate(runs)]
    happened = {event.name for run in runs for event in run.events.marks}
    return entries + [KeyEntry(name, colour) for name, colour in EVENT_COLOURS.items() if name in happened]


def _charts(runs: Sequence[History]) -> list[Chart]:
    events = [event for run in runs for event in run.events.marks]
    losses = _undone_lines(runs, "lm_loss") + _lines(runs, "lm_loss")
    losses += [
        Line(f"{run.name}: valid", run.valid.points("lm_loss"), run=index, style="dots")
        for index, run in enumerate(runs)
    ]
    norms = _undone_lines(runs, "grad_norm") + _lines(runs, "grad_norm")
    charts = [
        chart("Loss by step; dots are validation", losses, events, wide=True),
        chart("Gradient norm", norms, events, log=True),
        chart("Learning rate", _lines(runs, "learning_rate"), events),
        chart("Tokens per second", _lines(runs, "tokens_per_second"), events),
        chart("FP8: % of values that underflow, in the worst tensor", _worst_lines(runs, "underflow"), events),
        chart("FP8: % of values that saturate, in the worst tensor", _worst_lines(runs, "saturated"), events),
    ]
    return [each for each in charts if each is not None]


def _lines(runs: Sequence[History], name: str) -> list[Line]:
    return [Line(f"{run.name}: train", run.train.points(name), run=index) for index, run in enumerate(runs)]


def _undone_lines(runs: Sequence[History], name: str) -> list[Line]:
    return [
        Line(f"{run.name}: undone", run.undone.points(name), run=index, style="undone")
        for index, run in enumerate(runs)
    ]


def _worst_lines(runs: Sequence[History], name: str) -> list[Line]:
    return [Line(run.name, run.fp8.points(name), run=index) for index, run in enumerate(runs)]

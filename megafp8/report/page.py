"""Choose the page's charts, and fill its template, which escapes every text from a file or its name."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jinja2

from megafp8.report import maps, tables
from megafp8.report.axis import Axis
from megafp8.report.charts import EVENT_COLOURS, Chart, Line, Style, chart, run_colour
from megafp8.report.curves import MOST_NAMES
from megafp8.report.history import History
from megafp8.report.series import Point
from megafp8.report.sources import ranked_sources, shown_name

MOST_CHARTS_OF_A_KIND = 12  # Of added losses, and of sources.


class KeyEntry(NamedTuple):
    name: str
    colour: str


def is_page(start: bytes) -> bool:
    """Whether a file that starts so is a page that some release wrote."""
    return b"<title>megafp8 report</title>" in start


def page(runs: Sequence[History], x_axis: str | None = None) -> str:
    axis = Axis(runs, x_axis)
    charts, added, sources = _Charts(runs, axis), _added_losses(runs), ranked_sources(runs)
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
        remarks=_remarks(runs, axis, added),
        charts=charts.of_training(added[:MOST_CHARTS_OF_A_KIND]),
        layer_charts=maps.layer_charts(runs, axis),
        layer_key=[KeyEntry(*entry) for entry in maps.COLOURS.items()],
        flags=tables.differing_flags(runs),
        source_count=len(sources),
        source_charts=charts.of_sources(list(sources)[:MOST_CHARTS_OF_A_KIND]),
        tables=[
            tables.source_losses(sources),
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


def _added_losses(runs: Sequence[History]) -> list[str]:
    curves = [each for run in runs for each in (run.added_train, run.added_valid)]
    return list(dict.fromkeys(name for each in curves for name in each.trends()))


def _remarks(runs: Sequence[History], axis: Axis, added: list[str]) -> list[str]:
    remarks = [axis.caption]
    if any(run.undone for run in runs):
        remarks.append("Faint lines are steps that were undone.")
    if len(added) > MOST_CHARTS_OF_A_KIND:
        remarks.append(f"Of {len(added):,} added losses, the first {MOST_CHARTS_OF_A_KIND} are drawn.")
    if any(run.valid_sources.is_cut or run.test_sources.is_cut for run in runs):
        remarks.append(f"Only a run's first {MOST_NAMES:,} sources are read.")
    if sum(bool(run.layers) for run in runs) > maps.MOST_RUNS:
        remarks.append(f"Only the first {maps.MOST_RUNS} runs that measured their layers are drawn by layer.")
    return remarks


class _Charts:
    """Each chart has a line for each run, in the run's colour, and all the runs' events."""

    def __init__(self, runs: Sequence[History], axis: Axis) -> None:
        self._runs = runs
        self._axis = axis
        self._marks = axis.marks()

    def of_training(self, added: list[str]) -> list[Chart]:
        marks = self._marks
        losses = self._taken_and_undone("lm_loss")
        losses += self._lines("valid", lambda run: run.valid.points("lm_loss"), style="dots")
        gaps = self._lines("audit", lambda run: run.layers.loss_gap.points("loss_gap"), style="joined")
        unit = "step" if self._axis.unit == "steps" else "tokens"
        charts = [
            chart(f"Loss by {unit}; dots are validation", losses, marks, wide=True),
            *map(self._added_loss, added),
            chart("Gradient norm", self._taken_and_undone("grad_norm"), marks, log=True),
            chart("Learning rate", self._taken("learning_rate"), marks),
            chart("Tokens per second", self._taken("tokens_per_second"), marks),
            chart("FP8: % of values that underflow, in the worst tensor", self._worst("underflow"), marks),
            chart("FP8: % of values that saturate, in the worst tensor", self._worst("saturated"), marks),
            chart("FP8 audit: the loss in FP8, less that in BF16", gaps, marks),
        ]
        return [each for each in charts if each is not None]

    def of_sources(self, names: list[str]) -> list[Chart]:
        return [each for each in map(self._source, names) if each is not None]

    def _added_loss(self, name: str) -> Chart | None:
        lines = self._lines("train", lambda run: run.added_train.points(name))
        lines += self._lines("valid", lambda run: run.added_valid.points(name), style="dots")
        return chart(shown_name(name), lines, self._marks)

    def _source(self, name: str) -> Chart | None:
        lines = self._lines("valid", lambda run: run.valid_sources.points(name), style="joined")
        return chart(f"Validation on {shown_name(name)}", lines, self._marks)

    def _taken(self, name: str) -> list[Line]:
        return self._lines("train", lambda run: run.train.points(name))

    def _taken_and_undone(self, name: str) -> list[Line]:
        return self._lines("undone", lambda run: run.undone.points(name), style="undone") + self._taken(name)

    def _worst(self, name: str) -> list[Line]:
        return self._lines("worst tensor", lambda run: run.fp8.points(name))

    def _lines(self, label: str, points: Callable[[History], list[Point]], style: Style = "line") -> list[Line]:
        return [
            Line(f"{run.name}: {label}", self._axis.points(index, points(run)), run=index, style=style)
            for index, run in enumerate(self._runs)
        ]

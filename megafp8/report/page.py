"""Lay out the page. Every text from a file or its name passes through `escape`."""

import statistics
from collections.abc import Sequence
from html import escape

from megafp8.console import size_text
from megafp8.report.charts import MARKED, Line, chart
from megafp8.report.history import History, Point, number, points

COLOURS = ("#2f6fde", "#d9730d", "#1a9b6c", "#a04fd6", "#0e9bb5", "#d1478c", "#8a8a1f", "#7d8590")
MEMORY = ("peak", "parameter", "gradient", "optimizer", "activation")
MOST_EVENTS, MOST_TENSORS = 200, 6
STYLE = """
:root { color-scheme: light dark; font: 14px/1.45 system-ui, sans-serif }
body { max-width: 1140px; margin: 20px auto; padding: 0 16px }
h1 { font-size: 20px; margin: 0 0 8px } h2, figcaption { font-size: 14px; font-weight: 600; margin: 16px 0 4px }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)); column-gap: 28px }
figure { margin: 0 } .wide { grid-column: 1 / -1 } svg { width: 100% } svg text { font-size: 11px; fill: #7d8590 }
.table { overflow-x: auto } table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: 3px 16px 3px 0; border-bottom: 1px solid #8883; overflow-wrap: break-word }
th, .key { color: #7d8590; font-weight: 400 } .key span { margin-right: 14px; white-space: nowrap }
i { display: inline-block; width: 9px; height: 9px; margin-right: 6px; background: currentColor }
path { fill: none; stroke: currentColor; stroke-linecap: round; stroke-linejoin: round } .grid { stroke: #8883 }
.line { stroke-width: 1.1 } .dots { stroke-width: 8 } .undone { opacity: .3 } rect { fill: currentColor }
.save { color: #7d8590 } .skip { color: #e3c34177 } .warning { color: #a08ccf55 } .stop { color: #555d }
.rollback { color: #e5484d }
""" + "".join(f".c{index} {{ color: {colour} }}" for index, colour in enumerate(COLOURS))


def page(runs: Sequence[History]) -> str:
    events = [event for run in runs for event in run.events]

    def lines(kind: str, name: str, style: str = "line") -> list[Line]:
        return [Line(f"{run.name}: {kind}", run.series(kind, name), index, style) for index, run in enumerate(runs)]

    def with_undone(name: str) -> list[Line]:
        undone = [
            [point for rows in run.undone for point in (*points(rows, name), (rows[0]["iteration"], None))]
            for run in runs
        ]
        return [Line(f"{runs[i].name}: undone", each, i, "undone") for i, each in enumerate(undone)] + lines(
            "train", name
        )

    def worst(name: str) -> list[Line]:
        return [Line(run.name, _worst_percent(run, name), index) for index, run in enumerate(runs)]

    charts = [
        chart(
            "Loss by step; dots are validation",
            with_undone("lm_loss") + lines("valid", "lm_loss", "dots"),
            events,
            True,
        ),
        chart("Gradient norm", with_undone("grad_norm"), events, log=True),
        chart("Learning rate", lines("train", "learning_rate"), events),
        chart("Tokens per second", lines("train", "tokens_per_second"), events),
        chart("FP8: % of values that underflow, in the worst tensor", worst("underflow"), events),
        chart("FP8: % of values that saturate, in the worst tensor", worst("saturated"), events),
    ]
    key = [f'<span><i class="c{i % len(COLOURS)}"></i>{escape(run.name)}</span>' for i, run in enumerate(runs)]
    key += [f'<span><i class="{name}"></i>{name}</span>' for name in MARKED if any(e.name == name for e in events)]
    key += ["<span>Faint lines are steps that were undone.</span>"] * any(run.undone for run in runs)
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>megafp8 report</title><style>{STYLE}</style><h1>megafp8 report</h1>",
            _overview(runs),
            f'<p class="key">{" ".join(key)}</p><div class="charts">{"".join(charts)}</div>',
            _events(runs),
            _memory(runs),
            _tensors(runs),
            "</html>\n",
        ]
    )


def _worst_percent(run: History, name: str) -> list[Point]:
    worst: dict[float, float] = {}
    for step, share in run.series("fp8", name):
        worst[step] = max(worst.get(step, 0.0), 100 * (share or 0.0))
    return list(worst.items())


def _table(title: str, heads: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    if not rows:
        return ""
    head = "".join(f"<th>{escape(text)}</th>" for text in heads)
    body = "".join(f"<tr>{''.join(f'<td>{escape(str(cell))}</td>' for cell in row)}</tr>" for row in rows)
    return f"<h2>{escape(title)}</h2>" * bool(title) + f'<div class="table"><table><tr>{head}</tr>{body}</table></div>'


def _text(value: float | None, form: str) -> str:
    return "none" if value is None else format(value, form)


def _overview(runs: Sequence[History]) -> str:
    rows = []
    for run in runs:
        train, valid, test = (run.series(kind, "lm_loss") or [(0, None)] for kind in ("train", "valid", "test"))
        speeds = [speed for _, speed in run.series("train", "tokens_per_second") if speed]
        skipped = {e.first + i for e in run.events if e.name == "skip" for i in range(round(e.last - e.first) + 1)}
        counts = len(skipped), sum(event.name == "rollback" for event in run.events)
        name = run.name + f" ({run.unreadable_lines} unreadable lines passed over)" * bool(run.unreadable_lines)
        losses = [_text(series[-1][1], ".4f") for series in (train, valid, test)]
        rows.append(
            [name, f"{train[-1][0]:,}", *losses, _text(statistics.median(speeds) if speeds else None, ",.0f"), *counts]
        )
    heads = "run", "steps", "last loss", "validation", "test", "median tokens/s", "skipped steps", "rollbacks"
    return _table("", heads, rows)


def _memory(runs: Sequence[History]) -> str:
    rows = [
        [run.name, *(size_text(number(row, f"{part}_bytes") or 0) for part in MEMORY)]
        for run in runs
        for row in run.rows["memory"][-1:]
    ]
    return _table("Memory of the fullest rank", ("run", *MEMORY), rows)


def _tensors(runs: Sequence[History]) -> str:
    rows = []
    for run in runs:
        latest = [row for row in run.rows["fp8"] if row["iteration"] == run.rows["fp8"][-1]["iteration"]]
        latest.sort(key=lambda row: -(number(row, "underflow") or 0) - (number(row, "saturated") or 0))
        for row in latest[:MOST_TENSORS]:
            shares = [_text(number(row, name), ".3%") for name in ("underflow", "saturated")]
            rows.append([run.name, row.get("layer"), row.get("tensor"), _text(number(row, "amax"), ".3g"), *shares])
    heads = "run", "layer", "tensor", "amax", "underflow", "saturated"
    return _table("FP8 tensors that lose most, when last measured", heads, rows)


def _events(runs: Sequence[History]) -> str:
    rows = []
    for run in runs:
        notable = [event for event in run.events if (event.name, event.reason) != ("save", "--save-interval")]
        if len(notable) > MOST_EVENTS:
            rows.append([run.name, "", "", f"{len(notable) - MOST_EVENTS:,} earlier events are in the metrics file"])
        for event in notable[-MOST_EVENTS:]:
            steps = f"{event.first}" + f" to {event.last}" * (event.last != event.first)
            rows.append([run.name, steps, event.name, event.reason])
    return _table("Events, apart from periodic saves", ("run", "step", "event", "reason"), rows)

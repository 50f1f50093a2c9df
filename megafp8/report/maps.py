"""Charts of layers against time, in which a colour stands for a figure's size."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize, to_rgba
from matplotlib.ticker import MaxNLocator

from megafp8.report.axis import Axis
from megafp8.report.charts import Chart, as_svg, empty_figure, styled, value_ticks
from megafp8.report.history import History
from megafp8.report.layers import EMBEDDING, ByLayer, LayerMap, layer_name
from megafp8.report.series import LARGEST
from megafp8.report.sources import shown_name

MOST_RUNS = 4  # That have maps.
DECADES = 6  # Of a scale. Smaller values have its lowest colour.
COLOURS = {"zero": "#88888830", "not finite": "#e5484d"}
TITLES = {
    "peak_load": "Experts: greatest load, over an even share",
    "idle_experts": "Experts: how many got no token",
    "dropped": "Experts: share of the choices that were dropped",
    "activation_rms": "Activations: root mean square",
    "activation_amax": "Activations: greatest magnitude",
    "activation_grad_rms": "Activations' gradient: root mean square",
    "grad_norm": "Weights' gradient: norm",
    "update_ratio": "Update: norm, over that of the weights",
    "underflow": "FP8: share that underflows, in the worst tensor",
    "saturated": "FP8: share that saturates, in the worst tensor",
}
_BAR_PIXELS = 64  # At the right, with its labels.


def layer_charts(runs: Sequence[History], axis: Axis) -> list[Chart]:
    """The runs' charts of one figure stand together and share a scale. So do all of the audit's."""
    measured = [index for index, run in enumerate(runs) if run.layers]
    shown = {index: runs[index] for index in measured[:MOST_RUNS]}

    def titled(title: str, run: History) -> str:
        return title if len(runs) == 1 else f"{title}, in {run.name}"

    charts = []
    for name, title in TITLES.items():
        sources = [(titled(title, run), run.layers.with_figure(name), index) for index, run in shown.items()]
        charts += _on_one_scale(sources, name, axis)
    kinds = dict.fromkeys(kind for run in shown.values() for kind in run.layers.errors)
    sources = [
        (titled(f"FP8 audit: error in the gradient of {shown_name(kind)}", run), run.layers.errors[kind], index)
        for kind in kinds
        for index, run in shown.items()
        if kind in run.layers.errors
    ]
    return charts + _on_one_scale(sources, "error", axis)


def _on_one_scale(sources: list[tuple[str, ByLayer, int]], name: str, axis: Axis) -> list[Chart]:
    """Each source is a title, the figures and their run. A figure that was always zero has no chart."""
    found = [(title, each, each.map_of(name, partial(axis.places, run))) for title, each, run in sources]
    cells = np.concatenate([[], *(layer_map.cells.ravel() for _, _, layer_map in found if layer_map)])
    sizes = cells[np.isfinite(cells) & (cells > 1 / LARGEST)]
    if not len(sizes):
        return []
    high = float(sizes.max())
    low = min(max(float(sizes.min()), high / 10**DECADES), high / 1.1)
    scale = LogNorm(low, high, clip=True) if high > 10 * low else Normalize(low, high, clip=True)
    return [_chart(title, layer_map, scale, _largest(each, name)) for title, each, layer_map in found if layer_map]


def _largest(figures: ByLayer, name: str) -> str:
    place, value = figures.largest(name) or (0, 0.0)
    if value <= 0:
        return ""
    return f"Largest at the end: {layer_name(place)}, {f'{value:.3g}' if math.isfinite(value) else 'not finite'}"


def _chart(title: str, layer_map: LayerMap, scale: Normalize, note: str) -> Chart:
    cells, colours = layer_map.cells, ScalarMappable(scale, "viridis")
    pixels = colours.to_rgba(np.nan_to_num(cells))
    pixels[cells <= 0], pixels[np.isinf(cells)] = to_rgba(COLOURS["zero"]), to_rgba(COLOURS["not finite"])
    pixels[np.isnan(cells)] = 0
    with styled(title):
        figure, axes = empty_figure(wide=False, right_margin=_BAR_PIXELS + 14)
        axes.grid(visible=False)
        extent = (*layer_map.span, layer_map.lowest - 0.5, layer_map.highest + 0.5)
        axes.imshow(pixels, extent=extent, origin="lower", aspect="auto", interpolation="none")
        _label_layers(axes, layer_map)
        bar = figure.colorbar(colours, cax=axes.inset_axes((1.03, 0, 0.025, 1)))
        bar.ax.tick_params(length=0)
        value_ticks(bar.ax, *colours.get_clim(), log=isinstance(scale, LogNorm))
        return Chart(title, as_svg(figure, title), wide=False, note=note)


def _label_layers(axes: Axes, layer_map: LayerMap) -> None:
    """Blocks go by their numbers, apart from those whose labels would touch that of the embedding or the output."""
    lowest, highest = layer_map.lowest, layer_map.highest
    ends = {EMBEDDING: "embed"} if lowest == EMBEDDING else {}
    if layer_map.has_output:
        ends[highest] = "output"
    labels = dict(ends)
    for place in MaxNLocator(nbins=6, integer=True, min_n_ticks=1).tick_values(lowest, highest):
        if lowest <= place <= highest and all(abs(place - end) > (highest - lowest) / 12 for end in ends):
            labels[round(place)] = f"{place:.0f}"
    axes.set_yticks(list(labels), list(labels.values()))

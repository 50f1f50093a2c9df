"""The report's charts of layers against time."""

import base64
import io
import math
import re

import matplotlib.image
import numpy as np
import pytest
from matplotlib import colormaps
from matplotlib.colors import to_rgba

from megafp8.report import layers, maps, series
from megafp8.report.history import read_history
from tests.report.test_report import Page, counted, step, written

LAYERS = "embedding", "layers.0", "layers.1", "output"


def measured(iteration, layer, **figures):
    return {"kind": "layer_stats", "iteration": iteration, "layer": layer, **figures}


def audited(iteration, errors, gap=0.01):
    return {"kind": "fp8_audit", "iteration": iteration, "loss_gap": gap, "errors": errors}


def pictures(page):
    """Each chart's `[layers, columns, RGBA]` by its title, from the lowest layer. Its other image is the scale."""
    found = {}
    for title, data in re.findall(r'aria-label="([^"]*)"(?:(?!</svg>).)*?base64,([^"]*)"', page.source, re.DOTALL):
        found[title] = matplotlib.image.imread(io.BytesIO(base64.b64decode(data.replace("&#10;", ""))))
    return found


def has_colour(pixels, colour):
    return np.allclose(pixels, colour, atol=0.01)


LEAST, MIDDLE, MOST = colormaps["viridis"]([0.0, 0.5, 1.0])


def test_a_cell_lies_at_its_layer_and_its_steps_and_has_its_values_colour(tmp_path):
    odd = {(20, "layers.1"): 100, (30, "embedding"): None, (30, "layers.0"): 10, (40, "output"): 0}
    lines = [measured(at, layer, grad_norm=odd.get((at, layer), 1)) for at in (10, 20, 30, 40) for layer in LAYERS]
    page = Page(written(tmp_path / "m", *lines))
    (picture,) = pictures(page).values()
    expected = np.tile(LEAST, (4, 4, 1))
    expected[2, 1], expected[1, 2] = MOST, MIDDLE
    expected[0, 2], expected[3, 3] = to_rgba(maps.COLOURS["not finite"]), to_rgba(maps.COLOURS["zero"])
    assert has_colour(picture, expected.repeat(layers.COLUMNS // 4, axis=1))
    assert page.titles() == ["Weights' gradient: norm"] and {"embed", "0", "1", "output"} <= set(page.texts)


def test_a_long_deep_run_keeps_a_spike_of_one_step_in_a_small_page(tmp_path, monkeypatch):
    monkeypatch.setattr(series, "CHUNK_RECORDS", 500)
    monkeypatch.setattr(layers, "MOST_ROWS", 5)
    lines = (
        measured(at, f"layers.{layer}", weight_norm=2, update_norm=8 if (at, layer) == (1203, 7) else 1 + layer % 2)
        for at in range(1, 2401)
        for layer in range(10)
    )
    page = Page(path := written(tmp_path / "m", *lines))
    cells = read_history(path, "").layers.statistics.map_of("update_ratio", list).cells
    assert cells.shape == (5, 240) and np.argwhere(cells != 1).tolist() == [[3, 120]] and cells[3, 120] == 4
    assert "Largest at the end: layers.9, 1" in page.texts and len(page.source) < 20_000


def test_the_audit_has_a_chart_for_each_kind_of_linear_layer_on_one_scale(tmp_path):
    errors = {f"layers.{layer}.{kind}": 0.05 for layer in range(4) for kind in ("qkv", "down")}
    page = Page(written(tmp_path / "m", audited(5, errors), audited(10, errors | {"layers.3.down": 0.9}, gap=-0.02)))
    qkv, down = pictures(page).values()
    assert [title.split()[-1] for title in page.titles()] == ["BF16", "qkv", "down"]
    assert has_colour(qkv, LEAST) and has_colour(down[:3], LEAST) and has_colour(down[3, :120], LEAST)
    assert has_colour(down[3, 120:], MOST) and "Largest at the end: layers.3, 0.9" in page.texts
    assert len(page.places_in("joined c0")) == 2


@pytest.mark.parametrize("again", [2, 3])
def test_steps_that_were_taken_again_replace_their_figures(again, tmp_path):
    def taken(at, value):
        return audited(at, {"layers.0.down": value}, value), step(at), measured(at, "layers.0", grad_norm=value)

    lines = [*taken(1, 1), *taken(2, 1 if again == 3 else 9), *taken(3, 9), *taken(4, 9)]
    lines += [row for at in range(again, 4) for row in taken(at, 1)]
    found = read_history(written(tmp_path / "m", *lines), "").layers
    assert found.loss_gap.points("loss_gap") == found.errors["down"].series.points("error") == [(1, 1), (2, 1), (3, 1)]
    assert found.statistics.series.points("grad_norm") == [(1, 1), (2, 1), (3, 1)]


def test_runs_share_a_scale_and_lie_on_the_axis_of_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(maps, "MOST_RUNS", 2)

    def run(name, tokens, values):
        figures = [measured(at, "layers.0", activation_rms=value) for at, value in enumerate(values, 1)]
        return written(tmp_path / name, *counted(*tokens), *figures)

    page = Page(run("a", (1, 2, 8), (1, 1, 100)), run("b", (4, 8), (10, 10)), run("c", (8,), (1e6,)))
    first, second = pictures(page).values()
    assert has_colour(first[:, :60], LEAST) and has_colour(first[:, 60:], MOST) and has_colour(second, MIDDLE)
    assert "Only the first 2 runs that measured their layers are drawn by layer." in page.texts


@pytest.mark.parametrize(
    "value",
    [None, 0, -1.5, 1e-320, 1e99, 1e300, 10**400, math.nan, True, "text", [1]],
    ids=lambda value: str(value)[:8],
)
def test_odd_figures_still_give_a_page(value, tmp_path):
    figures = dict.fromkeys(["grad_norm", "weight_norm", "update_norm"], value)
    lines = measured(0, "output", **figures), measured(10**17, "layers.99999", grad_norm=1), measured(-1, value)
    page = Page(written(tmp_path / "m", *lines, audited(1, value, value), audited(2, {"layers.0.a": value, "b": 1})))
    assert "Weights' gradient: norm" in page.titles()
    assert not any(re.search(r"\b(nan|inf)\b", text) for text in page.texts)


def test_a_linear_layers_name_stays_text(tmp_path):
    markup = """</svg>"'><script>$1^$ {{ 7 }}</script>&amp;"""
    page = Page(written(tmp_path / "m", audited(1, {f"layers.0.{markup}{number}": 1 for number in range(20)})))
    assert "script" not in {tag for tag, _ in page.elements} and len(page.titles()) == 1 + layers.MOST_KINDS
    assert page.titles()[1].endswith(f"{markup}0")


def test_the_experts_loads_are_drawn_by_layer_and_a_rollback_undoes_them(tmp_path):
    def loads(at, layer, peak, dropped=0.0):
        row = {"kind": "experts", "iteration": at, "layer": f"layers.{layer}", "loads": [1, 2]}
        return row | {"peak_load": peak, "idle_experts": layer, "dropped": dropped}

    first = step(1), loads(1, 1, 1.0), loads(1, 2, 1.0)
    undone = step(2), loads(2, 1, 9.0, dropped=0.5), loads(2, 2, 9.0)
    page = Page(written(tmp_path / "m", *first, *undone, step(2), loads(2, 1, 1.0), loads(2, 2, 2.0)))
    found = pictures(page)
    assert list(found) == [maps.TITLES["peak_load"], maps.TITLES["idle_experts"]]
    expected = np.array([[LEAST, LEAST], [LEAST, MOST]]).repeat(layers.COLUMNS // 2, axis=1)
    assert has_colour(found[maps.TITLES["peak_load"]], expected)
    assert "Largest at the end: layers.2, 2" in page.texts

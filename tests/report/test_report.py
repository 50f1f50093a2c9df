"""`megafp8 report`."""

import gc
import json
import math
import os
import random
import re
import statistics
import subprocess
import sys
import tracemalloc
from html.parser import HTMLParser

import pytest

import megafp8
from megafp8.cli import main
from megafp8.report import curves, events, series
from megafp8.report.history import read_history
from tests.runs import ROOT, config, rows, train, words
from tests.training.faults import TINY


class Page(HTMLParser):
    def __init__(self, *files):
        super().__init__()
        self.elements, self.texts = [], []
        main(words("report", *files))
        self.source = files[0].with_suffix(".html").read_text()
        self.feed(self.source)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)

    def of_class(self, name):
        return [attributes for _, attributes in self.elements if attributes.get("class") == name]

    def path_in(self, name):
        """The outline that the first group of this class draws."""
        group = self.elements.index(("g", {"class": name}))
        return self.elements[group + 1][1]["d"]

    def titles(self):
        return [attributes["aria-label"] for tag, attributes in self.elements if tag == "svg"]

    def places_in(self, name):
        """In pixels from the left."""
        return sorted({float(x) for x in re.findall(r"[ML]([\d.]+) ", self.path_in(name))})

    def row_after(self, text, cells):
        at = len(self.texts) - self.texts[::-1].index(text)
        return self.texts[at : at + cells]


def written(path, *lines):
    path.write_text("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines))
    return path


def step(iteration, loss=1.0):
    return {"kind": "train", "iteration": iteration, "lm_loss": loss}


def counted(*tokens):
    return [{**step(at), "consumed_tokens": count} for at, count in enumerate(tokens, 1)]


def evaluation(iteration, sources, kind="valid"):
    return {"kind": kind, "iteration": iteration, "lm_loss": 1.0, "sources": sources}


@pytest.mark.slow
def test_real_runs_give_every_chart_and_fetch_nothing(corpus, tmp_path):
    files = tmp_path / "fp8.jsonl", tmp_path / "plain.jsonl"
    fp8 = (
        "--bf16 --fp8-format hybrid --fp8-stats-interval 2 --fp8-audit-interval 2 --iterations-to-skip 3 --eval-iters 1"
    )
    for path, flags in zip(files, (fp8, ""), strict=True):
        train(TINY, corpus, flags, "--metrics-file", path)
    page = Page(*files)
    titles = " ".join(title for title in page.titles() if not title.startswith("Validation on"))
    assert re.fullmatch("Loss by tokens[^G]*Gradient norm Learning rate Tokens per second FP8.*under.*satur.*", titles)
    assert "Update: norm, over that of the weights, in fp8" in titles and "in plain" not in titles
    assert "FP8 audit: the loss in FP8" in titles and "FP8 audit: error in the gradient of down, in fp8" in titles
    assert {"fp8", "plain", "Memory of the rank that uses most", "--iterations-to-skip"} <= set(page.texts)
    assert f"{rows(files[0], 'valid')[-1]['lm_loss']:.4f}" in page.texts and len(page.of_class("line c1")) >= 4
    ((source, loss),) = rows(files[0], "valid")[-1]["sources"].items()
    assert f"Validation on {source}" in page.titles() and f"{loss:.4f}" in page.texts[page.texts.index(source) :]
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.elements)
    assert all(attributes.get("xlink:href", "#").startswith(("#", "data:")) for _, attributes in page.elements)
    assert "url(" not in page.source and "<script" not in page.source


def test_users_text_stays_text(tmp_path):
    text = """</title></td>"'><script>document.title = 1</script><img src=x>&amp;"""
    event = {"kind": "event", "iteration": 1, "reason": text}
    tensor = {"kind": "fp8", "iteration": 1, "layer": text, "tensor": text, "underflow": text}
    lines = step(1), {**event, "event": "stop"}, {**event, "event": text}, tensor
    page = Page(written(tmp_path / '"><b>bold.jsonl', *lines))
    assert not {"script", "img", "b"} & {tag for tag, _ in page.elements}
    assert page.texts.count(text) == 5 and '"><b>bold' in page.texts


def test_an_event_is_marked_with_its_reason(tmp_path):
    event = {"kind": "event", "event": "rollback", "iteration": 2, "reason": "$1^$ <b>&amp;"}
    page = Page(written(tmp_path / "m", step(1), step(2, 9), event, step(2)))
    assert len(page.of_class("rollback")) == len(page.of_class("undone c0")) == 1
    assert {"rollback at step 2: $1^$ <b>&amp;", "m: train", "m: undone"} <= set(page.texts)


@pytest.mark.slow
def test_a_page_needs_no_torch_and_ignores_the_users_plot_settings(tmp_path):
    expected = Page(written(tmp_path / "m", step(1), step(2, 3))).source
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    (tmp_path / "matplotlibrc").write_text("text.usetex: True\nlines.marker: x\n")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    command = [sys.executable, "-m", "megafp8", "report", "m", "-o", "again.html"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "again.html").read_text() == expected


def test_steps_that_were_taken_again_replace_the_old_ones(tmp_path):
    valid = {"kind": "valid", "iteration": 3, "lm_loss": 9.0}
    path = written(tmp_path / "m", step(1), step(2, 9), step(3, 9), valid, '{"kind": "tr', step(2), step(3))
    history = read_history(path, "")
    assert history.train.points("lm_loss") == [(1, 1.0), (2, 1.0), (3, 1.0)] and not history.valid
    assert history.undone.points("lm_loss") == [(3.5, None), (3, 9), (2, 9)] and history.unreadable_lines == 1


@pytest.mark.parametrize("cause", ["resume", "rollback"])
def test_so_do_steps_that_are_passed_over_the_second_time(cause, tmp_path):
    def event(name, iteration):
        return {"kind": "event", "event": name, "iteration": iteration}

    before = step(1), event("skip", 1), step(2, 9), step(3, 9)
    after = event("skip", 2), event("skip", 3), step(4), event("skip", 4)
    history = read_history(written(tmp_path / "m", *before, event(cause, 1), *after), "")
    assert history.train.points("lm_loss") == [(1, 1.0), (4, 1.0)]
    assert history.undone.points("lm_loss") == [(3.5, None), (3, 9), (2, 9)]


def test_a_long_history_of_rollbacks_is_that_of_plain_lists(tmp_path, monkeypatch):
    """In chunks of 7 records, so that the rollbacks reach far into the file."""
    monkeypatch.setattr(series, "CHUNK_RECORDS", 7)
    chance, lines, kept, undone = random.Random(0), [], [], []
    for _ in range(3000):
        length = max(0, len(kept) - chance.randrange(60)) if chance.random() < 0.02 else len(kept)
        undone += kept[length:]
        kept[length:] = [(length + 1, chance.lognormvariate(0, 3))]
        lines.append({**step(*kept[-1]), "tokens_per_second": kept[-1][1]})
    history = read_history(written(tmp_path / "m", *lines), "")
    assert history.train.points("lm_loss") == kept and len(kept) > 500
    assert sorted(point for point in history.undone.points("lm_loss") if point[1]) == sorted(undone)
    for _ in range(2):  # Of an even count and of an odd one.
        assert history.train.median("tokens_per_second") == statistics.median(value for _, value in kept)
        history.train.pop(), kept.pop()


def test_a_thinned_line_keeps_its_ends_its_extremes_and_its_gaps(monkeypatch):
    monkeypatch.setattr(series, "CHUNK_RECORDS", 100)
    monkeypatch.setattr(series, "COLUMNS", 16)
    line, values = series.Series("loss"), {333: 9.0, 334: -9.0, **dict.fromkeys(range(600, 700), math.nan)}
    for at in range(1000):
        line.push((at, values.get(at, at % 3)))
    points = line.points("loss")
    assert len(points) <= 4 * 16 and {(0, 0), (333, 9), (334, -9), (999, 0)} <= set(points)
    assert {value for at, value in points if 600 <= at < 700} == {None}


def test_memory_does_not_grow_with_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(series, "CHUNK_RECORDS", 64)
    monkeypatch.setattr(events, "MOST_MARKS", 64)

    def peak_bytes(steps):
        others = [{"kind": kind, "reason": "why"} for kind in ("valid", "fp8", "memory", "warning")]
        others += [{"kind": "test", "sources": {"a": 1.0, "b": 2.0}}, {"kind": "valid", "z_loss": 1.0}]
        others += [{"kind": "layer_stats", "layer": "layers.0"}, {"kind": "fp8_audit", "errors": {"layers.0.a": 1}}]
        lines = [row for at in range(0, 2 * steps, 2) for row in ({**step(at), **row} for row in [{}, *others])]
        path = written(tmp_path / "m", *lines, step(1))
        gc.collect()  # It empties Python's free lists, whose objects would be used again without being traced.
        tracemalloc.start()
        try:
            read_history(path, "")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(3000) < 1.25 * peak_bytes(300)


def test_launches_and_their_changes_are_shown_and_unknown_rows_are_not(tmp_path):
    def launch(seed):
        return {"kind": "config", "iteration": 0, "flags": {"seed": seed, "hidden_size": 32}}

    changes = ["--adam-beta2: 0.95 -> 0.99", "--lr: 1 -> 2"]
    lines = [launch(1), step(1), {"kind": "event", "event": "resume", "iteration": 1}, launch(71)]
    lines += [{"kind": "event", "event": "change", "iteration": 1, "changes": changes}]
    lines += [{"kind": "future"}, {"kind": "future", "iteration": 1}, {**step(2), "consumed_tokens": 4096}]
    lines += [{"kind": "warning", "iteration": at, "reason": "noise"} for at in range(2, 1000, 2)]
    page = Page(written(tmp_path / "a", *lines), written(tmp_path / "b", launch(72), step(1)))
    assert len(page.of_class("change")) == len(page.of_class("resume")) == 1
    assert {*changes, f"change at step 1: {'; '.join(changes)}", "4,096", "seed", "71", "72"} <= set(page.texts)
    assert not re.search("future|unreadable|hidden_size", page.source)


def test_runs_with_different_batches_meet_at_equal_tokens(tmp_path):
    stop = {"kind": "event", "event": "stop", "iteration": 3, "reason": "asked"}
    small = written(tmp_path / "small", *counted(100, 200, 300, 400, 500, 600, 700, 800))
    ramped = written(tmp_path / "ramped", *counted(100, 300, 700), evaluation(3, {"web": 1}), stop)
    page = Page(small, ramped)
    by_hundreds = page.places_in("line c0")
    assert page.places_in("line c1") == [by_hundreds[0], by_hundreds[2], by_hundreds[6]]
    assert float(page.of_class("stop")[0]["x"]) == pytest.approx(by_hundreds[6], abs=0.11)  # Both are cut to tenths.
    assert "stop at step 3: asked" in page.texts and page.titles()[0].startswith("Loss by tokens")
    page = Page(small, ramped, "--x-axis steps")
    assert page.places_in("line c1") == page.places_in("line c0")[:3]


def test_steps_without_a_count_of_their_own_are_placed_by_the_others(tmp_path):
    """The first was written by an older release, and the last two were lost in a kill."""
    lines = counted(100, 200, 300, 400, 500)
    resumed = written(tmp_path / "resumed", step(1), *lines[1:], lines[2])
    page = Page(written(tmp_path / "whole", *lines), resumed)
    assert page.places_in("line c1") == page.places_in("line c0")[:3]
    assert page.places_in("undone c1") == page.places_in("line c0")[2:]


def test_a_file_that_counts_no_tokens_puts_all_on_steps(tmp_path):
    page = Page(written(tmp_path / "new", *counted(5, 50)), written(tmp_path / "old", step(1), step(2)))
    assert page.places_in("line c0") == page.places_in("line c1")
    assert "The charts are drawn against steps, since old does not count tokens." in page.texts


def test_long_flags_are_shown_where_they_differ(tmp_path):
    def launch(name):
        paths = [*(f"common/{number}" for number in range(500)), name, *["more"] * 500]
        return written(tmp_path / name, {"kind": "config", "iteration": 0, "flags": {"data_path": paths}})

    page = Page(launch("books"), launch("code"), written(tmp_path / "old", step(1)))
    first, second = page.row_after("data_path", 2)
    assert '"books"' in first and '"code"' in second and len(first) < 250 and "not recorded by old" in page.source


def test_the_sources_that_get_worse_come_first_among_thousands(tmp_path):
    def losses(at):
        return {f"good{number}": 9 + number / 1e4 - at for number in range(at, 3000)}

    lines = [step(1), evaluation(1, losses(1) | {"worse": 3, "gap": 2, "never": None})]
    lines += [step(2), evaluation(2, losses(2) | {"worse": 2, "gap": 2.25, "never": None})]
    lines += [step(3), evaluation(3, {"worse": 0.5, "undone": 99}), step(3)]
    lines += [evaluation(3, losses(3) | {"worse": 2.5, "gap": None}), evaluation(3, {"worse": 7}, "test")]
    page = Page(written(tmp_path / "m", *lines))
    assert page.titles()[1:4] == ["Validation on worse", "Validation on gap", "Validation on good1"]
    assert page.row_after("worse", 6) == ["m", "3", "2.5000", "2.0000", "+0.5000", "7.0000"]
    assert page.row_after("gap", 6) == ["m", "2", "2.2500", "2.0000", "+0.2500", "none"]
    assert len(page.titles()) == 13 and "2,801 more sources are in the metrics file" in page.texts
    assert not {"never", "undone"} & set(page.texts) and len(page.source) < 100_000


def test_curves_are_those_of_plain_lists(monkeypatch):
    monkeypatch.setattr(series, "CHUNK_RECORDS", 7)
    monkeypatch.setattr(curves, "MOST_NAMES", 4)
    chance, ours, expected = random.Random(0), curves.Curves(), {name: [] for name in "abcd"}
    for at in range(200):
        values = {name: chance.choice([None, chance.random()]) for name in chance.sample("abcd", 2)}
        ours.add(at, values)
        for name, value in values.items():
            expected[name].append((at, value))
    assert not ours.is_cut
    ours.add(200, {"fifth": 1.0})
    assert ours.is_cut and ours.points("fifth") == []
    for name, points in expected.items():
        finite = [point for point in points if point[1] is not None]
        assert ours.points(name) == points
        assert ours.trends()[name] == (*finite[-1], min(value for _, value in finite))


def test_the_names_of_sources_and_losses_stay_text(tmp_path):
    markup = """</svg>"'><script>$1^$ {{ 7 }}</script>&amp;"""
    names = dict.fromkeys([markup, "\ud800\0\n", "", "x" * 5000 + "/end"], 1.0)
    page = Page(written(tmp_path / "m", step(1) | names, evaluation(1, names)))
    assert "script" not in {tag for tag, _ in page.elements} and page.texts.count(markup) == 2
    assert {f"Validation on {markup}", r"Validation on \ud800\u0000\n"} <= set(page.titles())
    assert page.titles()[-1].endswith("x/end") and max(map(len, page.titles())) < 250


@pytest.mark.slow
def test_the_losses_that_an_extension_adds_have_charts(corpus, tmp_path):
    extension = megafp8.Extension(losses={"z_loss": lambda logits: 1e-4 * logits.logsumexp.square()})
    megafp8.train(config(TINY, corpus, "--eval-iters 1 --metrics-file", tmp_path / "m"), extension)
    assert Page(tmp_path / "m").titles()[1:3] == ["z_loss", "Gradient norm"]
    history = read_history(tmp_path / "m", "")
    for kind, added in ("train", history.added_train), ("valid", history.added_valid):
        assert added.points("z_loss") == [(row["iteration"], row["z_loss"]) for row in rows(tmp_path / "m", kind)] != []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_was_saved_again_or_holds_a_crash_s_zeros(encoding, tmp_path):
    expected = Page(path := written(tmp_path / "m", step(1), step(2, 3))).source
    path.write_text(path.read_text().replace("\n", "\n\n\0\0\0", 1), encoding, newline="\r\n")
    assert Page(path).source == expected


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("megafp8.report.history.MAX_ROW_CHARS", 100)
    with pytest.raises(ValueError, match="a line of more than 100 characters"):
        read_history(written(tmp_path / "m", step(1), "x" * 200), "")


def test_a_series_of_like_events_is_one_row_and_no_step_counts_twice(tmp_path):
    skips = [{"kind": "event", "event": "skip", "iteration": i, "reason": f"a spike, of {i}"} for i in (4, 5, 6, 5, 9)]
    texts = Page(written(tmp_path / "m", step(1), *skips)).texts
    assert "4 to 6" in texts and "a spike, of 6" not in texts and texts[texts.index("rollbacks") + 7] == "4"


def test_a_long_run_gives_a_small_page_that_still_shows_a_spike_of_one_step(tmp_path):
    page = Page(written(tmp_path / "m", *(step(i, 9 if i == 12345 else 1 + i % 7 / 10) for i in range(1, 30001))))
    points = [tuple(map(float, pair)) for pair in re.findall(r"([\d.]+) ([\d.]+)", page.path_in("line c0"))]
    top = min(points, key=lambda point: point[1])
    assert (top[0] - points[0][0]) / (points[-1][0] - points[0][0]) == pytest.approx(12345 / 30000, abs=0.002)
    assert len(page.source) < 40_000


@pytest.mark.parametrize("loss", [None, 0, -1.5, 1e-320, 1e99, 1e300, "text", [1]])
@pytest.mark.parametrize("iteration", [0, 1, 10**17])
def test_odd_values_still_give_a_page(loss, iteration, tmp_path):
    page = Page(written(tmp_path / "m", {**step(iteration, loss), "grad_norm": loss}))
    assert not re.search(r"\b(nan|inf)\b", page.source)


@pytest.mark.parametrize("value", [None, 0, -1.5, 1e99, 1e300, "text", {"a": [1]}])
def test_odd_counts_and_sources_still_give_a_page(value, tmp_path):
    lines = {**step(1), "consumed_tokens": 8}, {**step(2), "consumed_tokens": value, "extra": value}
    lines += evaluation(2, value), evaluation(10**17, {"a": value})
    page = Page(written(tmp_path / "m", *lines), "--x-axis tokens")
    assert not re.search(r"\b(nan|inf)\b", page.source)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent", "Cannot read absent"),
        ("other", "holds no metrics rows"),
        ("m -o m", "would overwrite"),
        ("m", "m.html exists, and is no report"),
        ("m --x-axis tokens -o new.html", "m has no train row with consumed_tokens"),
        ("m -o m/page.html", "Cannot write"),
    ],
)
def test_a_mistake_gives_status_2_and_changes_no_file(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    files = written(tmp_path / "m", step(1)), written(tmp_path / "other", [1]), written(tmp_path / "m.html", "mine")
    before = {path: path.read_text() for path in files}
    with pytest.raises(SystemExit, match="2"):
        main(words("report", arguments))
    assert message in capsys.readouterr().err and {path: path.read_text() for path in tmp_path.iterdir()} == before

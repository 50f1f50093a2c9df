"""`megafp8 report`."""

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

from megafp8.cli import main
from megafp8.report import events, series
from megafp8.report.history import read_history
from tests.runs import ROOT, rows, train, words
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


def written(path, *lines):
    path.write_text("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines))
    return path


def step(iteration, loss=1.0):
    return {"kind": "train", "iteration": iteration, "lm_loss": loss}


@pytest.mark.slow
def test_real_runs_give_every_chart_and_fetch_nothing(corpus, tmp_path):
    files = tmp_path / "fp8.jsonl", tmp_path / "plain.jsonl"
    fp8 = "--bf16 --fp8-format hybrid --fp8-stats-interval 2 --iterations-to-skip 3 --eval-iters 1"
    for path, flags in zip(files, (fp8, ""), strict=True):
        train(TINY, corpus, flags, "--metrics-file", path)
    page = Page(*files)
    titles = " ".join(attributes["aria-label"] for tag, attributes in page.elements if tag == "svg")
    assert re.fullmatch("Loss.*Gradient norm Learning rate Tokens per second FP8.*underflow.*saturate.*", titles)
    assert {"fp8", "plain", "Memory of the rank that uses most", "--iterations-to-skip"} <= set(page.texts)
    assert f"{rows(files[0], 'valid')[-1]['lm_loss']:.4f}" in page.texts and len(page.of_class("line c1")) >= 4
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.elements)
    assert all(attributes.get("xlink:href", "#").startswith("#") for _, attributes in page.elements)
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
        lines = [row for at in range(0, 2 * steps, 2) for row in ({**step(at), **row} for row in [{}, *others])]
        path = written(tmp_path / "m", *lines, step(1))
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


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent", "Cannot read absent"),
        ("other", "holds no metrics rows"),
        ("m -o m", "would overwrite"),
        ("m", "m.html exists, and is no report"),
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

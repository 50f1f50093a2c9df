"""`megafp8 report`."""

import json
import os
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from megafp8.cli import main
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
    assert history.series("train", "lm_loss") == [(1, 1.0), (2, 1.0), (3, 1.0)] and history.rows["valid"] == []
    assert history.undone == [[step(2, 9), step(3, 9)]] and history.unreadable_lines == 1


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
        ("m -o m/page.html", "Cannot write"),
    ],
)
def test_a_mistake_gives_status_2_and_changes_no_file(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    before = {path: path.read_text() for path in (written(tmp_path / "m", step(1)), written(tmp_path / "other", [1]))}
    with pytest.raises(SystemExit, match="2"):
        main(words("report", arguments))
    assert message in capsys.readouterr().err and {path: path.read_text() for path in tmp_path.iterdir()} == before

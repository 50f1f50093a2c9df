"""What `merge` and `samples` say of odd input."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from megafp8.cli import main
from megafp8.cli.samples import _logged_samples
from tests.data.corpora import NULL, write_dataset

SAMPLES = ["samples", *NULL, "--seq-length", "2", "--count", "1", "--train-data-path", "parts/a"]
MERGE = ["merge", "--input", "parts", "--output-prefix"]


@pytest.fixture(autouse=True)
def parts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dataset("parts/a", [[1, 2, 3]])


def failure(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        main(words)
    assert stop.value.code == 2
    return capsys.readouterr().err


def test_merge_names_what_it_leaves_out(capsys):
    write_dataset("parts/more/b", [[4]])
    for name in ("README", "c.BIN", ".d.idx"):
        Path("parts", name).touch()
    main([*MERGE, "all"])
    printed = capsys.readouterr()
    assert "Merged 1 datasets" in printed.out and printed.err.endswith(": .d.idx, c.BIN, more/, README.\n")


def test_merge_refuses_a_prefix_without_a_name(capsys):
    assert "as in out/all" in failure(capsys, *MERGE, "out/")


def test_a_terminated_merge_leaves_nothing(monkeypatch):
    monkeypatch.setattr(shutil, "copyfileobj", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit) as stop:
        main([*MERGE, "all"])
    assert stop.value.code == 128 + signal.SIGTERM and os.listdir() == ["parts"]


def test_a_far_sample_is_printed_and_an_absurd_one_refused(capsys):
    main([*SAMPLES, "--start", str(10**12)])
    assert json.loads(capsys.readouterr().out)["tokens"] == [1, 2, 3]
    assert "past the limit of" in failure(capsys, *SAMPLES, "--iteration", str(10**14), "--global-batch-size", "100")


def test_decoded_text_reaches_the_terminal_only_as_escapes(capsys, monkeypatch):
    text = "caf\u00e9 \x1b[2J \x9b2J \u2028 \u202e"
    monkeypatch.setattr("megafp8.tokenizer.tokenizers.Tokenizer.decode", lambda *_: text)
    main([*SAMPLES, "--decode"])
    (line,) = capsys.readouterr().out.splitlines()
    assert line.isprintable() and "caf\u00e9" in line and json.loads(line)["text"] == text


def test_only_the_wanted_steps_of_a_metrics_file_are_kept():
    rows = [json.dumps({"iteration": step, "consumed_samples": 4 * step}) for step in range(1, 100)]
    odd = ['{"iteration": 7, "consumed_samples": Infinity}', "[" * 5000 + "7", '{"iteration": 7, "cons']
    Path("metrics").write_text("\n".join([*rows, '{"iteration": 8, "consumed_samples": 30}', *odd]))
    assert _logged_samples("metrics", {7, 8}) == {0: 0, 7: 28, 8: 30}

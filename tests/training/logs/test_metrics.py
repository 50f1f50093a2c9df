"""The metrics file, TensorBoard and traces, among other people's files and on a full disk."""

import contextlib
import errno
import json
import os
import resource

import pytest

from megafp8.errors import UserError
from megafp8.training.logs.metrics import Metrics
from tests.runs import GPT, config, train

ROW = '{"kind": "train", "iteration": 1}\n'


def opened(*flags):
    return contextlib.closing(Metrics(config(GPT, *flags), active=True))


@contextlib.contextmanager
def room_for(size):
    """No file of this process can grow past `size` bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("theirs", ['{"text": "a corpus"}\n', '{"kind": "poem", "text": "a"}\n', "#!/bin/sh", "\0\1"])
def test_another_file_is_not_appended_to(theirs, tmp_path):
    (tmp_path / "file").write_text(theirs)
    with pytest.raises(UserError, match="holds no metrics rows"):
        opened("--metrics-file", tmp_path / "file")
    assert (tmp_path / "file").read_text() == theirs


@pytest.mark.parametrize("old", ["", "\n", '{"ki', '{"kind": "tr\n{', "\0\0", f"a title\n{ROW}", f"\ufeff{ROW}{{"])
def test_our_own_file_is_appended_to_through_a_link(old, tmp_path):
    (tmp_path / "file").write_text(old)
    (tmp_path / "link").symlink_to("file")
    with opened("--metrics-file", tmp_path / "link") as metrics:
        metrics.row("valid", 2)
    text = (tmp_path / "file").read_text()
    assert text.startswith(old) and json.loads(text.splitlines()[-1]) == {"kind": "valid", "iteration": 2}


def test_both_go_on_once_the_disk_has_room_again(tmp_path, capsys):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    with opened("--metrics-file", tmp_path / "file", "--tensorboard-dir", tmp_path / "board") as metrics:

        def record(step):
            metrics.row("train", step, padding="x" * 50)
            metrics.scalars({"loss": step / 2}, step)

        record(1)
        with room_for(110):  # That ends within the second record of each.
            record(2), record(3)
        record(4)
    first, cut, last = (tmp_path / "file").read_text().splitlines()
    assert [json.loads(line)["iteration"] for line in (first, last)] == [1, 4] and len(first) + 1 + len(cut) == 110
    drawn = accumulator.EventAccumulator(str(tmp_path / "board")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in drawn] == [(1, 0.5), (4, 2)]
    assert capsys.readouterr().err.count("Training goes on") == 2


def test_a_disk_that_is_full_at_the_start_stops_nothing(tmp_path, monkeypatch, capsys):
    pytest.importorskip("tensorboard")

    def full(*arguments):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    with monkeypatch.context() as patch:
        patch.setattr(os, "mkdir", full)
        output = opened("--metrics-file", tmp_path / "new/file", "--tensorboard-dir", tmp_path / "board")
    with output as metrics:
        metrics.row("train", 1)
        metrics.scalars({"loss": 1.0}, 1)
    assert (tmp_path / "new/file").read_text() == ROW and len(os.listdir(tmp_path / "board")) == 1
    assert capsys.readouterr().err.count("Training goes on") == 2


@pytest.mark.slow
def test_a_trace_that_does_not_fit_leaves_the_earlier_one(tmp_path, capsys):
    earlier = tmp_path / "trace_step2_rank0.json"
    earlier.write_text("{}")
    with room_for(20_000):
        train(GPT, "--mock-data --profile --profile-step-start 1 --profile-step-end 2 --profile-dir", tmp_path)
    assert "There is no trace" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [earlier] and earlier.read_text() == "{}"

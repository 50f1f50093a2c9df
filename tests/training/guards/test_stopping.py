"""Signals, the time limit and the files in `--save`: all ranks stop at one step, after one save."""

import os
import signal
import sys
import threading
import time
from functools import partial
from unittest.mock import patch

import pytest
import torch.distributed as dist

import megafp8.cli
from megafp8.checkpoint import lock
from megafp8.checkpoint.folder import saved_steps
from megafp8.engine import Engine
from megafp8.errors import UserError
from megafp8.training import job
from megafp8.training.guards import signals
from tests.ranks import run_ranks
from tests.runs import assert_identical, rows, stored_state, train, words
from tests.training.faults import TINY, events, resumable, steps, train_with

RUN = f"{TINY} --train-iters 8 --eval-interval 5 --eval-iters 3"


def send(name, *_):
    signal.raise_signal(signal.Signals[name])


def touch(path, *_):
    path.touch()


def signalled_three_ways(*flags):
    """The job's whole process group at step 2; only rank 1 at step 3; rank 1 in the evaluation after step 5."""
    leader = [os.getpid()]
    dist.broadcast_object_list(leader)
    for rank in range(2):
        if dist.get_rank() == rank:
            os.setpgid(0, leader[0])
        dist.barrier()
    train_with({2: lambda *_: os.killpg(leader[0], signal.SIGTERM)}, *flags)
    train_with({3: partial(send, "SIGUSR1")}, *flags)
    evaluate = Engine.evaluate

    def interrupted(*args):
        if dist.get_rank() == 1:
            send("SIGINT")
        return evaluate(*args)

    with patch.object(Engine, "evaluate", interrupted):
        train(*flags)


@pytest.mark.slow
def test_a_signal_to_any_rank_stops_all_after_one_save_and_changes_no_bit(corpus, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    run_ranks(2, signalled_three_ways, RUN, corpus, *resumable(broken))
    expected = [(2, "signal SIGTERM"), (3, "signal SIGUSR1"), (5, "signal SIGINT")]
    assert events(broken, "save") == events(broken, "stop") == expected
    assert rows(broken / "metrics", "valid") == [] and not (broken / "DONE").exists()
    for folder in (whole, broken):
        train(RUN, corpus, *resumable(folder), ranks=2)
    assert rows(broken / "metrics", "valid") == rows(whole / "metrics", "valid")
    assert_identical(stored_state(broken), stored_state(whole))


def test_the_exit_signal_flag_adds_one_and_the_old_handlers_come_back(corpus, tmp_path):
    before = [signal.getsignal(number) for number in signal.Signals]
    train_with({2: partial(send, "SIGUSR2")}, RUN, corpus, *resumable(tmp_path), "--exit-signal SIGUSR2")
    assert events(tmp_path, "save") == [(2, "signal SIGUSR2")]
    assert [signal.getsignal(number) for number in signal.Signals] == before


def test_a_second_ctrl_c_quits_unless_it_is_an_echo_of_the_first(monkeypatch):
    with signals.Signals():
        monkeypatch.setattr(signals, "SAME_PRESS_SECONDS", 1e9)
        send("SIGINT")
        send("SIGINT")
        monkeypatch.setattr(signals, "SAME_PRESS_SECONDS", 0)
        with pytest.raises(KeyboardInterrupt):
            send("SIGINT")


def test_a_run_can_be_started_from_a_thread(corpus, tmp_path):
    thread = threading.Thread(target=train, args=(TINY, corpus, *resumable(tmp_path)))
    thread.start()
    thread.join()
    assert (tmp_path / "DONE").exists()


@pytest.mark.parametrize("stage", ["pick_device", "build_run"])
def test_a_signal_during_start_up_ends_the_run_before_a_step(stage, corpus, tmp_path, monkeypatch, capsys):
    real = getattr(job, stage)
    monkeypatch.setattr(job, stage, lambda *args: send("SIGTERM") or real(*args))
    train(RUN, corpus, *resumable(tmp_path))
    output = capsys.readouterr().out
    assert "signal SIGTERM" in output and "iteration" not in output
    assert saved_steps(tmp_path) == [] and not (tmp_path / "DONE").exists()


def test_the_time_limit_counts_from_the_launch(corpus, tmp_path):
    def an_hour_passes(*_):
        return patch("megafp8.training.guards.stopping.time", monotonic=lambda: time.monotonic() + 3600)

    train_with({3: an_hour_passes}, RUN, corpus, *resumable(tmp_path), "--exit-duration-in-mins 59")
    assert events(tmp_path, "save") == events(tmp_path, "stop") == [(3, "--exit-duration-in-mins")]


def restarted(*flags):
    """A worker whose launcher is the forkserver, which loaded torch before it could start any."""
    os.environ["TORCHELASTIC_RUN_ID"] = "run"  # A node that joins restarts the workers without a count.
    with patch("time.monotonic", lambda: 1e6):  # So that only the time before this process counts.
        megafp8.cli.main(words("pretrain", *flags))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("minutes", "trains"), [(0.001, False), (600, True)])
def test_after_a_restart_it_counts_from_the_launchers_start(minutes, trains, corpus, tmp_path):
    run_ranks(1, restarted, TINY, corpus, *resumable(tmp_path), "--exit-duration-in-mins", minutes)
    assert (tmp_path / "DONE").exists() == trains


def test_trigger_files_act_as_save_and_stop(corpus, tmp_path, capsys):
    run, triggers = tmp_path / "run", tmp_path / "triggers"
    triggers.mkdir()
    flags = RUN, corpus, *resumable(run), "--trigger-path", triggers
    train_with({2: partial(touch, triggers / "save"), 4: partial(touch, triggers / "exit")}, *flags)
    assert events(run, "save") == [(2, "the SAVE file"), (4, "the exit file")] and os.listdir(triggers) == ["exit"]
    capsys.readouterr()
    train(*flags)
    assert f"because of the exit file. Remove it from {triggers} to go on." in capsys.readouterr().out
    train(RUN, corpus, "--save", run, "--trigger-path", tmp_path / "absent", "--load", run)
    assert saved_steps(run) == [2, 4, 8] and (run / "DONE").exists()


def test_save_and_stop_files(corpus, tmp_path, capsys):
    flags = RUN, corpus, *resumable(tmp_path), "--save-interval 4 --async-save"
    train_with({2: partial(touch, tmp_path / "SAVE"), 4: partial(touch, tmp_path / "STOP")}, *flags)
    assert events(tmp_path, "save") == [(2, "the SAVE file"), (4, "the STOP file")]
    assert not (tmp_path / "SAVE").exists()

    capsys.readouterr()
    train(*flags)
    assert (
        capsys.readouterr().out
        == f"megafp8: not starting, because of the STOP file. Remove it from {tmp_path} to go on.\n"
    )
    train(*flags, "--skip-train")  # It speaks only to a job that trains.
    assert len(rows(tmp_path / "metrics", "test")) == 1

    (tmp_path / "STOP").unlink()
    train(*flags)
    assert [row["iteration"] for row in rows(tmp_path / "metrics")] == [*range(1, 9)]


@pytest.mark.slow
def test_a_finished_run_does_nothing_more_until_it_is_extended(corpus, tmp_path, capsys):
    flags = RUN, corpus, *resumable(tmp_path)
    train(*flags)
    written = (tmp_path / "metrics").read_text()
    train(*flags)
    assert "this run is done" in capsys.readouterr().out
    assert (tmp_path / "metrics").read_text() == written and (tmp_path / "DONE").read_text() == "8\n"
    train(*flags, "--train-iters 11 --exit-interval 10")
    assert not (tmp_path / "DONE").exists()
    train(*flags, "--train-iters 11")
    assert (tmp_path / "DONE").read_text() == "11\n" and steps(tmp_path, "save") == [8, 10, 11]


@pytest.mark.slow
def test_a_second_job_may_evaluate_a_running_one_but_not_save_over_it(corpus, tmp_path, monkeypatch):
    flags = RUN, corpus, "--save", tmp_path, "--load", tmp_path, "--save-interval 2"
    monkeypatch.setattr(lock, "PATIENCE_SECONDS", 0)

    def second_job(*_):
        with pytest.raises(UserError, match="Another job is saving"):
            train(*flags)
        train(*flags, "--skip-train --metrics-file", tmp_path / "second")

    train_with({3: second_job}, *flags)
    assert saved_steps(tmp_path) == [2, 4, 6, 8] and rows(tmp_path / "second", "test")[0]["iteration"] == 2

"""`megafp8 train` with real ranks: what it starts, what it passes on, and how it ends."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from megafp8.checkpoint.folder import saved_steps
from megafp8.cli import main, ranks
from megafp8.cli.failures import Failure
from megafp8.cli.ranks import Exit, Relay
from megafp8.cli.train import end_after
from tests.runs import ROOT, relative_error, rows, stored_state, train, words
from tests.training.faults import TINY, started, wait_until

RUN = f"{TINY} --kernels reference --adam-eps 1e-4"
ENDLESS = f"{RUN} --mock-data --train-iters 1000000 --nproc 2 --save run --metrics-file metrics"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ending(capture, *flags):
    """The status and the lines on standard error of a launch from this process."""
    with pytest.raises(SystemExit) as stop:
        main(words("train", *flags))
    return stop.value.code, capture.readouterr().err.splitlines()


@contextlib.contextmanager
def launched(*flags, text=""):
    command = words(Path(sys.executable), "-m megafp8 train", *flags)
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    with started(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, **pipes) as job:
        job.stdin.write(text)
        job.stdin.close()
        yield job


def children(job):
    found = []
    for path in Path(f"/proc/{job.pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += map(int, path.read_text().split())
    return sorted(found)


def wait_for_a_step(job):
    wait_until(lambda: Path("metrics").exists() and '"lm_loss"' in Path("metrics").read_text(), job)


def listening_addresses(pids):
    """As /proc writes them."""
    sockets = set()
    for path in (path for pid in pids for path in Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(OSError):
            sockets.add(os.readlink(path))
    lines = [line.split() for path in Path("/proc/net").glob("tcp*") for line in path.read_text().splitlines()]
    return {line[1].partition(":")[0] for line in lines if line[3] == "0A" and f"socket:[{line[9]}]" in sockets}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--hiden-size 8", "Did you mean --hidden-size?"),
        ("--hidden-size 33", "--hidden-size 33 is not a multiple"),
        ("--nproc 3", "A global batch of 4 is not a multiple"),
        ("--nproc 3 --tensor-model-parallel-size 2", "the job has 3"),
        ("--use-checkpoint-args --load a --min-lr 1", "--min-lr"),
        ("--nproc 0", "must be at least 1"),
        ("--nproc 300", "over the limit of 256"),
    ],
)
def test_the_flags_are_checked_before_any_rank_starts(flags, cause, capsys, monkeypatch):
    monkeypatch.delattr(ranks, "run_ranks")
    status, (message,) = ending(capsys, RUN, "--mock-data --nproc 2 --save run", flags)
    assert status == 2 and cause in message and os.listdir() == []


def test_on_the_cpu_there_are_as_many_ranks_as_the_experts_need(capsys):
    flags = "--num-experts 4 --expert-model-parallel-size 4 --micro-batch-size 2 --global-batch-size 2"
    assert "times 4 data-parallel ranks" in ending(capsys, RUN, flags)[1][0]


def test_there_is_a_rank_for_each_gpu_and_no_more(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert "times 3 data-parallel ranks" in ending(capsys, RUN, "--device auto")[1][0]
    assert "Use --nproc 3, or --distributed-backend gloo" in ending(capsys, RUN, "--device auto --nproc 4")[1][0]


def test_one_rank_and_a_rank_of_torchruns_train_in_this_process(corpus, capsys, monkeypatch):
    monkeypatch.delattr(ranks, "run_ranks")
    main(words("train", RUN, corpus, "--metrics-file alone"))
    assert len(rows("alone")) == 4
    monkeypatch.setenv("WORLD_SIZE", "4")
    status, (message,) = ending(capsys, RUN, corpus, "--nproc 2")
    assert status == 2 and "already one of 4 ranks" in message
    monkeypatch.setattr("megafp8.training.job.run_job", lambda config, _: print(config.idle, config.rate.lr))
    main(words("train", RUN, corpus, "--nproc 4"))
    assert capsys.readouterr().out == "() 0.003\n"


@pytest.mark.slow
def test_the_layouts_ranks_train_as_one_process_does_from_a_file_that_can_be_read_only_once(corpus):
    with launched(RUN, corpus, "--config /dev/stdin", text="tensor-model-parallel-size: 2\nsave: two") as job:
        train(RUN, corpus, "--save one")
        assert job.stderr.read() == "" and job.wait() == 0
    assert len(list(Path("two/iter_0000004").glob("rank_*"))) == 2
    assert relative_error(stored_state("two"), stored_state("one")) < 1e-5  # Sums in another order.


@pytest.mark.slow
def test_a_mistake_that_the_ranks_find_gives_one_line_and_status_2():
    with launched(RUN, "--nproc 2 --data-path absent --save run") as job:
        (message,) = job.stderr.read().splitlines()
        assert job.wait() == 2 and message.startswith("megafp8: error: ") and "absent.idx" in message
    assert os.listdir() == []


@pytest.mark.slow
def test_ranks_that_listen_only_on_loopback_save_and_stop_on_a_signal_to_the_launcher():
    with launched(ENDLESS) as job:
        wait_for_a_step(job)
        assert listening_addresses([job.pid, *children(job)]) == {"0100007F"}
        job.send_signal(signal.SIGUSR1)
        assert job.stderr.read() == "" and job.wait() == 0
    assert saved_steps(Path("run")) == [rows("metrics")[-1]["iteration"]]


@pytest.mark.slow
def test_a_signal_waits_for_ranks_that_have_only_just_started():
    with launched(ENDLESS) as job:
        wait_until(lambda: children(job), job)
        job.terminate()
        assert job.stderr.read() == "" and job.wait() == 0
    assert os.listdir() == []


@pytest.mark.slow
def test_a_killed_rank_is_named_with_its_signal():
    with launched(ENDLESS) as job:
        wait_for_a_step(job)
        os.kill(children(job)[1], signal.SIGKILL)
        (message,) = job.stderr.read().splitlines()
        assert job.wait() == 137 and message.startswith("megafp8: error: Rank 1 was killed by SIGKILL.")


@pytest.mark.slow
def test_the_ranks_end_with_a_launcher_that_is_killed():
    with launched(ENDLESS) as job:
        wait_until(lambda: len(children(job)) == 2, job)
        job.kill()
        assert job.stderr.read() == ""  # It ends only when no rank holds the pipe.


def test_each_signal_is_passed_on_as_one_that_the_ranks_listen_for(monkeypatch, request):
    before = signal.signal(signal.SIGQUIT, signal.SIG_DFL)  # A shell's background job starts with it ignored.
    request.addfinalizer(lambda: signal.signal(signal.SIGQUIT, before))
    relay, sent = Relay(["SIGTERM", "SIGINT", "SIGUSR2"]), []
    monkeypatch.setattr(ranks.os, "kill", lambda pid, number: sent.append((pid, number.name)))
    monkeypatch.setattr(ranks, "SAME_PRESS_SECONDS", -1)
    with relay.installed():
        for name in "SIGUSR2", "SIGQUIT", "SIGINT", "SIGINT", "SIGINT":
            signal.raise_signal(signal.Signals[name])
    with pytest.raises(KeyboardInterrupt):
        relay.pass_on([7])
    assert sent == [(7, name) for name in ("SIGUSR2", "SIGTERM", "SIGINT", "SIGINT", "SIGKILL")]


GONE = Failure("Another rank has ended.", 1, consequence=True)


@pytest.mark.parametrize(
    ("exits", "left", "status", "lines"),
    [
        ([(0, 1, 0), (1, 1, 0)], {0: GONE, 1: Failure("No memory.", 1)}, 1, ["No memory."]),
        ([(0, 1, 0), (1, -9, 30)], {0: Failure("It diverged.", 1)}, 1, ["It diverged."]),
        ([(0, 1, 0), (1, -11, 0)], {0: Failure("Traceback\n", 0)}, 139, ["Rank 1 was killed by SIGSEGV."]),
        ([(0, 1, 0), (1, 1, 0)], dict.fromkeys([1, 0], Failure("Traceback\n", 0)), 1, ["Traceback", "Rank 1 ended"]),
        ([(0, 1, 0), (1, 3, 0)], {0: GONE}, 3, ["Rank 1 exited with status 3."]),
    ],
)
def test_only_the_cause_of_a_failure_is_named(exits, left, status, lines, capsys):
    with pytest.raises(SystemExit) as stop:
        end_after([Exit(*each) for each in exits], left)
    printed = capsys.readouterr().err.splitlines()
    assert stop.value.code == status and all(part in line for part, line in zip(lines, printed, strict=True))

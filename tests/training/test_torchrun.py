"""The real launcher and the real script: mistakes, signals, restarts, and nodes that come and go."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from megafp8.checkpoint.folder import saved_steps
from megafp8.files import SCRATCH
from megafp8.training import run
from megafp8.training.guards.watchdog import PACKAGE
from tests.ranks import start_ranks
from tests.reference import assert_tensors_close
from tests.runs import (
    ROOT,
    assert_identical,
    free_port,
    rows,
    run_command,
    stored_state,
    torchrun_command,
    train,
    words,
)
from tests.training.faults import TINY, events, resumable, started, wait_until

RUN = f"{TINY} --train-iters 10 --save-interval 2 --hidden-dropout 0.1 --adam-eps 1e-4"


def faulty(launcher, scenario, *flags):
    worker = "-m tests.training.faulty_worker"
    return words(Path(sys.executable), "-m torch.distributed.run", launcher, worker, scenario, RUN, *flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "cause"), [("--hidden-size 33", "--hidden-size 33"), ("--data-path ./absent", "absent")]
)
def test_a_mistake_gives_one_message_and_status_2_from_every_worker(mistake, cause, tmp_path):
    """One is found before the ranks meet, and one after. torchrun then adds a traceback of its own."""
    result = run_command(torchrun_command(2, TINY, mistake, "--metrics-file metrics"), cwd=tmp_path)
    ours, _, launchers = result.stderr.partition("Traceback")
    (message,) = (line for line in ours.splitlines() if "torch/distributed" not in line)
    assert message.startswith("megafp8: error: ") and cause in message
    assert re.findall(r"exitcode *: (-?\d+)", launchers) == ["2", "2"] and PACKAGE not in launchers
    assert result.stdout == "" and not any(tmp_path.iterdir())


@pytest.mark.slow
def test_sigterm_while_torch_is_still_loading_ends_the_run_quietly(corpus, tmp_path):
    command = words(Path(sys.executable), "-X importtime", ROOT / "pretrain_gpt.py", TINY, corpus, *resumable(tmp_path))
    with started(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
        next(line for line in job.stderr if " torch." in line)
        job.terminate()  # The pipe is too small for the imports that are left, so the job cannot be past them.
        errors, output = job.stderr.read(), job.stdout.read()
        assert job.wait() == 0
    assert output == "megafp8: not starting, because of signal SIGTERM.\n" and "Traceback" not in errors
    assert not any(tmp_path.iterdir())


def killed_before_the_kernels_are_chosen(*flags):
    with patch.object(run, "make_runtime", lambda *_: signal.raise_signal(signal.SIGKILL)):
        train(*flags)


def test_a_kill_during_start_up_leaves_nothing_in_the_way(corpus, tmp_path, monkeypatch):
    flags = TINY, corpus, *resumable(tmp_path / "run")
    for rank in start_ranks(2, tmp_path, killed_before_the_kernels_are_chosen, *flags):
        rank.join(100)
        assert rank.exitcode
    monkeypatch.setattr(subprocess, "Popen", None)  # Nothing is compiled, so no build can hold a lock.
    train(*flags)
    assert (tmp_path / "run" / "DONE").exists()


@pytest.mark.slow
def test_torchrun_resumes_by_itself_and_its_impatience_damages_no_checkpoint(corpus, tmp_path):
    """Rank 1 is killed at step 3. After the restart, a SIGTERM at step 5 starts a save that outlasts torchrun."""
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    launcher = f"--master-addr 127.0.0.1 --master-port {free_port()} --nproc-per-node 2 --max-restarts 1"
    command = faulty(launcher, "restart", corpus, "--save", broken, "--metrics-file", broken / "metrics")
    result = run_command(command, cwd=ROOT, env={**os.environ, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "3"})
    assert f"resuming {broken}/iter_0000002" in result.stdout, result.stderr
    assert saved_steps(broken) == [2, 4] and any(broken.glob(f"{SCRATCH}5-*"))
    for folder in (whole, broken):
        train(RUN, corpus, *resumable(folder), ranks=2)
    assert not any(broken.glob(f"{SCRATCH}*"))
    assert_identical(stored_state(broken), stored_state(whole))


@pytest.mark.slow
def test_a_job_goes_on_when_a_node_joins_and_when_it_is_lost(corpus, tmp_path):
    job, port = tmp_path / "job", free_port()

    def node(role):
        waits = f"last_call_timeout=3,keep_alive_interval=2,is_host={role == 'host'}"
        launcher = f"--nnodes 1:2 --max-restarts 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port} --rdzv-id job"
        command = faulty(f"{launcher} --local-addr 127.0.0.1 --rdzv-conf {waits}", role, corpus, *resumable(job))
        # Without this, torchrun never tells a node that joins late where the workers meet.
        return started(command, cwd=ROOT, env={**os.environ, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})

    with node("host") as host:
        wait_until((job / "waiting").exists, host)
        with node("visitor"):
            assert host.wait(200) == 0
    assert (job / "visited").exists() and events(job, "stop")[0] == (2, "signal SIGTERM")
    assert [row["iteration"] for row in rows(job / "metrics")][-5:] == [7, 7, 8, 9, 10]
    train(RUN, corpus, "--save", tmp_path / "alone")
    assert_tensors_close(stored_state(job, moments=False), stored_state(tmp_path / "alone", moments=False))

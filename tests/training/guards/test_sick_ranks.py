"""A rank that hangs, freezes, lags or drifts from its replicas is named."""

import os
import signal
import threading
import time
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch

from megafp8.checkpoint.folder import saved_steps
from megafp8.errors import RunFailed
from megafp8.parallel import Grid
from megafp8.training.guards.stragglers import Busy, Stragglers, slow_ranks
from megafp8.training.guards.verdict import Report, verdict
from megafp8.training.guards.watchdog import PACKAGE, WAITING_IN, stall_seconds
from tests.ranks import run_ranks, start_ranks
from tests.runs import config, layout, rows
from tests.training.faults import TINY, events, resumable, train_with


def wait_for_ever(*_):
    threading.Event().wait()


def freeze(*_):
    os.kill(os.getpid(), signal.SIGSTOP)


def logged(path, *args):
    os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    train_with(*args)


def stalled(fault, folder, *flags):
    """What two ranks write to standard error when rank 1 meets `fault` at step 3."""
    run = TINY, *flags, *resumable(folder), "--stall-timeout-seconds 4"
    ranks = start_ranks(2, folder, logged, folder / "log", {3: fault}, *run)
    try:
        for process in ranks[: 1 if fault is freeze else 2]:
            wait([process.sentinel], timeout=100)
            process.join(1)
            assert process.exitcode == 1
    finally:
        for process in ranks:
            process.kill()
            process.join()
    return (folder / "log").read_text()


@pytest.mark.slow
def test_a_stuck_rank_is_named_and_every_rank_says_where_it_is(corpus, tmp_path):
    log = stalled(wait_for_ever, tmp_path, corpus, layout(pp=2), "--num-layers 2")
    (error,) = (line for line in log.splitlines() if "megafp8: error" in line)
    assert "Stalled at step 3" in error and "rank 1 (on " in error and "rank 0" not in error
    first, second = ([line for line in log.splitlines() if line.startswith(f"[rank {rank}]")] for rank in range(2))
    assert "latest collective: send in group pp" in first[0] and "latest collective: all_reduce in group" in second[0]
    assert any("in wait_for_ever" in line for line in second) and any("executor.py" in line for line in first)
    assert "stuck outside any collective" in events(tmp_path, "stop")[0][1]


@pytest.mark.slow
def test_so_is_one_that_cannot_answer(corpus, tmp_path):
    assert "rank 1 did not answer" in stalled(freeze, tmp_path, corpus)


def test_the_verdict_follows_the_chain_of_waiting_to_its_end():
    """Rank 0 waits for rank 1 in their TP group, and rank 1 for rank 3 in their DP group."""
    calls = [{"tp0": 6, "dp0": 2}, {"tp0": 5, "dp1": 3}, {"tp2": 6, "dp0": 2}, {"tp2": 5, "dp1": 2}]
    reports = {rank: Report(f"node{rank // 2}", True, each) for rank, each in enumerate(calls)}
    assert verdict(reports, 4) == "rank 3 (on node1) behind the others in their collectives"
    assert "every rank waits" in verdict(dict.fromkeys(range(4), reports[0]), 4)


def test_the_files_in_which_the_watchdog_takes_a_rank_to_be_waiting_exist():
    """It knows them by path, so after a move it would blame the ranks that wait, and nothing else would fail."""
    folders = {"megafp8": Path(PACKAGE), "torch": Path(torch.__file__).parent}
    for entry in WAITING_IN:
        package, _, inside = entry.removeprefix("/").partition("/")
        path = folders[package] / inside
        # Git leaves a moved package's folder behind if it holds compiled files.
        source = path / "__init__.py" if entry.endswith("/") else path
        assert source.is_file(), f"WAITING_IN names {entry}, which is gone"


def test_by_default_the_watchdog_speaks_before_a_collective_times_out():
    settings = config(TINY, "--distributed-timeout-minutes 5")
    assert (stall_seconds(settings), stall_seconds(settings.replace(world_size=2))) == (0, 240)


def lag(*_):
    time.sleep(0.6)


@pytest.mark.slow
def test_a_slow_rank_is_named(corpus, tmp_path):
    run_ranks(2, train_with, {range(10, 51, 10): lag}, TINY, corpus, "--train-iters 51", *resumable(tmp_path))
    (warning,) = (row["reason"] for row in rows(tmp_path / "metrics", "warning"))
    assert warning.startswith("rank 1 (on ") and "is slow" in warning


def test_neither_one_slow_step_nor_a_heavier_stage_makes_a_slow_rank():
    times = [[1, 1, 1], [1, 9, 1], [2, 2, 2], [2, 2, 2], [3, 3, 3]]
    assert slow_ranks([Busy(rank, "", min(rank // 2, 1), each) for rank, each in enumerate(times)]) == {4: 1.5}


@pytest.mark.parametrize("ep", [1, 2])
def test_a_busy_rank_with_experts_of_its_own_is_not_simply_blamed(ep):
    settings = config(TINY, "--num-experts 4 --expert-model-parallel-size", ep).replace(world_size=2)
    stragglers = Stragglers(Grid.build(settings.parallel, kv_heads=4, rank=0), torch.device("cpu"))
    (warning,) = stragglers._newly_slow([Busy(0, "", 0, [1, 1]), Busy(1, "", 0, [2, 2])])
    assert ("more tokens" in warning) == (ep > 1)


def flip_a_weight(engine, _):
    engine.optimizer.buckets[0].weights.working[5] += 1e-3


def drifting(*flags):
    with pytest.raises(RunFailed, match="After step 4, the weights on rank 2 differ"):
        train_with({3: flip_a_weight}, *flags)


def test_a_replica_that_differs_is_named_before_it_can_be_saved(corpus, tmp_path):
    flags = "--global-batch-size 6 --check-weight-hash-across-dp-replicas-interval 2 --save-interval 2"
    run_ranks(3, drifting, TINY, corpus, flags, *resumable(tmp_path))
    assert saved_steps(tmp_path) == [2]

"""Under NCCL a stall is judged by where each GPU stands. Here a GPU is a queue that runs up to a chosen point."""

import ctypes
import os
import threading
from multiprocessing.connection import wait
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from megafp8.config import ParallelConfig
from megafp8.parallel import Grid, Pending, trail
from megafp8.training.guards import watchdog
from megafp8.training.guards.verdict import Report, verdict
from tests.ranks import start_ranks
from tests.training.faults import TINY, train_with

LAYERS = 6


class Stream:
    """What the host has queued, of which the GPU has finished the first `done` entries."""

    def __init__(self):
        self.queue = []
        self.done = 0

    def event(self):
        def record():
            event.place = len(self.queue)
            self.queue.append("event")

        event = SimpleNamespace(record=record, query=lambda: event.place < self.done)
        return event

    def stop_in(self, entry):
        self.done = self.queue.index(entry) if entry else len(self.queue)


def report(rank, gpu_in, host_layers=LAYERS, host_waits=False):
    """Of a rank whose host has queued that many layers, each a product and an all-reduce, and whose GPU is stuck."""
    stream = Stream()
    grid = Grid.build(ParallelConfig(tensor_model_parallel_size=4, world_size=4), kv_heads=4, rank=rank)
    traffic = grid.world.traffic
    traffic.trail = trail.Trail()
    with patch.object(torch.cuda, "Event", stream.event):
        for layer in range(host_layers):
            stream.queue.append(f"product {layer}")
            x = grid.tp.all_reduce(torch.zeros(1)).wait()
            work = SimpleNamespace(wait=lambda layer=layer: stream.queue.append(f"wait {layer}"))
            Pending(x, [work], traffic=traffic).wait()
    stream.stop_in(gpu_in)
    return watchdog.own_report(grid, host_waits)._replace(host=f"node{rank}")


def test_hosts_that_block_in_a_launch_are_not_blamed_for_the_network():
    reports = {rank: report(rank, "wait 2", host_layers=3 + rank) for rank in range(4)}
    assert verdict(reports, 4) == "every rank waits in a collective, so suspect a device or the network"


def test_a_gpu_that_hangs_in_a_kernel_is_named_although_its_host_waits_like_the_others():
    reports = {rank: report(rank, "product 2" if rank == 1 else "wait 2", host_waits=True) for rank in range(4)}
    assert verdict(reports, 4) == "rank 1 (on node1) stuck outside any collective"


def test_a_host_that_hangs_is_named_once_its_gpu_has_run_dry():
    reports = {rank: report(rank, "wait 2") for rank in range(3)} | {3: report(3, gpu_in=None, host_layers=2)}
    assert verdict(reports, 4) == "rank 3 (on node3) stuck outside any collective"


def test_the_trail_reuses_its_events_and_still_tells_the_place(monkeypatch):
    whole = report(0, "wait 4")
    monkeypatch.setattr(trail, "MOST_MARKS", 5)
    assert report(0, "wait 4") == whole and whole.waits and whole.calls["tp from 0"] == 5


def test_a_verdict_on_thousands_of_ranks_is_one_short_line():
    reports = {rank: Report(f"node{rank // 8}", waits=rank % 2 == 0, calls={"world": 1}) for rank in range(4096)}
    text = verdict(reports, 4096)
    assert text.startswith("ranks 1, 3, ") and "and 2040 more (on node0, node1, " in text and len(text) < 200
    assert verdict({0: reports[0]}, 4096) == "ranks 1-4095 did not answer: frozen, dead or cut off"


def with_a_driver_that_hangs(log):
    """On rank 1 it takes the first query and never returns, nor lets any other Python thread run."""

    def query():
        if torch.distributed.get_rank() == 1:
            ctypes.PyDLL(None).pause()
        return True

    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    torch.cuda.Event = lambda: SimpleNamespace(record=lambda: None, query=query)
    watchdog._runs_ahead = lambda grid: True
    watchdog.LEAST_GRACE_SECONDS = 2
    train_with({2: lambda *_: threading.Event().wait()}, TINY, "--mock-data --stall-timeout-seconds 3")


@pytest.mark.slow
def test_a_job_ends_although_a_query_never_returns(tmp_path):
    ranks = start_ranks(2, tmp_path, with_a_driver_that_hangs, tmp_path / "log")
    try:
        for process in ranks:
            wait([process.sentinel], timeout=100)
            process.join(1)
            assert process.exitcode == 1
    finally:
        for process in ranks:
            process.kill()
            process.join()
    assert "the GPU's driver did not answer on rank 1 (on " in (tmp_path / "log").read_text()

"""End a job in which a rank stands still, after saying which rank and where.

It runs on threads of its own and talks through the job's store, since the collectives are what is stuck.

Each rank polls its own step, its count of collectives and where its threads stand. The first rank on which none of them
has changed for too long raises an alarm in the store. Every rank that can then prints its stacks and reports its
counts. The first one compares the reports, names the culprit, and all exit.
"""

import contextlib
import json
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch.distributed as dist

from megafp8.config import Config
from megafp8.parallel import Grid, Group
from megafp8.stdio import write_unbuffered

PACKAGE = str(Path(__file__).parents[2]) + os.sep
# On a GPU the host runs ahead of its collectives, and waits for them where `Totals` reads the step's sums.
WAITING_IN = ("/torch/distributed/", "/megafp8/parallel/")
LEAST_GRACE_SECONDS = 5.0  # For every rank to answer an alarm.


class Report(NamedTuple):
    """What one rank says of itself."""

    host: str
    waits: bool  # Whether it is inside a collective.
    calls: dict[str, int]  # Collectives started, by group.


def stall_seconds(config: Config) -> float:
    """By default it comes before the collectives' own timeout, whose message names no rank."""
    if config.control.stall_timeout_seconds is not None:
        return config.control.stall_timeout_seconds
    if config.parallel.world_size == 1:
        return 0.0
    return 0.8 * 60 * config.parallel.distributed_timeout_minutes


@contextlib.contextmanager
def watched(grid: Grid, seconds: float, step: Callable[[], int], on_stall: Callable[[str], None]) -> Iterator[None]:
    """Watch the calling thread. After a stall, `on_stall` hears the verdict and the process exits with status 1."""
    watchdog = _Watchdog(grid, seconds, step, on_stall)
    threads = [threading.Thread(target=job, name="watchdog", daemon=True) for job in (watchdog.time, watchdog.talk)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        watchdog.closed.set()
        for thread in threads:
            thread.join(2 * watchdog.grace)


def verdict(reports: dict[int, Report], size: int) -> str:
    """Name the ranks that the others are waiting for."""
    if silent := [rank for rank in range(size) if rank not in reports]:
        return f"{_ranks(silent, reports)} did not answer: frozen, dead or cut off"
    counts: dict[str, list[int]] = {}
    for report in reports.values():
        for group, count in report.calls.items():
            counts.setdefault(group, []).append(count)
    # A rank that has started more of a group's collectives than another member is waiting for that member.
    last = []
    for rank, report in reports.items():
        if all(count == min(counts[group]) for group, count in report.calls.items()):
            last.append(rank)
    if busy := [rank for rank in last if not reports[rank].waits]:
        return f"{_ranks(busy, reports)} stuck outside any collective"
    if 0 < len(last) < size:
        return f"{_ranks(last, reports)} behind the others in their collectives"
    return "every rank waits in a collective, so suspect a device or the network"


def _ranks(ranks: list[int], reports: dict[int, Report]) -> str:
    names = [f"rank {rank} (on {reports[rank].host})" if rank in reports else f"rank {rank}" for rank in ranks]
    return ", ".join(names)


class _Watchdog:
    """Two threads, so that a store which has stopped answering cannot keep the process alive."""

    def __init__(self, grid: Grid, seconds: float, step: Callable[[], int], on_stall: Callable[[str], None]) -> None:
        self._grid = grid
        self._seconds = seconds
        self._step = step
        self._on_stall = on_stall
        self._thread = threading.get_ident()
        self._poll = min(seconds / 10, 5.0)
        self.grace = max(LEAST_GRACE_SECONDS, 4 * self._poll)
        self.closed = threading.Event()
        self._stalled = threading.Event()
        self._writing = threading.Lock()
        self._stacks_written = False
        handle = grid.control.handle
        # A connection of its own: the stuck thread may hold the shared one.
        self._store = dist.PrefixStore("watchdog", handle.get_group_store().clone() if handle else dist.HashStore())

    def time(self) -> None:
        """Polls are counted, not seconds, so a job that was suspended as a whole has not stalled."""
        still = 0  # Polls in a row that saw no change.
        before = None
        while still * self._poll < self._seconds and not self._stalled.is_set():
            if self.closed.wait(self._poll):
                return
            places = [[(frame.f_code, frame.f_lasti) for frame, _ in stack] for stack in self._stacks().values()]
            now = self._step(), sum(self._calls().values()), places
            still = still + 1 if now == before else 0
            before = now
        self._stalled.set()
        self._write_stacks()
        time.sleep(2 * self.grace)
        os._exit(1)

    def talk(self) -> None:
        with contextlib.suppress(RuntimeError):  # The store is gone. The other thread still keeps the time.
            while not (self._stalled.is_set() or self._store.check(["alarm"])):
                if self.closed.wait(self._poll):
                    return
            self._stalled.set()
            self._confer()
            os._exit(1)

    def _confer(self) -> None:
        """The rank that raised the alarm gives the verdict. Nobody exits before it, since that would break the rest."""
        store, control = self._store, self._grid.control
        first = store.add("alarm", 1) == 1
        store.set(f"report/{control.rank}", json.dumps(self._report()))
        self._write_stacks()
        store.add("answers", 1)
        if first:
            deadline = time.monotonic() + self.grace
            while store.add("answers", 0) < control.size and time.monotonic() < deadline:
                time.sleep(0.05)
            keys = {rank: f"report/{rank}" for rank in range(control.size) if store.check([f"report/{rank}"])}
            reports = {rank: Report(*json.loads(store.get(key))) for rank, key in keys.items()}
            text = f"no progress for {self._seconds:g} s: {verdict(reports, control.size)}"
            advice = "If the job was only slow, raise --stall-timeout-seconds."
            write_unbuffered(f"megafp8: error: Stalled at step {self._step()}, {text}. {advice}\n")
            store.set("verdict", text)
        self._on_stall(store.get("verdict").decode())
        time.sleep(0.5)  # For the others to read it.

    def _stacks(self) -> dict[str, list[tuple[FrameType, int]]]:
        """Innermost frame first: of the watched thread, and of those that read or save for it."""
        frames = sys._current_frames()
        stacks = {}
        for thread in threading.enumerate():
            if thread.name != "watchdog" and thread.ident in frames:
                stack = list(traceback.walk_stack(frames[thread.ident]))
                if any(frame.f_code.co_filename.startswith(PACKAGE) for frame, _ in stack):
                    stacks["training" if thread.ident == self._thread else thread.name] = stack
        frames.clear()  # It holds this very frame, and in that cycle the others would keep their tensors alive.
        return stacks

    def _calls(self) -> dict[str, int]:
        """Sends and receives are left out, since a pipeline's ranks make different numbers of them."""
        calls = dict(self._grid.world.traffic.calls)  # A copy, since the watched thread may add to it.
        by_group = {}
        for group in vars(self._grid).values():
            if isinstance(group, Group) and group.size > 1:
                counts = [count for (name, kind), count in calls.items() if name == group.name and kind != "send"]
                by_group[f"{group.name} from {group.ranks[0]}"] = sum(counts)
        return by_group

    def _report(self) -> Report:
        waits = False
        if stack := self._stacks().get("training"):
            innermost, _ = stack[0]
            waits = any(path in innermost.f_code.co_filename for path in WAITING_IN)
        return Report(socket.gethostname(), waits, self._calls())

    def _write_stacks(self) -> None:
        """Once, and past Python's buffers, whose lock the stuck thread may hold."""
        with self._writing:
            if self._stacks_written:
                return
            self._stacks_written = True
            collective = "none"
            if latest := self._grid.world.traffic.latest:
                group, kind = latest
                collective = f"{kind} in group {group}"
            lines = [f"at step {self._step()}, latest collective: {collective}"]
            for name, stack in self._stacks().items():
                summary = traceback.StackSummary.extract(reversed(stack))
                lines += [f"stack of thread {name}:", *"".join(summary.format()).splitlines()]
            write_unbuffered("".join(f"[rank {self._grid.control.rank}] {line}\n" for line in lines))

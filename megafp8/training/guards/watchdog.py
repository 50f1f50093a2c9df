"""End a job in which a rank stands still, after saying which rank and where.

It runs on threads of its own and talks through the job's store, since the collectives are what is stuck.

Each rank polls its own step, its count of collectives and where its threads stand. The first rank on which none of them
has changed for too long raises an alarm in the store. Every rank that can then prints its stacks and reports its
counts, which under NCCL are its GPU's. The first to do so compares the reports, names the culprit, and all exit.
"""

import contextlib
import faulthandler
import json
import os
import socket
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType

import torch.distributed as dist

from megafp8.config import Config
from megafp8.parallel import Grid, Group
from megafp8.parallel.trail import Trail
from megafp8.stdio import write_unbuffered
from megafp8.training.guards.verdict import Report, verdict

PACKAGE = str(Path(__file__).parents[2]) + os.sep
# A host waits for gloo in PyTorch, and for its GPU where `Totals` reads the step's sums.
WAITING_IN = ("/torch/distributed/", "/megafp8/parallel/")
LEAST_GRACE_SECONDS = 5.0  # For every rank to answer an alarm.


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
    if _runs_ahead(grid):
        grid.world.traffic.trail = Trail()
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        watchdog.closed.set()
        for thread in threads:
            thread.join(2 * watchdog.grace)
        grid.world.traffic.trail = None


def _runs_ahead(grid: Grid) -> bool:
    """Whether the host leaves the waiting for collectives to its GPU."""
    return grid.world.handle is not None and dist.get_backend(grid.world.handle) == "nccl"


def own_report(grid: Grid, host_waits: bool) -> Report:
    """Where the GPU has work left, it is judged in the host's place."""
    trail = grid.world.traffic.trail
    position = trail.position() if trail else None
    if position is None:
        return Report(socket.gethostname(), host_waits, _calls(grid, unreached=Counter()))
    return Report(socket.gethostname(), position.waits, _calls(grid, position.unreached))


def _calls(grid: Grid, unreached: Counter[str]) -> dict[str, int]:
    """Sends and receives are left out, since a pipeline's ranks make different numbers of them."""
    calls = dict(grid.world.traffic.calls)  # A copy, since the watched thread may add to it.
    by_group = {}
    for group in vars(grid).values():
        if isinstance(group, Group) and group.size > 1:
            counts = [count for (name, kind), count in calls.items() if name == group.name and kind != "send"]
            by_group[f"{group.name} from {group.ranks[0]}"] = sum(counts) - unreached[group.name]
    return by_group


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
            now = self._step(), sum(_calls(self._grid, unreached=Counter()).values()), places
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
        """The first rank to answer gives the verdict. Nobody exits before it, since that would break the rest."""
        store, control = self._store, self._grid.control
        store.set("alarm", "")
        self._write_stacks()
        if self._grid.world.traffic.trail:
            # A sick driver may never answer a query, nor give Python's lock back. This timer needs no such lock.
            self._send(Report(socket.gethostname(), waits=True, calls=None))
            faulthandler.dump_traceback_later(3 * self.grace, exit=True, file=2)
        self._send(own_report(self._grid, self._host_waits()))
        if store.add("answers", 1) == 1:
            deadline = time.monotonic() + self.grace
            while store.add("answers", 0) < control.size and time.monotonic() < deadline:
                time.sleep(0.05)
            reports = {rank: Report(*fields) for rank, fields in map(json.loads, store.get("reports").splitlines())}
            text = f"no progress for {self._seconds:g} s: {verdict(reports, control.size)}"
            advice = "If the job was only slow, raise --stall-timeout-seconds."
            write_unbuffered(f"megafp8: error: Stalled at step {self._step()}, {text}. {advice}\n")
            store.set("verdict", text)
        self._on_stall(store.get("verdict").decode())
        time.sleep(0.5)  # For the others to read it.

    def _send(self, report: Report) -> None:
        """All reports share one key, so that one request fetches them. A rank's later report replaces its earlier."""
        line = json.dumps([self._grid.control.rank, report]) + "\n"
        self._store.append("reports", line)  # type: ignore[attr-defined]  # PyTorch's stubs leave it out.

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

    def _host_waits(self) -> bool:
        stack = self._stacks().get("training")
        if not stack:
            return False
        innermost, _ = stack[0]
        return any(path in innermost.f_code.co_filename for path in WAITING_IN)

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

"""Start a node's ranks with torchrun's own agent, pass signals on to them, and wait for them.

On a signal torchrun gives its workers 30 seconds, kills them, and reports a failure even if they saved. So here the
agent runs on a thread, where it can install no handlers. The main thread hands each signal on, and the ranks take as
long as their save needs.
"""

import contextlib
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist
from torch.distributed.elastic.agent.server import RunResult, WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from megafp8.training.guards.signals import SAME_PRESS_SECONDS

LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.05
_RENDEZVOUS_SECONDS = 600


class Exit(NamedTuple):
    """Of a rank that failed."""

    rank: int
    status: int  # Negative for the signal that killed it.
    time: float  # When the agent noticed, to the second.


class Relay:
    """Within its block, signals are kept for the ranks. One that they do not listen for reaches them as SIGTERM."""

    def __init__(self, listened: Sequence[str]) -> None:
        self.listened = {signal.Signals[name] for name in listened}
        self._pending: list[signal.Signals] = []
        self._interrupts: list[float] = []

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        # nohup has SIGHUP ignored, and so it stays.
        others = {each for each in (signal.SIGHUP, signal.SIGQUIT) if signal.getsignal(each) != signal.SIG_IGN}
        with contextlib.ExitStack() as stack:
            for number in self.listened | others:
                previous = signal.signal(number, lambda number, _: self.keep(signal.Signals(number)))
                stack.callback(signal.signal, number, previous)
            yield

    def keep(self, number: signal.Signals) -> None:
        """The first Ctrl-C saves and the second quits. A rank that is stuck heeds neither, so a third kills."""
        if number == signal.SIGINT:
            self._interrupts.append(time.monotonic())
        if len(self._interrupts) > 2 and self._interrupts[-1] - self._interrupts[0] > SAME_PRESS_SECONDS:
            self._pending.append(signal.SIGKILL)
        else:
            self._pending.append(number if number in self.listened else signal.SIGTERM)

    def pass_on(self, pids: Sequence[int]) -> None:
        while self._pending:
            number = self._pending.pop(0)
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
            if number == signal.SIGKILL:
                raise KeyboardInterrupt


def run_ranks(count: int, arguments: Sequence[str], folder: Path, relay: Relay) -> list[Exit]:
    """Run Python with these `arguments` as `count` ranks. The agent keeps its files in `folder`.

    The ranks start with the signals blocked that they are to listen for, and must unblock them.
    """
    with _store_on_loopback() as port, _quiet_agent(), ThreadPoolExecutor(max_workers=1) as pool:
        rendezvous = StaticTCPRendezvous(LOOPBACK, port, 0, 1, os.urandom(8).hex(), _RENDEZVOUS_SECONDS)
        spec = WorkerSpec(
            role="train",
            local_world_size=count,
            rdzv_handler=rendezvous,
            entrypoint=sys.executable,
            args=tuple(arguments),
            max_restarts=0,
            master_addr=LOOPBACK,
            master_port=port,
            local_addr=LOOPBACK,
        )
        agent = LocalElasticAgent(spec, logs_specs=DefaultLogsSpecs(log_dir=str(folder)))
        running = pool.submit(_run_blocked, agent, relay.listened)
        while wait([running], timeout=_POLL_SECONDS).not_done:
            pids = [worker.id for worker in agent.get_worker_group().workers if worker.id]
            if len(pids) == count:
                relay.pass_on(pids)
        return [Exit(rank, each.exitcode, each.timestamp) for rank, each in sorted(running.result().failures.items())]


def _run_blocked(agent: LocalElasticAgent, signals: set[signal.Signals]) -> RunResult:
    """A process inherits the mask of the thread that starts it. So an early signal waits until the rank listens."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    return agent.run()


@contextlib.contextmanager
def _store_on_loopback() -> Iterator[int]:
    """Yield its port. torch's store would listen on every interface, but the agent shares one that is already there."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    yield store.port


@contextlib.contextmanager
def _quiet_agent() -> Iterator[None]:
    """It would add its own account of every failure."""
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)

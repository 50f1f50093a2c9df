"""Ranks that are started once, and then take one launch after another, each in a process group of its own."""

import contextlib
import faulthandler
import io
import os
import tempfile
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist

import megafp8
from benchmarks.combinations.extensions import extension_for
from megafp8.engine import Engine
from megafp8.errors import UserError
from megafp8.model import Inputs
from megafp8.model.experts.router import Router, Routing
from megafp8.parallel.environment import set_defaults
from megafp8.training import trainer
from tests.ranks import CONTEXT
from tests.strict import strict_transfers, uncounted_messages

LAUNCH_SECONDS = 300  # Far more than one takes, so that a busy machine fails none.


class Refused(Exception):
    """Every rank raised this `UserError`, before it had built an engine."""


class Crashed(Exception):
    """With a rank's traceback."""


class Launch(NamedTuple):
    config: megafp8.Config
    features: Collection[str]
    measures_memory: bool  # Otherwise it saves that time, and its transfers are strict, which takes memory.


# The experts that took a token, with -1 for a full one. The key is its microbatch's first sample, the router and it.
Choices = dict[tuple[int, str, int], list[int]]


class Answer(NamedTuple):
    metrics: list[dict[str, Any]]
    choices: Choices


class Crew:
    def __init__(self, plant: Callable[[], object] | None = None) -> None:
        """Each rank first calls `plant`, by which a test puts a fault into the product."""
        self._plant = plant
        self._workers: list[tuple[Any, Connection]] = []

    def train(self, ranks: int, launch: Launch) -> Answer:
        while len(self._workers) < ranks:
            ours, theirs = CONTEXT.Pipe()
            process = CONTEXT.Process(target=_serve, args=(theirs, self._plant), daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        connections = [connection for _, connection in self._workers[:ranks]]
        with tempfile.TemporaryDirectory() as folder:
            for rank, connection in enumerate(connections):
                connection.send((rank, ranks, folder, launch))
            answers = self._answers(connections)
        if any(isinstance(answer, Refused) for answer in answers):
            if len(set(map(repr, answers))) > 1:
                raise Crashed(f"The ranks do not agree on a refusal: {answers}")
            raise answers[0]
        return Answer(answers[-1].metrics, {key: each[key] for _, each in answers for key in each})

    def close(self) -> None:
        for process, connection in self._workers:
            process.kill()
            process.join()
            connection.close()
        self._workers = []

    def _answers(self, connections: list[Connection]) -> list[Any]:
        """After a crash the others may wait for ever, so all are replaced."""
        answers, deadline = {}, time.monotonic() + LAUNCH_SECONDS
        while waiting := [connection for connection in connections if connection not in answers]:
            ready = wait(waiting, deadline - time.monotonic())
            try:
                answer = ready[0].recv() if ready else Crashed(f"No answer in {LAUNCH_SECONDS} s.")
            except EOFError:
                answer = Crashed("A rank died.")
            if isinstance(answer, Crashed):
                self.close()
                raise answer
            answers[ready[0]] = answer
        return [answers[connection] for connection in connections]


def _serve(connection: Connection, plant: Callable[[], object] | None) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    faulthandler.enable()
    set_defaults()  # A launch would, and ranks that differ in them cannot meet.
    if plant:
        plant()
    with contextlib.suppress(EOFError):
        while True:
            rank, ranks, folder, launch = connection.recv()
            try:
                with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                    answer = _as_rank(rank, ranks, folder, launch)
            except Exception:
                answer = Crashed(f"On rank {rank} of {ranks}:\n{traceback.format_exc()}")
            connection.send(answer)


def _as_rank(rank: int, ranks: int, folder: str, launch: Launch) -> Answer | Refused:
    timeout = timedelta(seconds=LAUNCH_SECONDS)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout=timeout, rank=rank, world_size=ranks)
    transfers = uncounted_messages() if launch.measures_memory else _strict_and_unmeasured()
    watched = patch.object(Engine, "__init__", autospec=True, side_effect=Engine.__init__)
    with transfers, watched as built, _noted_choices() as choices:
        try:
            answer = Answer(megafp8.train(launch.config, extension_for(launch.features)).metrics, choices)
        except UserError as error:
            if built.called:
                raise
            answer = Refused(str(error))
    dist.barrier()
    dist.destroy_process_group()
    return answer


@contextlib.contextmanager
def _noted_choices() -> Iterator[Choices]:
    forward, choices = Router.forward, {}

    def noting(router: Router, x: torch.Tensor, inputs: Inputs, *more: Any, **named: Any) -> Routing:
        routing = forward(router, x, inputs, *more, **named)
        if inputs.training and not x.is_meta:
            for token, experts in zip(inputs.identities.tolist(), routing.chosen.tolist(), strict=True):
                choices.setdefault((inputs.first_sample, router.name, token), sorted(experts))
        return routing

    with patch.object(Router, "forward", noting):
        yield choices


@contextlib.contextmanager
def _strict_and_unmeasured() -> Iterator[None]:
    with strict_transfers() as open_transfers, patch.object(trainer, "measured", lambda _: contextlib.nullcontext()):
        yield
    assert not open_transfers, "a transfer was never waited for"

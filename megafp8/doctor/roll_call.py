"""Steps that all ranks take, each followed by a count that names the ranks that failed or did not take part.

The count goes through the launcher's store, which needs no process group, and a step runs on another thread. So a rank
that is stuck in a collective still answers, and the one that holds it up does not.

Each rank adds its answer to one list and raises a counter. The rank that completes the count, or else the first whose
time is up, reads the list and publishes a short outcome. The others wait for that one key, so what a rank asks of the
store does not grow with the job.
"""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from megafp8.errors import UserError
from megafp8.parallel.environment import raise_file_limit
from megafp8.parallel.naming import listed, ranks_text

FIRST_POLL_SECONDS = 0.01  # Each later pause is twice as long.
LONGEST_POLL_SECONDS = 0.5


class Absent(Exception):
    """Some ranks failed or fell silent. A thread may still be stuck in a collective, so the process must end."""

    def __init__(self, message: str, speaks: bool, status: int = 1) -> None:
        super().__init__(message)
        self.speaks = speaks  # True on the rank that should report it.
        self.status = status  # What every rank exits with.


class Answer(NamedTuple):
    result: Any = None
    trouble: str = ""
    by_mistake: bool = False  # The trouble is a `UserError`.


class Outcome(NamedTuple):
    present: int  # How many ranks answered.
    speaker: int  # The lowest of them.
    troubles: str
    status: int  # If there are troubles.


class RollCall:
    def __init__(self, rank: int, size: int, seconds: float) -> None:
        self.rank = rank
        self.size = size
        self._seconds = seconds
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._present = 1  # How many ranks answered in the last step.
        if not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT", "").isdigit()):
            raise UserError("WORLD_SIZE is set, but MASTER_ADDR and MASTER_PORT are not. Launch with torchrun.")
        host = os.environ["MASTER_ADDR"]
        port = int(os.environ["MASTER_PORT"])
        serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        raise_file_limit(rank, size)
        try:
            store = dist.TCPStore(
                host,
                port,
                world_size=size,
                is_master=serves,
                timeout=timedelta(seconds=seconds),
                wait_for_workers=False,
                multi_tenant=True,
            )
        except dist.DistError as error:
            message = f"Rank {rank} cannot {'serve' if serves else 'reach rank 0 at'} {host}:{port}: {error}"
            raise Absent(message.splitlines()[0], speaks=True) from None
        self._store = dist.PrefixStore(f"megafp8/doctor/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)

    def step(self, name: str, work: Callable[[], Any]) -> list[Any]:
        """On rank 0 every rank's result of `work`, which must suit JSON. Elsewhere nothing."""
        # Half as long again as the work may take, since a peer that is stuck says so only when its time is up.
        deadline = time.monotonic() + 1.5 * self._seconds
        store = dist.PrefixStore(name, self._store)
        try:
            line = json.dumps([self.rank, self._attempt(work)]) + "\n"
            store.append("answers", line)  # type: ignore[attr-defined]  # PyTorch's stubs leave it out.
            is_last = store.add("count", 1) == self.size
            unpublished = is_last or not self._await(lambda: store.check(["outcome"]), deadline)
            if unpublished and store.add("publishers", 1) == 1:
                store.set("outcome", json.dumps(_outcome(_answers(store), self.size)))
            outcome = Outcome(*json.loads(store.get("outcome")))
            answers = _answers(store) if self.rank == 0 else {}
        except dist.DistError:
            raise Absent(f"While {name}: rank {self.rank} lost the store on rank 0's host.", speaks=True) from None
        self._present = outcome.present
        if outcome.troubles:
            message = f"While {name}: {outcome.troubles}."
            raise Absent(message, speaks=self.rank == outcome.speaker, status=outcome.status)
        return [answers[rank].result for rank in sorted(answers)]

    def leave(self, speaks: bool, failures: int = 0) -> int:
        """Wait for the rank that reports, since a launcher ends all ranks when one fails. Returns its `failures`."""
        deadline = time.monotonic() + self._seconds
        with contextlib.suppress(dist.DistError):
            if speaks:
                self._store.set("reported", str(failures))
            if self._await(lambda: self._store.check(["reported"]), deadline):
                failures = int(self._store.get("reported"))
            self._store.add("left", 1)
            if self.rank == 0:  # It may be serving the store.
                self._await(lambda: self._store.add("left", 0) >= self._present, deadline)
        return failures

    def _attempt(self, work: Callable[[], Any]) -> Answer:
        future = self._thread.submit(work)
        if not wait([future], timeout=self._seconds).done:
            return Answer(trouble=f"still waited after {self._seconds:g} s")
        error = future.exception()
        if isinstance(error, UserError):
            return Answer(trouble=f"stopped: {error}", by_mistake=True)
        if error:
            return Answer(trouble=f"met {type(error).__name__}: {error}".splitlines()[0])
        return Answer(result=future.result())

    def _await(self, holds: Callable[[], bool], deadline: float) -> bool:
        """The pauses stay short beside the time for a step, which a rank that wakes late takes from its peers."""
        pause = FIRST_POLL_SECONDS
        while not holds():
            if time.monotonic() > deadline:
                return False
            time.sleep(pause)
            pause = min(2 * pause, LONGEST_POLL_SECONDS, self._seconds / 10)
        return True


def _answers(store: dist.Store) -> dict[int, Answer]:
    return {rank: Answer(*fields) for rank, fields in map(json.loads, store.get("answers").splitlines())}


def _outcome(answers: dict[int, Answer], size: int) -> Outcome:
    troubles = ([answers[rank].trouble if rank in answers else "did not answer"] for rank in range(size))
    groups = [(trouble, ranks) for trouble, ranks in by_ranks(troubles).items() if trouble]
    # The peers of a rank that has died each meet an error of their own. They must not crowd it out of the list.
    groups.sort(key=lambda group: group[0].startswith("met "))
    text = listed([f"{ranks_text(ranks)} {trouble}" for trouble, ranks in groups], separator="; ")
    status = 2 if any(answer.by_mistake for answer in answers.values()) else 1
    return Outcome(present=len(answers), speaker=min(answers), troubles=text.rstrip("."), status=status)


def by_ranks(values: Iterable[Iterable[Any]]) -> dict[Any, list[int]]:
    """From each rank's values, every distinct value with the ranks that have it."""
    holders: dict[Any, list[int]] = {}
    for rank, own in enumerate(values):
        for value in dict.fromkeys(own):
            holders.setdefault(value, []).append(rank)
    return holders

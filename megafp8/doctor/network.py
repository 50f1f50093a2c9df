"""Test and time the collectives, and name the ranks that do not take part."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megafp8.console import size_text
from megafp8.doctor.health import Finding
from megafp8.errors import UserError
from megafp8.parallel import Grid, Group

REPEATS = 5
POLL_SECONDS = 0.02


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


class RollCall:
    """Steps that all ranks take, each followed by a count through the launcher's store.

    The store needs no process group, and a step runs on another thread. So a rank that is stuck in a collective still
    answers, and the one that holds it up does not.
    """

    def __init__(self, rank: int, size: int, seconds: float) -> None:
        self.rank = rank
        self.size = size
        self._seconds = seconds
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._present = [rank]  # The ranks that answered in the last step.
        if not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT", "").isdigit()):
            raise UserError("WORLD_SIZE is set, but MASTER_ADDR and MASTER_PORT are not. Launch with torchrun.")
        host = os.environ["MASTER_ADDR"]
        port = int(os.environ["MASTER_PORT"])
        serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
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
        """Every rank's result of `work`, which must suit JSON."""
        # Half as long again as the work may take, since a peer that is stuck says so only when its time is up.
        deadline = time.monotonic() + 1.5 * self._seconds
        keys = [f"{name}/{rank}" for rank in range(self.size)]
        try:
            self._store.set(keys[self.rank], json.dumps(self._attempt(work)))
            everyone = self._await(keys, deadline)
            self._present = [rank for rank, key in enumerate(keys) if everyone or self._store.check([key])]
            answers = {rank: Answer(*json.loads(self._store.get(keys[rank]))) for rank in self._present}
        except dist.DistError:
            raise Absent(f"While {name}: rank {self.rank} lost the store on rank 0's host.", speaks=True) from None
        troubles = [answers[rank].trouble if rank in answers else "did not answer" for rank in range(self.size)]
        if any(troubles):
            parts = [f"{ranks} {trouble}" for trouble, ranks in by_ranks([each] for each in troubles) if trouble]
            status = 2 if any(answer.by_mistake for answer in answers.values()) else 1
            message = f"While {name}: {'; '.join(parts).rstrip('.')}."
            raise Absent(message, speaks=self.rank == self._present[0], status=status)
        return [answer.result for answer in answers.values()]

    def leave(self, speaks: bool) -> None:
        """Wait for the rank that reports, since a launcher ends all ranks when the first one fails."""
        deadline = time.monotonic() + self._seconds
        with contextlib.suppress(dist.DistError):
            if speaks:
                self._store.set("reported", "")
            self._await(["reported"], deadline)
            self._store.set(f"left/{self.rank}", "")
            if self.rank == 0:  # It may be serving the store.
                self._await([f"left/{rank}" for rank in self._present], deadline)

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

    def _await(self, keys: list[str], deadline: float) -> bool:
        while not self._store.check(keys):
            if time.monotonic() > deadline:
                return False
            time.sleep(POLL_SECONDS)
        return True


def by_ranks(values: Iterable[Iterable[Any]]) -> list[tuple[Any, str]]:
    """From each rank's values, every distinct value with the ranks that have it, as in "ranks 0-3, 6"."""
    holders: dict[Any, list[int]] = {}
    for rank, own in enumerate(values):
        for value in dict.fromkeys(own):
            holders.setdefault(value, []).append(rank)
    return [(value, ranks_text(ranks)) for value, ranks in holders.items()]


def ranks_text(ranks: Iterable[int]) -> str:
    """Name ascending ranks, with a range for each stretch of consecutive ones."""
    stretches: list[list[int]] = []
    for rank in ranks:
        if stretches and stretches[-1][-1] == rank - 1:
            stretches[-1].append(rank)
        else:
            stretches.append([rank])
    text = ", ".join(f"{each[0]}-{each[-1]}" if len(each) > 1 else str(each[0]) for each in stretches)
    return f"rank {text}" if text.isdigit() else f"ranks {text}"


class _Collective(NamedTuple):
    run: Callable[[Tensor], Tensor]
    expected: Callable[[], Tensor]  # What this rank should receive.


def collectives(grid: Grid, device: torch.device, size_bytes: int) -> Iterator[tuple[str, Callable[[], list[Finding]]]]:
    """For each collective that training uses, its name and a trial that all ranks run together."""
    group = grid.world
    rank = group.rank
    size = group.size
    width = max(1, size_bytes // torch.float32.itemsize // size)

    def parts(owner: int) -> Tensor:
        """`[ranks, width]` of small whole numbers, which differ by owner, part and place, and sum exactly."""
        return ((torch.arange(size * width, device=device) % 251).view(size, width) + owner).float()

    def summed() -> Tensor:
        return parts(0) * size + size * (size - 1) // 2

    def row_of_each(row: int) -> Tensor:
        return parts(0)[row] + torch.arange(size, device=device).unsqueeze(1)

    tested = {
        "all_reduce": _Collective(run=lambda x: group.all_reduce(x).wait(), expected=summed),
        "reduce_scatter": _Collective(
            run=lambda x: group.reduce_scatter(x).wait(), expected=lambda: summed()[rank : rank + 1]
        ),
        "all_gather": _Collective(run=lambda x: group.all_gather(x[:1]).wait(), expected=lambda: row_of_each(0)),
        "all_to_all": _Collective(run=lambda x: group.all_to_all(x).wait(), expected=lambda: row_of_each(rank)),
        "send": _Collective(run=lambda x: _round_the_ring(group, x), expected=lambda: parts((rank - 1) % size)),
    }

    def trial(name: str) -> list[Finding]:
        return [_check_and_time(grid, name, tested[name], parts(rank))]

    for name in tested:
        yield name, partial(trial, name)


def _check_and_time(grid: Grid, name: str, collective: _Collective, x: Tensor) -> Finding:
    """A rank that gets wrong values still takes the timed turns, since the others would wait for it."""
    traffic = grid.world.traffic
    is_right = torch.equal(collective.run(x), collective.expected())  # Also the warm-up.
    grid.control.any(False)  # A barrier, so that all clocks start together.
    bytes_before = traffic.sent_bytes.total()
    began = time.perf_counter()
    for _ in range(REPEATS):
        result = collective.run(x)
    result.flatten()[0].item()  # Waits for the device.
    seconds = max(grid.control.gather(time.perf_counter() - began)) / REPEATS
    if not is_right:
        return Finding("network", f"{name} gave wrong values", failed=True)
    rate = (traffic.sent_bytes.total() - bytes_before) / REPEATS / seconds
    return Finding("network", f"{name} of {size_text(x.nbytes)}: {seconds * 1e3:.2f} ms, {size_text(rate)}/s a rank")


def _round_the_ring(group: Group, x: Tensor) -> Tensor:
    received = torch.empty_like(x)
    send_to_next = (True, (group.rank + 1) % group.size, x)
    receive_from_previous = (False, (group.rank - 1) % group.size, received)
    group.exchange([send_to_next, receive_from_previous]).wait()
    return received

"""Name a rank that is slower than its peers.

Collectives give every rank the same step time, so a rank is judged by the part that it does not spend waiting.
"""

import contextlib
import socket
import time
from collections.abc import Iterator, Sequence
from statistics import median, median_low
from typing import Any, NamedTuple

import torch

from megafp8.parallel import Grid

TIMED_EVERY, SAMPLES = 10, 5  # One step in ten is timed, and five of those are judged together.
SLOW = 1.25  # Times its peers' busy time, in every one of them.


class Busy(NamedTuple):
    rank: int
    host: str
    stage: int  # Ranks of one pipeline stage have the same work.
    seconds: list[float]


class Judgement(NamedTuple):
    warnings: list[str]  # One for each of the ranks that have newly become slow.
    extremes: str  # The line of --log-straggler.


class Stragglers:
    def __init__(self, grid: Grid, device: torch.device) -> None:
        self._grid = grid
        self._on_gpu = device.type == "cuda"
        self._steps: list[list[Any]] = []  # Each has marks at its start, around each wait, and at its end.
        self._named: set[int] = set()

    @contextlib.contextmanager
    def timed(self, iteration: int) -> Iterator[None]:
        if self._grid.world.size == 1 or iteration % TIMED_EVERY or len(self._steps) == SAMPLES:
            yield
            return
        marks = [self._now()]
        traffic = self._grid.world.traffic
        traffic.mark = lambda: marks.append(self._now())
        yield
        traffic.mark = None
        self._steps.append([*marks, self._now()])

    def judge(self, iteration: int) -> Judgement | None:
        """Rank 0 compares all ranks' times, once there are enough. That is a step late, so no event is waited for."""
        if len(self._steps) < SAMPLES or iteration % TIMED_EVERY == 0:
            return None
        seconds = [self._busy_seconds(marks) for marks in self._steps]
        self._steps = []
        grid = self._grid
        everyone = grid.control.gather_on_first(Busy(grid.world.rank, socket.gethostname(), grid.pp.rank, seconds))
        return grid.control.from_first(Judgement(self._newly_slow(everyone), extremes(everyone)) if everyone else None)

    def _newly_slow(self, everyone: Sequence[Busy]) -> list[str]:
        """A rank is named once, and again only if it recovered in between."""
        slow = slow_ranks(everyone)
        new = [rank for rank in slow if rank not in self._named]
        self._named = set(slow)
        other_cause = ""
        if self._grid.ep.size > 1:
            other_cause = ". Its experts may just get more tokens: see their loads in the metrics"
        return [
            f"rank {rank} (on {everyone[rank].host}) is slow: for {TIMED_EVERY * SAMPLES} steps it was busy "
            f"{slow[rank]:.1f} times as long as its peers{other_cause}"
            for rank in new
        ]

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)  # It is the stream that waits for NCCL, not the host.
        event.record()
        return event

    def _busy_seconds(self, marks: list[Any]) -> float:
        """The marks take turns to start and to end a stretch of work."""
        return sum(self._between(start, end) for start, end in zip(marks[::2], marks[1::2], strict=False))

    def _between(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end) / 1000 if self._on_gpu else end - start)


def slow_ranks(everyone: Sequence[Busy]) -> dict[int, float]:
    """How many times as busy as its stage each slow rank is. Where each stage has one rank, the bar is doubled."""
    stages: dict[int, list[Busy]] = {}
    for each in everyone:
        stages.setdefault(each.stage, []).append(each)
    if len(stages) < len(everyone):
        groups = list(stages.values())
        bar = SLOW
    else:
        groups = [list(everyone)]
        bar = 2 * SLOW
    slow = {}
    for peers in groups:
        # The lower median, so that of two ranks the faster sets the pace.
        by_step = zip(*(each.seconds for each in peers), strict=True)
        usual = [median_low(times) for times in by_step]
        for each in peers:
            ratios = [own / max(theirs, 1e-9) for own, theirs in zip(each.seconds, usual, strict=True)]
            if min(ratios) > bar:
                slow[each.rank] = median(ratios)
    return slow


def extremes(everyone: Sequence[Busy]) -> str:
    ordered = sorted(everyone, key=lambda each: median(each.seconds))
    least, most = (f"rank {each.rank} {1000 * median(each.seconds):.1f} ms" for each in (ordered[0], ordered[-1]))
    return f" busy time of a step: least {least} | most {most}"

"""How far a GPU has come through the collectives that its host has started.

Under NCCL the host only queues a collective, and the wait for it. It runs on until the GPU's queue is full, and then
blocks in whichever launch comes next. So where the host stands says nothing of a stall. Here it also queues an event
at each start, and on both sides of each wait. Nothing reads them until a rank is asked where it stands.
"""

from collections import Counter, deque
from typing import NamedTuple

import torch

MOST_MARKS = 4096  # Well over the thousand or so launches by which a host can be ahead.


class Position(NamedTuple):
    """Of a GPU that has work left."""

    waits: bool  # It stands in a wait for a collective, and not in a kernel of its own.
    unreached: Counter[str]  # By group, the collectives that the host has started and the GPU has not.


class _Mark(NamedTuple):
    event: torch.cuda.Event
    starts: str | None  # The group whose collective starts here.
    ends_wait: bool


class Trail:
    def __init__(self) -> None:
        self._marks: deque[_Mark] = deque()

    def mark(self, starts: str | None = None, ends_wait: bool = False) -> None:
        """Queue an event on the current stream."""
        event = self._marks.popleft().event if len(self._marks) == MOST_MARKS else torch.cuda.Event()
        event.record()
        self._marks.append(_Mark(event, starts, ends_wait))

    def position(self) -> Position | None:
        """None if the GPU has passed every mark. Another thread may ask, while the one that marks stands still."""
        ahead = [mark for mark in self._marks.copy() if not mark.event.query()]
        if not ahead:
            return None
        return Position(waits=ahead[0].ends_wait, unreached=Counter(mark.starts for mark in ahead if mark.starts))

"""Small messages among all ranks, by which they agree on a decision.

Every exchange walks one binomial tree: values are joined on their way up to rank 0, and the result comes back down.
So a rank talks to at most log2(ranks) others, and an answer takes twice that many hops. Gloo's own all-reduce and
all-gather go round a ring, one hop for each rank, and its gather connects rank 0 to everyone.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from megafp8.errors import UserError

T = TypeVar("T")


@dataclass(frozen=True)
class Control:
    """All ranks call each method together. The messages go over gloo, so they never wait for the device."""

    rank: int = 0
    size: int = 1
    handle: Any = None

    def from_first(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        if self.handle is None:
            return value
        if self.rank:
            value = self._receive(_parent(self.rank))
        for child in reversed(_children(self.rank, self.size)):  # The deepest branch first.
            self._send(value, child)
        return value

    def reduce(self, value: T, join: Callable[[T, T], T]) -> T:
        """All ranks' values joined in rank order, on every rank. `join` must be associative."""
        return self.from_first(self._towards_first(value, join))

    def any(self, flag: bool) -> bool:
        return self.reduce(bool(flag), operator.or_)

    def first(self, value: T | None) -> T | None:
        """The value of the lowest rank that has one."""
        return self.reduce(value, lambda lower, higher: higher if lower is None else lower)

    def same(self, value: object) -> bool:
        """Whether all ranks hold equal values."""
        return not self.any(value != self.from_first(value))

    def gather_on_first(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and nothing elsewhere."""
        values = self._towards_first([value], operator.add)
        return values if self.rank == 0 else []

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. Its bytes grow with the square of the ranks, unlike the others'."""
        return self.from_first(self.gather_on_first(value))

    @contextmanager
    def agreed(self) -> Iterator[None]:
        """If any rank meets a `UserError` in the block, all raise it at the end. The block holds no collective."""
        error = None
        try:
            yield
        except UserError as caught:
            error = caught
        if found := self.first(None if error is None else (type(error), str(error))):
            kind, message = found
            raise kind(message) from error

    def _towards_first(self, value: T, join: Callable[[T, T], T]) -> T:
        """The joined values of this rank's branch, which on rank 0 are everyone's."""
        if self.handle is None:
            return value
        for child in _children(self.rank, self.size):
            value = join(value, self._receive(child))
        if self.rank:
            self._send(value, _parent(self.rank))
        return value

    def _send(self, value: object, rank: int) -> None:
        dist.send_object_list([value], dst=rank, group=self.handle)

    def _receive(self, rank: int) -> Any:
        values: list[Any] = [None]
        dist.recv_object_list(values, src=rank, group=self.handle)
        return values[0]


def _parent(rank: int) -> int:
    """The rank without its lowest set bit."""
    return rank & (rank - 1)


def _children(rank: int, size: int) -> list[int]:
    """In ascending order. A rank's branch is a run of consecutive ranks, and its children's runs follow each other."""
    end = min(size, 2 * rank - _parent(rank)) if rank else size
    return [rank + (1 << bit) for bit in range((end - rank - 1).bit_length())]

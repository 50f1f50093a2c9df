"""Put whole passages into rows of one sample's length, with next to nothing left over.

Passages wait in their shuffled order. A row takes the first, and then the earliest ones whose lengths add up to exactly
the room that is left, or as near as they come. That is the subset-sum problem, solved with one Python integer as a set
of bits: bit n is set if some of the passages seen so far have n tokens together. Sorting by length would also pack
well, but would give each row passages of one kind.
"""

import array
import collections
import itertools
from typing import NamedTuple

import numpy as np

_LOOK_AHEAD = 256  # Passages that are tried for the rest of one row.
_CHUNK = 1 << 16


class Rows(NamedTuple):
    members: np.ndarray  # The passages' numbers, row after row.
    starts: np.ndarray  # Where each row starts among them, and where the last one stops.

    @property
    def size(self) -> int:
        return len(self.starts) - 1

    def row(self, index: int) -> list[int]:
        return self.members[self.starts[index] : self.starts[index + 1]].tolist()


def unpacked(numbers: np.ndarray) -> Rows:
    return Rows(numbers, np.arange(len(numbers) + 1, dtype=np.uint32))


def packed(numbers: np.ndarray, lengths: np.ndarray, capacity: int) -> Rows:
    """`lengths[i]` is that of the passage `numbers[i]`, from 1 to `capacity`."""
    chunks = (slice(start, start + _CHUNK) for start in range(0, len(numbers), _CHUNK))
    coming = itertools.chain.from_iterable(
        zip(numbers[chunk].tolist(), lengths[chunk].tolist(), strict=True) for chunk in chunks
    )
    waiting = collections.deque(itertools.islice(coming, _LOOK_AHEAD))
    members, starts = array.array("I"), array.array("I", [0])
    # With this much room left there are many ways to fill it, and the look-ahead holds more than enough.
    ample = min(capacity, 16 * int(lengths.mean())) if len(lengths) else 0
    while waiting:
        room = capacity
        while waiting and (room == capacity or room - waiting[0][1] >= ample):
            number, length = waiting.popleft()
            members.append(number)
            room -= length
            waiting.extend(itertools.islice(coming, 1))
        for place in _best_subset(waiting, room):
            members.append(waiting[place][0])
            del waiting[place]
            waiting.extend(itertools.islice(coming, 1))
        starts.append(len(members))
    return Rows(np.asarray(members), np.asarray(starts))


def _best_subset(waiting: collections.deque[tuple[int, int]], room: int) -> list[int]:
    """The places of the passages that fill most of `room`, the last place first."""
    within = (2 << room) - 1
    sums = [1]  # Before each passage is tried.
    for _, length in waiting:
        if sums[-1] >> room:
            break
        sums.append((sums[-1] | sums[-1] << length) & within)
    total, places = sums[-1].bit_length() - 1, []
    for place in reversed(range(len(sums) - 1)):
        if not sums[place] >> total & 1:  # The earlier ones do not reach it alone.
            places.append(place)
            total -= waiting[place][1]
    return places

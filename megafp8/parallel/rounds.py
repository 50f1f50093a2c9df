"""A gather and a reduce-scatter as a few rounds of transfers between pairs, so that products can run in between.

Every rank has one shard of the rows. In each round it sends to the ranks a few places after it, and hears from those as
many places before it, so all links are busy at once. A product needs only one shard, and no transfer for its own.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from megafp8.arithmetic import ceil_div
from megafp8.parallel.group import RECEIVE, SEND, Group

MOST_ROUNDS = 4  # Each costs a collective's latency, and more would hide little more.
# PyTorch reuses the memory of a transfer between pairs only once the GPU has finished it. So the host starts at most
# this many gathers and scatters ahead of the GPU, or each would take new memory. It is one layer's forward pass.
MOST_AHEAD = 4


@functools.cache
def rounds(ranks: int) -> list[range]:
    """The distances between the ranks that meet in each round. The last rounds are the shortest."""
    count = min(MOST_ROUNDS, ranks - 1)
    ends = [1 + ceil_div((ranks - 1) * index, count) for index in range(count + 1)]
    return [range(ends[index], ends[index + 1]) for index in range(count)]


class GatherInRounds:
    """Starts at once. `places[rank]` holds the tensors that make up a rank's shard; the other ranks' are filled."""

    def __init__(self, group: Group, places: Sequence[Sequence[Tensor]]) -> None:
        group.stay_within(MOST_AHEAD, places[0][0].device)
        self._own = group.rank
        self._rounds = []  # For each, the ranks that it hears from and its transfer.
        for distances in rounds(group.size):
            receivers = [(group.rank + distance) % group.size for distance in distances]
            senders = [(group.rank - distance) % group.size for distance in distances]
            sends = [(SEND, rank, tensor) for rank in receivers for tensor in places[group.rank]]
            receives = [(RECEIVE, rank, tensor) for rank in senders for tensor in places[rank]]
            self._rounds.append((senders, group.exchange([*sends, *receives])))

    def arrivals(self) -> Iterator[int]:
        """Each rank as soon as its shard is here, this one first. The gather is over when the last has been taken."""
        yield self._own
        for senders, transfer in self._rounds:
            transfer.wait()
            yield from senders


def scatter_in_rounds(group: Group, compute: Callable[[int, Tensor], None], received: Tensor) -> None:
    """Fill `received`, `[ranks, rows, columns]`, with every rank's term of this rank's shard of a sum.

    `compute(rank, out)` writes this rank's term of that rank's shard. The others' come first and are sent as they are
    ready, with the shortest round first, so that the links start early. This rank's own comes last.
    """
    group.stay_within(MOST_AHEAD, received.device)
    places = received.unbind()
    transfers = []
    for distances in reversed(rounds(group.size)):
        sends, receives = [], []
        for distance in distances:
            receiver = (group.rank + distance) % group.size
            sender = (group.rank - distance) % group.size
            term = received.new_empty(*received.shape[1:])
            compute(receiver, term)
            sends.append((SEND, receiver, term))
            receives.append((RECEIVE, sender, places[sender]))
        transfers.append(group.exchange([*sends, *receives]))
    compute(group.rank, places[group.rank])
    for transfer in transfers:
        transfer.wait()

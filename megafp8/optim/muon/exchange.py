"""Orthogonalise the matrices that lie in the gradients' buffers, each on one of all the ranks that have a part of it.

Tensor parallelism cuts a matrix into shares, sharding cuts each share into stretches, and every replica has all of
those. So a matrix goes to its owner within the owner's replica, in two hops: the stretches to the owner's place among
the shards, then the shares to its place among the tensor-parallel ranks. The result goes back the same way, and then to
the other replicas. The gradients' own groups carry all of it, so it needs no further communicator.

The matrices go in waves, which bound the buffers. Every rank allocates the same for a wave, so one plan holds for all.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from megafp8.optim.muon.matrices import Matrix, deal
from megafp8.optim.muon.newton_schulz import NewtonSchulz, Shape
from megafp8.optim.muon.rule import CHUNK
from megafp8.optim.offsets import cut
from megafp8.parallel import Group, HostLink, Sharing


class Owner(NamedTuple):
    """A rank, by its place in three groups."""

    replica: int
    shard: int
    tp: int


Owned = list[tuple[Owner, Matrix]]  # In the order of the owners.


def waves_of(matrices: Sequence[Matrix]) -> list["Wave"]:
    """All ranks of a pipeline stage make the same ones, and run them together."""
    by_ranks: dict[tuple[Sharing, Group], list[Matrix]] = defaultdict(list)
    for matrix in matrices:
        by_ranks[matrix.bucket.storage.sharing, matrix.tp].append(matrix)
    return [wave for ranks, alike in by_ranks.items() for wave in _waves(alike, *ranks)]


def _waves(matrices: list[Matrix], sharing: Sharing, tp: Group) -> Iterator["Wave"]:
    """Owners count through the tensor-parallel ranks last, so that a wave of few matrices is spread over the nodes."""
    shards, replicas = sharing.shards.size, sharing.replicas.size
    shapes, batches = [matrix.shape for matrix in matrices], [matrix.batch for matrix in matrices]
    for wave in deal(shapes, shards * replicas * tp.size, batches):
        owners = {Owner(at // shards % replicas, at % shards, at // (shards * replicas)): at for at in wave}
        yield Wave([(owner, matrices[index]) for owner in sorted(owners) for index in wave[owners[owner]]], sharing, tp)


class Wave:
    """Matrices that their owners orthogonalise at the same time."""

    def __init__(self, owned: Owned, sharing: Sharing, tp: Group) -> None:
        self._replicas, shards = sharing.replicas, sharing.shards
        self._stretches: dict[int, list[Tensor]] = defaultdict(list)  # Of this rank's gradients, by owning replica.
        for owner, matrix in owned:
            self._stretches[owner.replica] += _held_stretch(matrix, shards)
        in_replica = [(owner, matrix) for owner, matrix in owned if owner.replica == self._replicas.rank]
        in_shard = [(owner, matrix) for owner, matrix in in_replica if owner.shard == shards.rank]
        self._hops = []
        if in_replica and shards.size > 1:
            self._hops.append(_joining_stretches(in_replica, shards))
        if in_shard and tp.size > 1:
            self._hops.append(_joining_shares(in_shard, tp))
        own: Counter[Shape] = Counter()
        for owner, matrix in in_shard:
            if owner.tp == tp.rank:
                own[matrix.shape] += matrix.batch
        self._batches = [(count, *shape) for shape, count in own.items()]
        self._buffer_size, self._grams_size = _largest_needs(owned, shards, tp)

    def run(self, iteration: NewtonSchulz, link: HostLink) -> None:
        """Before and after each hop the matrices, or the parts of them, lie end to end in `data`."""
        data, spare = (link.room(self._buffer_size, iteration.dtype) for _ in range(2))
        grams = link.room(self._grams_size, iteration.dtype)
        for home, place in _end_to_end(self._stretches.get(self._replicas.rank, []), data):
            place.copy_(link.borrow(home, "update").wait())
        for hop in self._hops:
            hop.there(data, spare)
        start = 0
        for shape in self._batches:
            iteration(data[start : start + math.prod(shape)].view(shape), spare, grams)
            start += math.prod(shape)
        for hop in reversed(self._hops):
            hop.back(data, spare)
        for replica, stretches in self._stretches.items():
            if stretches:
                results = (data if replica == self._replicas.rank else spare)[: sum(map(len, stretches))]
                _store(self._replicas.broadcast(results, replica).wait(), stretches, link)


class Move(NamedTuple):
    """Boxes of one shape that arrive end to end, and their place among the joined elements."""

    shape: tuple[int, ...]
    start: int
    strides: tuple[int, ...]


class Hop(NamedTuple):
    """An all-to-all, and how to join what it brings."""

    group: Group
    sent: list[int]  # Elements, by rank.
    received: list[int]
    moves: list[Move]  # In the order of arrival.

    def there(self, data: Tensor, spare: Tensor) -> None:
        self.group.all_to_all_uneven(data, self.sent, spare, self.received).wait()
        for arrived, joined in self._pairs(spare, data):
            joined.copy_(arrived)

    def back(self, data: Tensor, spare: Tensor) -> None:
        for arrived, joined in self._pairs(spare, data):
            arrived.copy_(joined)
        self.group.all_to_all_uneven(spare, self.received, data, self.sent).wait()

    def _pairs(self, arrived: Tensor, joined: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        at = 0
        for shape, start, strides in self.moves:
            yield arrived[at : at + math.prod(shape)].view(shape), joined.as_strided(shape, strides, start)
            at += math.prod(shape)


def _joining_stretches(owned: Owned, shards: Group) -> Hop:
    sent, received = [0] * shards.size, [0] * shards.size
    moves: dict[int, list[Move]] = defaultdict(list)
    start = 0
    for owner, matrix in owned:
        lengths = np.diff(_edges(matrix, shards)).tolist()
        sent[owner.shard] += lengths[shards.rank]
        for source, length in enumerate(lengths if owner.shard == shards.rank else ()):
            if length:
                received[source] += length
                moves[source].append(Move((length,), start, (1,)))
                start += length
    return Hop(shards, sent, received, [move for source in sorted(moves) for move in moves[source]])


def _joining_shares(owned: Owned, tp: Group) -> Hop:
    """Ranks with the same share all send it, to one place, and so all get the result."""
    sent = [0] * tp.size
    for owner, matrix in owned:
        sent[owner.tp] += matrix.share_size
    pieces = [piece for owner, matrix in owned if owner.tp == tp.rank for piece in matrix.pieces]
    kinds = [(piece.box.size, piece.shape, piece.replicas.size) for piece in pieces]
    neighbours = [(len(list(alike)), *kind) for kind, alike in itertools.groupby(kinds)]
    moves = []
    for source in range(tp.size):
        start = 0
        for count, (rows, columns), (height, width), copies in neighbours:
            assert tp.size // copies * rows * columns == height * width, "the shares are not even"
            between_shares = columns if columns < width else rows * width
            strides = height * width, width, 1
            moves.append(Move((count, rows, columns), start + source // copies * between_shares, strides))
            start += count * height * width
    return Hop(tp, sent, [sent[tp.rank]] * tp.size, moves)


def _edges(matrix: Matrix, shards: Group) -> np.ndarray:
    """Shard `s` holds the bucket's elements from `edges[s]` to `edges[s + 1]` of this share."""
    return np.clip(np.arange(shards.size + 1) * matrix.bucket.offsets.held_size, matrix.span.start, matrix.span.stop)


def _held_stretch(matrix: Matrix, shards: Group) -> list[Tensor]:
    """This rank's, in chunks. Each is a view of the gradients at home, which is the device or the host."""
    start, stop = _edges(matrix, shards)[shards.rank : shards.rank + 2].tolist()
    return [matrix.bucket.held.grads[matrix.bucket.offsets.in_held(span)] for span in cut(slice(start, stop), CHUNK)]


def _largest_needs(owned: Owned, shards: Group, tp: Group) -> tuple[int, int]:
    """Of any rank, in elements: for the matrices or their parts, and for the Gram matrices of one batch."""
    sent: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(shards.size, np.int64))
    received: Counter[Owner] = Counter()
    grams: Counter[object] = Counter()
    for owner, matrix in owned:
        sent[owner.replica] += np.diff(_edges(matrix, shards))
        received[owner] += tp.size * matrix.share_size
        grams[owner, matrix.shape] += 2 * matrix.batch * min(matrix.shape) ** 2
    return max(*received.values(), *(int(each.max()) for each in sent.values())), max(grams.values())


def _end_to_end(stretches: list[Tensor], buffer: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each stretch, with its place in the buffer."""
    start = 0
    for stretch in stretches:
        yield stretch, buffer[start : start + len(stretch)]
        start += len(stretch)


def _store(results: Tensor, stretches: list[Tensor], link: HostLink) -> None:
    for home, result in _end_to_end(stretches, results):
        if link.holds(home):  # A copy to the host that changed the type would convert on the CPU.
            link.give_back(result.to(home.dtype), home, "update").wait()
        else:
            home.copy_(result)

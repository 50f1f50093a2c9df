"""Where a bucket's parameters lie in its flat buffers, and which stretch of those is this rank's."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from torch import Tensor

from megafp8.arithmetic import round_up
from megafp8.kernels import GROUP
from megafp8.model import Parameter
from megafp8.parallel import Piece, Sharing

Key = TypeVar("Key")


class Run(NamedTuple):
    """Some of one parameter's elements, in whole groups of 128."""

    parameter: Parameter
    offset: int  # Of the first, in the parameter.
    span: slice  # In the bucket.


class Offsets:
    """Parameters and shards start at multiples of 128, so moment groups depend on neither DP nor the bucket size.

    All spans count from the bucket's start. This rank has state for `held`, as have its replicas. Of that, `own` is the
    part that it alone speaks for, in a norm or a checkpoint.
    """

    def __init__(self, parameters: Sequence[Parameter], sharing: Sharing) -> None:
        self.parameters = parameters
        *self._starts, used = itertools.accumulate((round_up(p.numel, GROUP) for p in parameters), initial=0)
        self.size = round_up(used, GROUP * sharing.shards.size * sharing.replicas.size)
        self.held = sharing.shards.share(self.size)
        self.held_size = self.held.stop - self.held.start
        own = sharing.replicas.share(self.held_size)
        self.own = slice(self.held.start + own.start, self.held.start + own.stop)
        ends = [start + parameter.numel for parameter, start in zip(parameters, self._starts, strict=True)]
        gaps = zip(ends, [*self._starts[1:], self.size], strict=True)
        self.padding = [slice(start, stop) for start, stop in gaps if start < stop]

    def views(self, whole: Tensor) -> Iterator[tuple[Parameter, Tensor]]:
        """Each parameter's part of a whole buffer, in its shape."""
        for parameter, start in zip(self.parameters, self._starts, strict=True):
            yield parameter, whole[start : start + parameter.numel].view(parameter.shape)

    def in_held(self, span: slice) -> slice:
        """The same elements in a buffer that has only the held ones."""
        return relative(span, self.held)

    def runs(self, span: slice, longest: int | None = None) -> Iterator[Run]:
        """Cover the parameters within `span`."""
        for parameter, start in zip(self.parameters, self._starts, strict=True):
            if part := _overlap(span, slice(start, start + round_up(parameter.numel, GROUP))):
                for piece in cut(part, longest or part.stop):
                    yield Run(parameter, piece.start - start, piece)

    def stretches(self, key: Callable[[Parameter, Piece], Key | None], span: slice) -> list[tuple[Key, slice]]:
        """The longest stretches of pieces with one key other than None, cut to `span`. Padding inside them is zero."""
        keyed = [
            (key(parameter, piece), start + piece.span.start, start + piece.span.stop)
            for parameter, start in zip(self.parameters, self._starts, strict=True)
            for piece in parameter.pieces
        ]
        found = []
        for value, members in itertools.groupby(keyed, key=lambda item: item[0]):
            _, starts, stops = zip(*members, strict=True)
            if value is not None and (part := _overlap(span, slice(starts[0], stops[-1]))):
                found.append((value, part))
        return found

    @functools.cached_property
    def counted(self) -> list[slice]:
        """The held elements that no other rank of the job also counts, in a buffer that has only the held ones."""
        return [self.in_held(span) for _, span in self.stretches(owns, self.own)]


def owns(parameter: Parameter, piece: Piece) -> bool | None:
    """True on the one tensor- and pipeline-parallel rank that speaks for a piece."""
    return (piece.replicas.rank == 0 and parameter.tied.rank == 0) or None


def owned_spans(parameter: Parameter, offset: int, count: int) -> Iterator[slice]:
    """The longest stretches that `owns` is true of, in a buffer of the `count` elements from `offset` on."""
    within = parameter.pieces_within(offset, count)
    for is_owned, alike in itertools.groupby(within, key=functools.partial(owns, parameter)):
        if is_owned:
            pieces = list(alike)
            yield slice(max(0, pieces[0].span.start - offset), min(count, pieces[-1].span.stop - offset))


def relative(span: slice, within: slice) -> slice:
    return slice(span.start - within.start, span.stop - within.start)


def cut(span: slice, longest: int) -> list[slice]:
    return [slice(low, min(span.stop, low + longest)) for low in range(span.start, span.stop, longest)]


def _overlap(a: slice, b: slice) -> slice | None:
    start, stop = max(a.start, b.start), min(a.stop, b.stop)
    return slice(start, stop) if start < stop else None

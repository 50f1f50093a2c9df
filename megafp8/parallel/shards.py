"""Which part of a logical tensor a rank holds. A logical tensor is whole and unpadded, whatever the layout."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from megafp8.parallel.group import SOLO, Group


class Box(NamedTuple):
    """A rectangular part of a tensor."""

    start: tuple[int, ...]
    size: tuple[int, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.size)

    @property
    def stop(self) -> tuple[int, ...]:
        return tuple(start + size for start, size in zip(self.start, self.size, strict=True))

    def overlap(self, other: "Box") -> "Box | None":
        start, stop = tuple(map(max, self.start, other.start)), tuple(map(min, self.stop, other.stop))
        size = tuple(high - low for low, high in zip(start, stop, strict=True))
        return Box(start, size) if all(length > 0 for length in size) else None

    def slices(self, within: "Box | None" = None) -> tuple[slice, ...]:
        """Index this box in the whole tensor, or in a tensor that holds just `within`."""
        origin = within.start if within else (0,) * len(self.start)
        return tuple(slice(low - at, high - at) for low, high, at in zip(self.start, self.stop, origin, strict=True))


@dataclass(frozen=True)
class Piece:
    """A box of a logical tensor, held in consecutive rows of a local parameter."""

    name: str
    shape: tuple[int, ...]  # Of the logical tensor.
    box: Box
    offset: int = 0  # Of the box's first element, in the flattened local parameter.
    replicas: Group = SOLO  # The tensor-parallel ranks that hold this same box.
    partial: bool = False  # Whether each of those sees only a share of the gradient, so that they must sum it.

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + self.box.numel)

    def views(self, flat: Tensor, offset: int) -> Iterator[tuple[Box, Tensor]]:
        """The boxes of this piece that `flat` holds, with views of them. `flat` starts at `offset` in the parameter.

        Each is the largest box that starts where the last one ended. In a matrix that makes at most three: the end of
        a row, whole rows, and the start of a row.
        """
        at = max(offset - self.offset, 0)
        stop = min(offset + flat.numel() - self.offset, self.box.numel)
        while at < stop:
            box = self._largest_box(at, stop - at)
            yield box, flat[self.offset + at - offset :][: box.numel].view(box.size)
            at += box.numel

    def _largest_box(self, at: int, most: int) -> Box:
        """It starts at element `at` of this piece, and has at most `most` consecutive elements."""
        size = self.box.size
        strides = [math.prod(size[axis + 1 :]) for axis in range(len(size))]
        index = [at // stride % length for stride, length in zip(strides, size, strict=True)]
        axis = next(axis for axis, stride in enumerate(strides) if at % stride == 0 and stride <= most)
        count = min(most // strides[axis], size[axis] - index[axis])
        start = tuple(first + steps for first, steps in zip(self.box.start, index, strict=True))
        return Box(start, (*(1 for _ in range(axis)), count, *size[axis + 1 :]))

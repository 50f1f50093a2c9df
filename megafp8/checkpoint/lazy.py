"""Tensors that stay in their files, and ways to rearrange them before any box is read."""

import functools
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from megafp8.arithmetic import ceil_div
from megafp8.parallel import Box

# Elements. Saving, loading and converting hold a few such chunks at a time, whatever the model's size.
CHUNK = 1 << 20
_BLOCK_BYTES = 4 * CHUNK
_spare_blocks: deque[np.ndarray] = deque(maxlen=6)

Read = Callable[[Box], Tensor]


def new_chunk(size: Sequence[int], dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
    """As `torch.empty`, in recycled memory. Left to `malloc`, thousands of chunks fragment the heap, and it grows."""
    count = math.prod(size) * dtype.itemsize
    on_cpu = device is None or device.type == "cpu"
    suits_a_block = _BLOCK_BYTES // 64 <= count <= _BLOCK_BYTES
    if not (on_cpu and suits_a_block):
        return torch.empty(size, dtype=dtype, device=device)
    try:
        block = _spare_blocks.pop()
    except IndexError:
        block = np.empty(_BLOCK_BYTES, np.uint8)
    part = block[:count]
    weakref.finalize(part, _spare_blocks.append, block)  # Once no tensor or view holds it.
    return torch.from_numpy(part).view(dtype).view(size)


def cached_spans(flat: Tensor) -> list[slice]:
    """Parts of a chunk whose temporaries stay in a CPU's cache. A GPU takes the chunk whole."""
    step = 1 << 16 if flat.is_cpu else len(flat)
    return [slice(at, at + step) for at in range(0, len(flat), step)]


@dataclass(frozen=True)
class Lazy:
    """`read` gives a box on the CPU, with any strides. The caller only reads it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Read
    checksummed: bool = True


def assemble(box: Box, tiles: Iterable[tuple[Box, Read]]) -> Tensor:
    """A box from the tiles that cover it. Each tile is read in its own coordinates.

    If one tile holds the whole box, its values are returned without a copy.
    """
    out = None
    covered = 0
    for place, read in tiles:
        common = place.overlap(box)
        if common is None:
            continue
        start_in_tile = tuple(part.start for part in common.slices(place))
        values = read(Box(start_in_tile, common.size))
        if common == box:
            return values
        if out is None:
            out = new_chunk(box.size, values.dtype)
        out[common.slices(box)] = values
        covered += common.numel
    assert out is not None and covered == box.numel, f"the tiles do not cover {box}"
    return out


def concatenated(parts: Sequence[Lazy], axis: int) -> Lazy:
    """As `torch.cat`."""
    first = parts[0]
    origin = Box.whole(first.shape).start
    tiles = []
    length = 0
    for part in parts:
        tiles.append((Box(_with(origin, axis, length), part.shape), part.read))
        length += part.shape[axis]
    return replace(first, shape=_with(first.shape, axis, length), read=lambda box: assemble(box, tiles))


def stripes(source: Lazy, first: int, rows: int, period: int) -> Lazy:
    """`rows` rows from row `first` on, and as many again in each later `period` of rows.

    This takes one part out of a fused matrix: from rows Q Q K V Q Q K V, the keys are `first=2, rows=1, period=4`.
    """
    stripe = Box.whole(_with(source.shape, 0, rows))

    def read_stripe(index: int, box: Box) -> Tensor:
        row = first + index * period + box.start[0]
        return source.read(Box(_with(box.start, 0, row), box.size))

    def read(box: Box) -> Tensor:
        tiles = []
        for index in range(box.start[0] // rows, ceil_div(box.stop[0], rows)):
            place = Box(_with(stripe.start, 0, index * rows), stripe.size)
            tiles.append((place, functools.partial(read_stripe, index)))
        return assemble(box, tiles)

    return replace(source, shape=_with(source.shape, 0, source.shape[0] // period * rows), read=read)


def interleaved(parts: Sequence[Lazy], rows: Sequence[int]) -> Lazy:
    """The reverse of `stripes`: as many `rows` of each part in turn, until all are used."""
    period = sum(rows)
    turns = parts[0].shape[0] // rows[0]

    def read(box: Box) -> Tensor:
        tiles = []
        for turn in range(box.start[0] // period, ceil_div(box.stop[0], period)):
            row = turn * period
            for part, count in zip(parts, rows, strict=True):
                stripe = stripes(part, first=turn * count, rows=count, period=part.shape[0])
                tiles.append((Box(_with(Box.whole(part.shape).start, 0, row), stripe.shape), stripe.read))
                row += count
        return assemble(box, tiles)

    return replace(parts[0], shape=_with(parts[0].shape, 0, turns * period), read=read)


def unflattened(flat: Lazy, first: int, shape: tuple[int, ...]) -> Lazy:
    """The vector or matrix that lies in `flat` by rows, from element `first` on."""
    width = math.prod(shape[1:])

    def read(box: Box) -> Tensor:
        rows = flat.read(Box((first + box.start[0] * width,), (box.size[0] * width,)))
        return rows.reshape(box.size[0], *shape[1:])[:, *box.slices()[1:]]

    return replace(flat, shape=shape, read=read)


def transposed(source: Lazy) -> Lazy:
    """A vector stays as it is."""

    def read(box: Box) -> Tensor:
        return source.read(Box(box.start[::-1], box.size[::-1])).t()

    return replace(source, shape=source.shape[::-1], read=read)


def row_chunks(shape: tuple[int, ...], chunks: int = 1) -> list[Box]:
    """Cover a tensor, in the order of its elements, with whole rows of about so many `chunks` at a time."""
    whole = Box.whole(shape)
    rows_per_chunk = max(1, chunks * CHUNK * shape[0] // whole.numel)
    boxes = []
    for first in range(0, shape[0], rows_per_chunk):
        rows = min(rows_per_chunk, shape[0] - first)
        boxes.append(Box(_with(whole.start, 0, first), _with(shape, 0, rows)))
    return boxes


def _with(values: tuple[int, ...], axis: int, value: int) -> tuple[int, ...]:
    """`values`, with the one at `axis` replaced."""
    return (*values[:axis], value, *values[axis + 1 :])

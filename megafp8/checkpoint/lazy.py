"""Tensors that stay in their files, and ways to rearrange them before any box is read."""

import itertools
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
    if (device and device.type != "cpu") or not _BLOCK_BYTES // 64 <= count <= _BLOCK_BYTES:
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
    """A box from the tiles that cover it. Each tile is read in its own coordinates."""
    out, covered = None, 0
    for place, read in tiles:
        if common := place.overlap(box):
            values = read(Box(tuple(part.start for part in common.slices(place)), common.size))
            if common == box:
                return values
            out = new_chunk(box.size, values.dtype) if out is None else out
            out[common.slices(box)] = values
            covered += common.numel
    assert out is not None and covered == box.numel, f"the tiles do not cover {box}"
    return out


def concatenated(parts: Sequence[Lazy], axis: int) -> Lazy:
    """As `torch.cat`."""
    first = parts[0]
    *starts, length = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    origin = (0,) * len(first.shape)
    tiles = [(Box(_with(origin, axis, at), part.shape), part.read) for at, part in zip(starts, parts, strict=True)]
    return Lazy(_with(first.shape, axis, length), first.dtype, lambda box: assemble(box, tiles), first.checksummed)


def stripes(source: Lazy, first: int, run: int, period: int) -> Lazy:
    """`run` rows from row `first` on, and as many again in each later `period` of rows."""

    def stripe(index: int) -> tuple[Box, Read]:
        shift, rest = first + index * period, source.shape[1:]
        place = Box((index * run, *(0 for _ in rest)), (run, *rest))
        return place, lambda box: source.read(Box(_with(box.start, 0, shift + box.start[0]), box.size))

    def read(box: Box) -> Tensor:
        return assemble(box, map(stripe, range(box.start[0] // run, ceil_div(box.stop[0], run))))

    return replace(source, shape=_with(source.shape, 0, source.shape[0] // period * run), read=read)


def transposed(source: Lazy) -> Lazy:
    """A vector stays as it is."""
    return replace(
        source, shape=source.shape[::-1], read=lambda box: source.read(Box(box.start[::-1], box.size[::-1])).t()
    )


def row_chunks(shape: tuple[int, ...]) -> list[Box]:
    """Cover a tensor, in the order of its elements, with whole rows of about a chunk at a time."""
    whole = Box.whole(shape)
    step = max(1, CHUNK * shape[0] // whole.numel)
    return [
        Box(_with(whole.start, 0, at), _with(shape, 0, min(step, shape[0] - at))) for at in range(0, shape[0], step)
    ]


def _with(values: tuple[int, ...], axis: int, value: int) -> tuple[int, ...]:
    return (*values[:axis], value, *values[axis + 1 :])

"""Read any box of a tensor from the stretch of a foreign file that holds it, in memory no larger than its rows."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from megafp8.checkpoint.lazy import CHUNK, Lazy, new_chunk
from megafp8.checkpoint.reading import crc32, raw_bytes, read_runs
from megafp8.errors import DamagedCheckpoint
from megafp8.parallel import Box


@dataclass
class Extent:
    """`size` bytes from `offset` on. If they have a checksum, the first read of any box checks them all."""

    path: Path
    offset: int
    size: int
    crc32: int | None = None
    _checked: bool = False
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def tensor(
        self, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int] | None = None, first: int = 0
    ) -> Lazy:
        """A strided view from element `first` on, contiguous by default. A box may span only the last two axes."""
        steps = tuple(strides or (math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

        def element(index: Sequence[int]) -> int:
            return first + sum(at * step for at, step in zip(index, steps, strict=True))

        if min(first, *shape, *steps, 0) < 0:
            raise ValueError("a tensor has a negative size or offset")
        last = element([length - 1 for length in shape])
        if math.prod(shape) and (last + 1) * dtype.itemsize > self.size:
            raise ValueError("a tensor is larger than its storage")

        def read(box: Box) -> Tensor:
            self._check()
            matrix = self._read_matrix(dtype, element(box.start), _last_two(box.size), _last_two(steps))
            return matrix.reshape(box.size)

        return Lazy(tuple(shape), dtype, read, checksummed=self.crc32 is not None)

    def _check(self) -> None:
        with self._lock:
            if self.crc32 is None or self._checked:
                return
            checksum = 0
            buffer = memoryview(bytearray(min(self.size, CHUNK)))
            for at in range(0, self.size, CHUNK):
                part = buffer[: self.size - at]
                read_runs(self.path, [(self.offset + at, part)])
                checksum = crc32(part, checksum)
            if checksum != self.crc32:
                raise DamagedCheckpoint(f"{self.path} is altered: a tensor in it fails its checksum.")
            self._checked = True

    def _read_matrix(self, dtype: torch.dtype, first: int, size: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
        """Each row is one run of bytes, from its first element to its last, and rows that touch are read as one.

        A matrix that is stored by columns is read as its transpose.
        """
        rows, columns = size
        row_stride, column_stride = strides
        if row_stride < column_stride:
            return self._read_matrix(dtype, first, size[::-1], strides[::-1]).T
        row_span = (columns - 1) * column_stride + 1
        out = new_chunk((rows, row_span), dtype)
        data = raw_bytes(out)
        start = self.offset + first * dtype.itemsize
        if row_stride == row_span:
            read_runs(self.path, [(start, data)])
        else:
            width = row_span * dtype.itemsize
            pitch = row_stride * dtype.itemsize
            read_runs(self.path, ((start + row * pitch, data[row * width : (row + 1) * width]) for row in range(rows)))
        return out.as_strided(size, (row_span, column_stride))


def _last_two(values: tuple[int, ...]) -> tuple[int, ...]:
    """Of sizes or strides. A vector counts as one row, and a scalar as one element."""
    return (1, 1, *values)[-2:]

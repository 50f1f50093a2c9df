"""Read checked bytes from a checkpoint's files. Whatever goes wrong names the file."""

import json
import math
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megafp8.checkpoint.lazy import CHUNK, Lazy, new_chunk
from megafp8.errors import DamagedCheckpoint, UserError
from megafp8.parallel import Box

try:
    from zlib_ng.zlib_ng import crc32
except ImportError:  # In a checkout that was never installed. The checksums are the same, but several times slower.
    from zlib import crc32


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Blame `path` for any failure in the block. Parsers raise nearly every kind of exception on bad bytes."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except FileNotFoundError:
        raise DamagedCheckpoint(f"{path} is missing.") from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise UserError(f"Cannot read {path}: {error.strerror}. Check its permissions and its disk.") from None
        with parsing(path), open(path, "rb") as file:
            if file.read(64).startswith(b"version https://git-lfs"):
                raise UserError(f"{path} is only a Git LFS pointer. Run `git lfs pull` in its folder.") from None
        raise DamagedCheckpoint(f"{path} is cut short or altered ({error or type(error).__name__}).") from None


def read_json(path: Path) -> dict[str, Any]:
    with parsing(path):
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it holds no JSON object")
    return content


def raw_bytes(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor."""
    return tensor.view(-1).view(torch.uint8).numpy().data


def read_runs(path: Path, runs: Iterable[tuple[int, memoryview]]) -> None:
    """Fill each buffer from its offset. A mapping would count the whole file as this process's memory."""
    with parsing(path), open(path, "rb", buffering=0) as file:
        for offset, buffer in runs:
            while len(buffer):
                count = os.preadv(file.fileno(), [buffer], offset)
                if not count:
                    raise EOFError(f"it ends before byte {offset:,}")
                offset, buffer = offset + count, buffer[count:]


@dataclass
class Extent:
    """A stretch of a foreign file that holds tensor data."""

    path: Path
    offset: int
    size: int
    crc32: int | None = None
    _checked: bool = False
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def check(self) -> None:
        with self._lock:
            if self.crc32 is None or self._checked:
                return
            checksum, buffer = 0, memoryview(bytearray(min(self.size, CHUNK)))
            for at in range(0, self.size, CHUNK):
                read_runs(self.path, [(self.offset + at, buffer[: self.size - at])])
                checksum = crc32(buffer[: self.size - at], checksum)
            if checksum != self.crc32:
                raise DamagedCheckpoint(f"{self.path} is altered: a tensor in it fails its checksum.")
            self._checked = True

    def tensor(
        self, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int] | None = None, first: int = 0
    ) -> Lazy:
        """A strided view of the record from element `first` on. A box may span only the last two axes."""
        steps = tuple(strides or (math.prod(shape[axis + 1 :]) for axis in range(len(shape))))
        last = first + sum((length - 1) * step for length, step in zip(shape, steps, strict=True))
        if math.prod(shape) and (last + 1) * dtype.itemsize > self.size:
            raise ValueError("a tensor is larger than its storage")

        def read(box: Box) -> Tensor:
            self.check()
            at = first + sum(start * step for start, step in zip(box.start, steps, strict=True))
            return self._matrix(dtype, at, (1, 1, *box.size)[-2:], (1, 1, *steps)[-2:]).reshape(box.size)

        return Lazy(tuple(shape), dtype, read, self.crc32 is not None)

    def _matrix(self, dtype: torch.dtype, first: int, size: tuple[int, ...], steps: tuple[int, ...]) -> Tensor:
        (rows, columns), (down, across) = size, steps
        if down < across:
            return self._matrix(dtype, first, size[::-1], steps[::-1]).T
        out = new_chunk((rows, (columns - 1) * across + 1), dtype)
        data, start, width = raw_bytes(out), self.offset + first * dtype.itemsize, out[0].nbytes
        if down == out.shape[1]:
            read_runs(self.path, [(start, data)])
        else:
            pitch = down * dtype.itemsize
            read_runs(self.path, ((start + row * pitch, data[row * width : (row + 1) * width]) for row in range(rows)))
        return out.as_strided(size, (out.shape[1], across))

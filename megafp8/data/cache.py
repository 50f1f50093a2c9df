"""An optional folder of sample indices. One process builds an entry, and the rest map it and so share its memory."""

import contextlib
import hashlib
import json
import mmap
import os
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np

from megafp8.arithmetic import round_up
from megafp8.data.held_file import HeldFile
from megafp8.errors import UserError
from megafp8.files import staged

_VERSION = 1
_HEADER_BYTES = 4096
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 2.0  # In seconds. Thousands of waiting ranks must not flood the file system.


class Shape(NamedTuple):
    """Of a flat array."""

    dtype: np.dtype
    length: int

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * self.length


class Entry(NamedTuple):
    arrays: Sequence[np.ndarray]
    mapping: mmap.mmap | None = None

    def is_readable(self) -> bool:
        """False once its file has been cut, or deleted on another node. Touching the arrays would then be fatal."""
        try:
            return self.mapping is None or self.mapping.size() == len(self.mapping)
        except OSError:
            return False


class IndexCache:
    """A folder that cannot be written, or a damaged entry, costs only the time to build the arrays again.

    The lock is held only to build. Those who wait for it look for the file meanwhile, and all check it at the same
    time, without the lock. The ranks of a node thus fetch it from storage once.
    """

    def __init__(self, folder: str | None) -> None:
        self.folder = folder
        self.problem: str | None = None  # Why an entry could not be stored.

    def entry(self, key: object, shapes: Sequence[Shape], build: Callable[[], Sequence[np.ndarray]]) -> Entry:
        """The arrays stored under `key`, which must cover all that `build` depends on."""
        if self.folder is None:
            return Entry(build())
        digest = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
        path = Path(self.folder, f"megafp8-{_VERSION}-{digest}.index")
        found = identity(path)
        if stored := _load(path, shapes):
            return stored
        built = None
        with turn_to_build(path, found) as ours:
            if ours:
                built = build()
                try:
                    _store(path, built)
                except UserError as error:
                    self.problem = str(error)
        if stored := _load(path, shapes):
            return stored
        self.problem = self.problem or f"{path} was not stored by the process that built it. Check the folder's space."
        return Entry(built or build())


@contextlib.contextmanager
def turn_to_build(path: Path, found: object) -> Iterator[bool]:
    """Yields True to the one process that is to replace the file `found`, and False to the rest when it has ended.

    If it failed, taking over in turn would cost a build for each rank, one after another.
    """
    # The lock only saves work: without it, each process builds its own. A soft lock would outlive a killed job.
    waited, pause = False, _FIRST_PAUSE
    with contextlib.ExitStack() as stack:
        while identity(path) == found:
            try:
                lock = filelock.FileLock(path.with_suffix(".lock"), fallback_to_soft=False)
                stack.enter_context(lock.acquire(timeout=0))
            except filelock.Timeout:
                time.sleep(pause)
                waited, pause = True, min(2 * pause, _LONGEST_PAUSE)
                continue
            except OSError:
                pass
            break
        yield not waited and identity(path) == found


def identity(path: Path) -> tuple[int, int] | None:
    """Tells a file from the one that replaces it. None if there is none."""
    try:
        os.scandir(path.parent).close()  # Or NFS answers from memory that the name does not exist.
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _store(path: Path, arrays: Sequence[np.ndarray]) -> None:
    """A line of JSON with each array's type, size and checksum, then the arrays, all padded to 8 bytes."""
    with staged(path) as file:
        for block in (memoryview(_header(arrays)), *(array.data for array in arrays)):
            file.write(block)
            file.write(bytes(round_up(file.tell(), 8) - file.tell()))


def _header(arrays: Sequence[np.ndarray]) -> bytes:
    return json.dumps([(array.dtype.str, array.nbytes, zlib.crc32(array.data)) for array in arrays]).encode() + b"\n"


def _load(path: Path, shapes: Sequence[Shape]) -> Entry | None:
    """The arrays that `_store` wrote, mapped. None if the entry is missing or damaged.

    The header is never parsed, only compared with the one that these arrays would get.
    """
    if not os.path.isfile(path):
        return None
    try:
        mapping = HeldFile(str(path)).mapped()
    except UserError:
        return None
    header = mapping[: mapping.find(b"\n", 0, _HEADER_BYTES) + 1]
    end, arrays = len(header), []
    for shape in shapes:
        start = round_up(end, 8)
        end = start + shape.nbytes
        if end > len(mapping):
            return None
        arrays.append(np.frombuffer(mapping, shape.dtype, shape.length, start))
    return Entry(arrays, mapping) if isinstance(mapping, mmap.mmap) and header == _header(arrays) else None

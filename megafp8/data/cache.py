"""An optional folder of sample indices. One process builds an entry, and the rest map it and so share its memory."""

import contextlib
import hashlib
import json
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import filelock
import numpy as np

from megafp8.arithmetic import round_up
from megafp8.files import staged

_VERSION = 1


class IndexCache:
    """A folder that cannot be written, or a damaged entry, costs only the time to build the arrays again."""

    def __init__(self, folder: str | None) -> None:
        self._folder = folder
        self.problem: str | None = None  # Why an entry could not be stored.

    def arrays(self, key: object, build: Callable[[], Sequence[np.ndarray]]) -> Sequence[np.ndarray]:
        """The arrays stored under `key`, which must cover all that `build` depends on."""
        if self._folder is None:
            return build()
        digest = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
        path = Path(self._folder, f"megafp8-{_VERSION}-{digest}.index")
        if stored := _load(path):
            return stored
        with contextlib.ExitStack() as stack:
            # The lock only saves work: without it, each process builds its own. A soft lock would outlive a killed job.
            with contextlib.suppress(OSError):
                stack.enter_context(filelock.FileLock(path.with_suffix(".lock"), fallback_to_soft=False))
            if stored := _load(path):
                return stored
            built = build()
            try:
                _store(path, built)
            except ValueError as error:
                self.problem = str(error)
        return _load(path) or built


def _store(path: Path, arrays: Sequence[np.ndarray]) -> None:
    """A line of JSON with each array's type, size and checksum, then the arrays, all padded to 8 bytes."""
    header = json.dumps([(array.dtype.str, array.nbytes, zlib.crc32(array.data)) for array in arrays]).encode()
    with staged(path) as file:
        for block in (memoryview(header + b"\n"), *(array.data for array in arrays)):
            file.write(block)
            file.write(bytes(round_up(file.tell(), 8) - file.tell()))


def _load(path: Path) -> list[np.ndarray] | None:
    """The arrays that `_store` wrote, mapped. None if the entry is missing or damaged."""
    try:
        data = np.asarray(np.memmap(path, mode="r"))
        header = data[:4096].tobytes().partition(b"\n")[0]
        end = len(header) + 1
        arrays = []
        for dtype, size, checksum in json.loads(header):
            start = round_up(end, 8)
            end = start + size
            if zlib.crc32(data[start:end].data) != checksum:
                return None
            arrays.append(data[start:end].view(dtype))
    except (OSError, ValueError, TypeError):
        return None
    return arrays

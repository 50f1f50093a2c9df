"""Numbers by step, kept in a temporary file, so that memory does not grow with the length of a run."""

import math
import tempfile
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

Point = tuple[float, float | None]  # None breaks a line.
Record = Sequence[float]  # The step, then a value for each name. NaN stands for none.

CHUNK_RECORDS = 8192
COLUMNS = 4096  # Of a thinned line: several for each pixel of the widest chart.
LARGEST = 1e100  # Of a number that can still be drawn.
_DIGIT_BITS = 16


class Series:
    """A stack of records. All but the newest lie in the file, in whole chunks of float64."""

    def __init__(self, *names: str) -> None:
        self.names = names
        self._newest: list[Record] = []  # Empty only if the whole series is.
        self._stored_chunks = 0
        self._chunk_bytes = CHUNK_RECORDS * (1 + len(names)) * 8
        # It stays in memory, and empty, until the first chunk comes.
        self._file = tempfile.SpooledTemporaryFile(max_size=1)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return self._stored_chunks * CHUNK_RECORDS + len(self._newest)

    @property
    def last_step(self) -> float:
        return self._newest[-1][0] if self._newest else -math.inf

    def last(self, name: str) -> float | None:
        value = self._newest[-1][1 + self.names.index(name)] if self._newest else math.nan
        return None if math.isnan(value) else value

    def push(self, record: Record) -> None:
        # Twice a chunk, so that pushes and pops around a chunk's end do not move it to and fro.
        if len(self._newest) == 2 * CHUNK_RECORDS:
            self._file.seek(self._stored_chunks * self._chunk_bytes)
            self._file.write(np.array(self._newest[:CHUNK_RECORDS], np.float64).tobytes())
            self._stored_chunks += 1
            del self._newest[:CHUNK_RECORDS]
        self._newest.append(record)

    def pop(self) -> Record:
        record = self._newest.pop()
        if not self._newest and self._stored_chunks:
            self._stored_chunks -= 1
            self._newest = self._read(self._stored_chunks).tolist()
        return record

    def points(self, name: str) -> list[Point]:
        """All of a short series. Of a long one, a few in each of `COLUMNS` stretches of steps, with every extreme."""
        kept = np.concatenate(list(self._chunks(name))) if len(self) <= 2 * COLUMNS else self._thinned(name)
        return [(step, None if math.isnan(value) else value) for step, value in kept.tolist()]

    def chunks(self) -> Iterator[np.ndarray]:
        """All the records, oldest first, as `[records, fields]`. A chunk may be empty."""
        for index in range(self._stored_chunks):
            yield self._read(index)
        yield np.array(self._newest, np.float64).reshape(-1, 1 + len(self.names))

    def median(self, name: str) -> float | None:
        """Of the values above 0."""
        count = sum(int((chunk[:, 1] > 0).sum()) for chunk in self._chunks(name))
        if not count:
            return None
        middle = {(count - 1) // 2, count // 2}
        return sum(self._nth_positive(name, rank) for rank in middle) / len(middle)

    def _nth_positive(self, name: str, rank: int) -> float:
        """Positive floats sort as their bits do. So each pass counts the next 16 bits of those that match so far."""
        found = 0
        for shift in range(64 - _DIGIT_BITS, -1, -_DIGIT_BITS):
            counts = np.zeros(1 << _DIGIT_BITS, np.int64)
            for chunk in self._chunks(name):
                leading = chunk[chunk[:, 1] > 0, 1].view(np.int64) >> shift
                np.add.at(counts, leading[leading >> _DIGIT_BITS == found] - (found << _DIGIT_BITS), 1)
            digit = int(np.searchsorted(counts.cumsum(), rank, side="right"))
            rank -= int(counts[:digit].sum())
            found = (found << _DIGIT_BITS) + digit
        return float(np.int64(found).view(np.float64))

    def _thinned(self, name: str) -> np.ndarray:
        """Each column's lowest and highest point, so that no spike is lost, and its first and last, for the gaps."""
        first = min(chunk[:, 0].min() for chunk in self._chunks(name))
        span = max(chunk[:, 0].max() for chunk in self._chunks(name)) - first or 1.0
        kept = np.empty((0, 2))
        for chunk in self._chunks(name):
            kept = np.concatenate([kept, chunk])
            steps, values = kept.T
            columns = ((steps - first) / span * (COLUMNS - 1)).astype(np.int64)
            chosen = np.zeros(len(kept), bool)
            for keys in values, -values, steps, -steps:
                chosen[_least_by_column(keys, columns)] = True
            kept = kept[chosen]
        return kept[np.argsort(kept[:, 0], kind="stable")]

    def _chunks(self, name: str) -> Iterator[np.ndarray]:
        """Each is `[records, 2]`: the step and the value."""
        fields = [0, 1 + self.names.index(name)]
        return (chunk[:, fields] for chunk in self.chunks())

    def _read(self, index: int) -> np.ndarray:
        self._file.seek(index * self._chunk_bytes)
        return np.frombuffer(self._file.read(self._chunk_bytes), np.float64).reshape(CHUNK_RECORDS, -1)


def _least_by_column(keys: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The index of a least key in each column that has any but NaN."""
    least = np.full(COLUMNS, np.inf)
    np.fmin.at(least, columns, keys)
    hits = np.flatnonzero(keys == least[columns])
    indices = np.full(COLUMNS, -1)
    indices[columns[hits]] = hits
    return indices[indices >= 0]

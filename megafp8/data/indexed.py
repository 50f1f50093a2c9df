"""Read and write Megatron's token files: PREFIX.bin holds ids, and PREFIX.idx says where each sequence lies."""

import contextlib
import functools
import glob
import os
import shutil
import stat
import struct
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from megafp8.data.held_file import HeldFile, changed_in_use
from megafp8.errors import UserError
from megafp8.files import staged

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, token type, sequences, documents plus one.
_TYPES = {code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()}
_SLICE = 1 << 20  # Entries handled at a time, so that memory does not grow with the dataset.


class IndexedDataset:
    """The index is mapped, and ids are read. Opening checks the sizes, reading its offsets, and `verify` everything."""

    def __init__(self, prefix: str | Path) -> None:
        self.prefix = str(prefix)
        _require_files(self.prefix)
        self._index_file, self._token_file = HeldFile(f"{prefix}.idx"), HeldFile(f"{prefix}.bin")
        index = self._index_file.mapped()
        if index[:9] != _MAGIC[: len(index)]:
            raise UserError(
                f"{prefix}.idx is not a Megatron index in the mmap format. Make one with `megafp8 preprocess`."
            )
        if len(index) < _HEADER.size:
            raise self._damaged("the .idx file ends inside its header")
        _, version, code, count, boundaries = _HEADER.unpack_from(index)
        if version != 1:
            raise UserError(
                f"{prefix}.idx has format version {version}, and this megafp8 reads only 1. If a later program wrote "
                "it, upgrade megafp8 or preprocess again. Otherwise it is damaged, so copy it again."
            )
        if code not in _TYPES:
            raise self._damaged(f"the .idx file has token type {code}, which is not an integer type")
        expected = _HEADER.size + 12 * count + 8 * boundaries
        if len(index) not in (expected, expected + count):  # A multimodal index has a byte more a sequence.
            raise self._damaged(f"the .idx file has {len(index):,} bytes where its header implies {expected:,}")
        self.dtype = _TYPES[code]
        self.lengths = np.frombuffer(index, "<i4", count, _HEADER.size)  # In tokens.
        self.offsets = np.frombuffer(index, "<i8", count, _HEADER.size + 4 * count)  # In bytes.
        self.boundaries = np.frombuffer(index, "<i8", boundaries, _HEADER.size + 12 * count)
        if self.lengths.min(initial=0) < 0:
            raise self._damaged("the .idx file has a negative length")
        self.token_count = int(self.lengths.sum(dtype=np.int64))
        size, expected = self._token_file.size, self.token_count * self.dtype.itemsize
        if size != expected:
            raise self._damaged(f"the .bin file has {size:,} bytes where the .idx file implies {expected:,}")

    def modified_ns(self) -> tuple[int, int]:
        """When each file was last written. An error if one has been cut, and the index is thus unsafe to look at."""
        return self._index_file.modified_ns(), self._token_file.modified_ns()

    @functools.cached_property
    def tokens(self) -> np.ndarray:
        """Every id, mapped. A run uses `read`, which survives a cut file."""
        return np.frombuffer(self._token_file.mapped(), self.dtype)

    def read(self, first: int, count: int) -> np.ndarray:
        """`count` ids from the `first`, read-only."""
        width = self.dtype.itemsize
        if first + count > self.token_count:
            raise self._damaged("its offsets disagree with its lengths")
        return np.frombuffer(self._token_file.read(first * width, count * width), self.dtype)

    def sequence(self, number: int, part: slice = slice(None)) -> np.ndarray:
        """One sequence's ids, or a stretch of them, read-only."""
        start, end, _ = part.indices(max(int(self.lengths[number]), 0))
        return self.read(self.first_token(number) + start, max(end - start, 0))

    def first_token(self, number: int) -> int:
        """How many ids come before this sequence's."""
        first, excess = divmod(int(self.offsets[number]), self.dtype.itemsize)
        end = first + int(self.lengths[number])
        following = int(self.offsets[number + 1]) if number + 1 < len(self.offsets) else self._token_file.size
        if excess or not 0 <= first <= end <= self.token_count or end * self.dtype.itemsize != following:
            raise self._damaged(f"the offset of sequence {number} disagrees with the lengths")
        return first

    def verify(self) -> None:
        """Check every offset and document boundary."""
        for first, offsets in _offsets(self.lengths, self.dtype):
            wrong = np.flatnonzero(offsets != self.offsets[first : first + _SLICE])
            if len(wrong):
                raise self._damaged(f"the offset of sequence {first + wrong[0]} disagrees with the lengths")
        ends = self.boundaries
        if not len(ends) or ends[0] != 0 or ends[-1] != len(self.lengths) or (ends[1:] < ends[:-1]).any():
            raise self._damaged("the document boundaries do not rise from the first sequence to the last")

    def _damaged(self, cause: str) -> UserError:
        return UserError(f"The dataset {self.prefix} is damaged: {cause}. Copy both files again, or preprocess again.")


def _require_files(prefix: str) -> None:
    for path in (f"{prefix}.idx", f"{prefix}.bin"):
        try:
            mode = os.stat(path).st_mode
        except (FileNotFoundError, NotADirectoryError):
            if os.path.islink(path):
                raise UserError(f"{path} is a link to {os.readlink(path)}, which does not exist.") from None
            raise UserError(
                f"There is no file {path}. A dataset is named by the prefix of its .bin and .idx. {_advice(prefix)}"
            ) from None
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None
        if not stat.S_ISREG(mode):
            raise UserError(f"{path} is not a plain file. Tokens are read out of order, so they must lie in one.")


def _advice(prefix: str) -> str:
    """For a prefix that names no dataset."""
    if prefix.endswith((".bin", ".idx")):
        return f"Leave the suffix out: {prefix[:-4]}"
    if "://" in prefix:
        return "Object stores are not read: copy or mount the files."
    if "$" in prefix or "*" in prefix:
        return "Variables and wildcards are not expanded here: write each prefix out."
    start = os.path.join(prefix, "") if os.path.isdir(prefix) else prefix
    found = sorted(os.path.normpath(path[:-4]) for path in glob.glob(f"{glob.escape(start)}*.idx"))
    nearby = [name for name in found if name != os.path.normpath(prefix)]
    return f"Did you mean {' or '.join(nearby[:3])}?" if nearby else "Make the pair with `megafp8 preprocess`."


def _offsets(lengths: np.ndarray, dtype: np.dtype, start: int = 0) -> Iterator[tuple[int, np.ndarray]]:
    """Yield slices of the byte offsets that follow from `lengths`, each with its first sequence's number."""
    for first in range(0, len(lengths), _SLICE):
        sizes = lengths[first : first + _SLICE].astype("<i8") * dtype.itemsize
        ends = start + sizes.cumsum()
        yield first, ends - sizes
        start = int(ends[-1])


def token_type(vocab_size: int) -> np.dtype:
    """The type in which Megatron stores the ids of such a vocabulary."""
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


class Writer:
    """Appends documents to a dataset. The index's three tables wait in files, so memory stays flat."""

    def __init__(self, dtype: np.dtype, data: BinaryIO, index: BinaryIO, tables: Sequence[BinaryIO]) -> None:
        self.dtype, self._data, self._index_file, self._tables = dtype, data, index, tables
        self.tokens = self.sequences = self.documents = 0

    def add(self, tokens: np.ndarray, lengths: np.ndarray, ends: np.ndarray) -> None:
        """Append sequences of these `lengths`. Document i ends after `ends[i]` of them."""
        self._data.write(tokens.astype(self.dtype, copy=False).tobytes())
        self._index(lengths, ends)

    def add_dataset(self, dataset: IndexedDataset) -> None:
        before = dataset.modified_ns()
        with open(f"{dataset.prefix}.bin", "rb") as source:
            shutil.copyfileobj(source, self._data, 1 << 24)
            copied = source.tell()
        if dataset.modified_ns() != before or copied != dataset.token_count * dataset.dtype.itemsize:
            raise changed_in_use(f"The dataset {dataset.prefix}", "another program wrote to it")
        self._index(dataset.lengths, dataset.boundaries[1:])

    def _index(self, lengths: np.ndarray, ends: np.ndarray) -> None:
        length_table, offset_table, boundary_table = self._tables
        for first, offsets in _offsets(lengths, self.dtype, self.tokens * self.dtype.itemsize):
            length_table.write(lengths[first : first + _SLICE].astype("<i4").tobytes())
            offset_table.write(offsets.tobytes())
        for first in range(0, len(ends), _SLICE):
            boundary_table.write((ends[first : first + _SLICE].astype("<i8") + self.sequences).tobytes())
        self.tokens += int(lengths.sum(dtype=np.int64))
        self.sequences += len(lengths)
        self.documents += len(ends)

    def finish(self) -> None:
        """Write the index, once, and put both drafts on the disk: a full one must show before anything is replaced."""
        if self._index_file.tell():
            return
        code = next(code for code, known in _TYPES.items() if known == self.dtype)
        self._index_file.write(_HEADER.pack(_MAGIC, 1, code, self.sequences, self.documents + 1))
        for table in self._tables:
            table.seek(0)
            shutil.copyfileobj(table, self._index_file)
        for file in (self._data, self._index_file):
            file.flush()
            os.fsync(file.fileno())


@contextlib.contextmanager
def writing(prefix: str | Path, dtype: np.dtype) -> Iterator[Writer]:
    """Yield a writer whose files appear, or replace older ones, only if the block succeeds."""
    with contextlib.ExitStack() as stack:
        index = stack.enter_context(staged(Path(f"{prefix}.idx")))
        data = stack.enter_context(staged(Path(f"{prefix}.bin")))
        tables = [stack.enter_context(tempfile.TemporaryFile(dir=Path(index.name).parent)) for _ in range(3)]
        tables[2].write(bytes(8))  # The first boundary is sequence 0.
        writer = Writer(dtype, data, index, tables)
        yield writer
        writer.finish()


def describe(prefix: str | Path, verify: bool) -> dict[str, object]:
    """A dataset's sizes. `verify` also checks the whole index, and reads every token to find the range of ids."""
    dataset = IndexedDataset(prefix)
    facts: dict[str, object] = {
        "token_type": dataset.dtype.name,
        "documents": max(len(dataset.boundaries) - 1, 0),
        "sequences": len(dataset.lengths),
        "tokens": dataset.token_count,
        "longest_sequence": int(dataset.lengths.max(initial=0)),
    }
    if verify:
        dataset.verify()
        lows, highs = [], []
        for first in range(0, dataset.token_count, _SLICE):
            ids = dataset.read(first, min(_SLICE, dataset.token_count - first))
            lows.append(int(ids.min()))
            highs.append(int(ids.max()))
        if lows:
            facts |= {"smallest_id": min(lows), "largest_id": max(highs)}
    return facts

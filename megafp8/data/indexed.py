"""Read, write and merge Megatron's token files: PREFIX.bin holds ids, and PREFIX.idx says where each sequence lies."""

import contextlib
import errno
import mmap
import os
import resource
import shutil
import struct
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from megafp8.errors import UserError
from megafp8.files import staged

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, token type, sequences, documents plus one.
_TYPES = {code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()}
_SLICE = 1 << 20  # Entries handled at a time, so that memory does not grow with the dataset.


class IndexedDataset:
    """A memory-mapped dataset. Opening checks its sizes, reading the offsets in use, and `verify` everything."""

    def __init__(self, prefix: str | Path) -> None:
        self.prefix = str(prefix)
        _require_files(self.prefix)
        index, data = _map(f"{prefix}.idx"), _map(f"{prefix}.bin")
        if index[:9] != _MAGIC[: len(index)]:
            raise UserError(
                f"{prefix}.idx is not a Megatron index in the mmap format. Make one with `megafp8 preprocess`."
            )
        if len(index) < _HEADER.size:
            raise self._damaged("the .idx file ends inside its header")
        _, version, code, count, boundaries = _HEADER.unpack_from(index)
        if version != 1:
            raise self._damaged(f"the .idx file has version {version}, not 1")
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
        expected = int(self.lengths.sum(dtype=np.int64)) * self.dtype.itemsize
        if len(data) != expected:
            raise self._damaged(f"the .bin file has {len(data):,} bytes where the .idx file implies {expected:,}")
        self.tokens = np.frombuffer(data, self.dtype)

    def sequence(self, number: int) -> np.ndarray:
        """A read-only view of one sequence's ids."""
        first, excess = divmod(int(self.offsets[number]), self.dtype.itemsize)
        end = first + int(self.lengths[number])
        following = self.offsets[number + 1] if number + 1 < len(self.offsets) else self.tokens.nbytes
        if excess or first < 0 or end > len(self.tokens) or end * self.dtype.itemsize != following:
            raise self._damaged(f"the offset of sequence {number} disagrees with the lengths")
        return self.tokens[first:end]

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
    missing = [prefix + suffix for suffix in (".idx", ".bin") if not os.path.isfile(prefix + suffix)]
    if not missing:
        return
    if prefix.endswith((".bin", ".idx")):
        fix = f"Leave the suffix out: {prefix[:-4]}"
    elif "://" in prefix:
        fix = "Object stores are not read: copy or mount the files."
    else:
        folder, stem = (Path(prefix), "") if os.path.isdir(prefix) else (Path(prefix).parent, Path(prefix).name)
        found = sorted(str(path)[:-4] for path in folder.glob("*.idx") if path.name.startswith(stem))
        nearby = [name for name in found if name != str(Path(prefix))]
        fix = f"Did you mean {' or '.join(nearby[:3])}?" if nearby else "Make the pair with `megafp8 preprocess`."
    raise UserError(f"There is no file {missing[0]}. A dataset is named by the prefix of its .bin and .idx. {fix}")


def _map(path: str) -> mmap.mmap | bytes:
    try:
        with open(path, "rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if os.path.getsize(path) else b""
    except OSError as error:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if error.errno != errno.EMFILE or soft == hard:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    # Each mapping keeps a descriptor, and a blend of 500 datasets passes the usual soft limit.
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * soft if hard < 0 else min(2 * soft, hard), hard))
    return _map(path)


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
        with open(f"{dataset.prefix}.bin", "rb") as source:
            shutil.copyfileobj(source, self._data, 1 << 24)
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


def merge(folder: Path, prefix: str) -> tuple[int, Writer]:
    """Join a folder's datasets in the order of their names. Returns how many there were, and the totals."""
    if not folder.is_dir():
        raise UserError(f"--input {folder} is not a folder. Name the folder that holds the .bin and .idx files.")
    files = [path for path in folder.iterdir() if path.suffix in (".bin", ".idx") and not path.name.startswith(".")]
    parts = sorted({str(path)[:-4] for path in files})
    if not parts:
        raise UserError(f"{folder} holds no .bin and .idx files.")
    if any(Path(f"{part}.bin").resolve() == Path(f"{prefix}.bin").resolve() for part in parts):
        raise UserError(f"--output-prefix {prefix} is one of the datasets in {folder}. Write to another folder.")
    dtype = IndexedDataset(parts[0]).dtype
    for dataset in map(IndexedDataset, parts):
        dataset.verify()
        if dataset.dtype != dtype:
            raise UserError(
                f"{dataset.prefix} stores {dataset.dtype} ids and {parts[0]} {dtype}, so their tokenizers differ. "
                "Preprocess both with the same one."
            )
    with writing(prefix, dtype) as writer:
        for part in parts:
            writer.add_dataset(IndexedDataset(part))
    return len(parts), writer


def describe(prefix: str | Path, verify: bool) -> dict[str, object]:
    """A dataset's sizes. `verify` also checks the whole index, and reads every token to find the range of ids."""
    dataset = IndexedDataset(prefix)
    facts: dict[str, object] = {
        "token_type": dataset.dtype.name,
        "documents": max(len(dataset.boundaries) - 1, 0),
        "sequences": len(dataset.lengths),
        "tokens": len(dataset.tokens),
        "longest_sequence": int(dataset.lengths.max(initial=0)),
    }
    if verify:
        dataset.verify()
        if len(dataset.tokens):
            facts |= {"smallest_id": int(dataset.tokens.min()), "largest_id": int(dataset.tokens.max())}
    return facts

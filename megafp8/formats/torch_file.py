"""Read what `torch.save` and `pickle` wrote, without running it and without loading its tensors.

A pickle can name any function. Here a name gives one of a few builders of plain data, or else an inert stand-in, so
nothing is imported or called. `torch.load(weights_only=True)` stops at the first of Megatron's classes instead.
"""

import collections
import io
import pickle
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch

from megafp8.checkpoint.lazy import Lazy
from megafp8.checkpoint.reading import Extent, parsing

_STORAGE_TYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "UntypedStorage": torch.uint8,
}
_OLD_MAGIC = 0x1950A86A20F9469CFC6C  # Starts the files of torch before 1.6, which are not zip archives.


class Inert:
    """Stands in for an object of any class. It keeps the attributes that were saved, and does nothing."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state
        for part in state if isinstance(state, tuple) else (state,):
            if isinstance(part, dict):
                self.__dict__.update(part)

    def __setitem__(self, key: Any, value: Any) -> None:
        """For subclasses of `dict`."""

    def extend(self, items: Any) -> None:
        """For subclasses of `list`."""


def _tensor(storage: tuple[Extent, torch.dtype], first: int, shape: Any, strides: Any, *rest: Any) -> Lazy:
    dtype = next((item for item in rest if isinstance(item, torch.dtype)), storage[1])
    return storage[0].tensor(dtype, shape, strides, first)


def _with_attributes(build: Callable[..., Any], kind: type, arguments: Any, state: Any) -> Any:
    """A subclass, such as a quantised tensor, gives its data another meaning."""
    return build(*arguments) if kind.__name__ in ("Tensor", "Parameter") else Inert()


_BUILDERS: dict[tuple[str, str], Callable[..., Any]] = {
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("collections", "defaultdict"): lambda *factory: {},
    ("torch", "Size"): tuple,
    ("torch._utils", "_rebuild_tensor_v2"): _tensor,
    ("torch._utils", "_rebuild_tensor_v3"): _tensor,
    ("torch._utils", "_rebuild_parameter"): lambda data, *rest: data,
    ("torch._utils", "_rebuild_parameter_with_state"): lambda data, *rest: data,
    ("torch._tensor", "_rebuild_from_type_v2"): _with_attributes,
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], find_record: Callable[[str, int], Extent] | None = None) -> None:
        super().__init__(file, encoding="utf-8")
        self._find_record = find_record

    def find_class(self, module: str, name: str) -> Any:
        """A new function or class each time, since a pickle can also set attributes on what it is given."""
        if build := _BUILDERS.get((module, name)):
            return lambda *arguments: build(*arguments)
        if module in ("torch", "torch.storage"):
            dtype = _STORAGE_TYPES.get(name, vars(torch).get(name))
            if isinstance(dtype, torch.dtype):
                return dtype
        return type(name, (Inert,), {})

    def persistent_load(self, identity: Any) -> tuple[Extent, torch.dtype]:
        _, dtype, key, _, count, *_ = identity
        assert self._find_record, "it refers to tensors outside itself"
        return self._find_record(key, count * dtype.itemsize), dtype


def load_pickle(path: Path) -> Any:
    with parsing(path), open(path, "rb") as file:
        return _Unpickler(file).load()


def load_saved(path: Path, offset: int = 0, size: int | None = None) -> Any:
    """What `torch.save` wrote to a file, or to `size` bytes of it, with every tensor as a `Lazy`."""
    with parsing(path), open(path, "rb") as file:
        file.seek(offset)
        if file.read(2) == b"PK":
            return _load_archive(path, file, path.stat().st_size if size is None else offset + size)
        file.seek(offset)
        return _load_stream(path, file)


class _Prefix(io.RawIOBase):
    """A file that seems to stop at `end`. A zip archive is found from its end, whatever comes before it."""

    def __init__(self, file: IO[bytes], end: int) -> None:
        self._file, self._end = file, end

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            return self._file.seek(max(0, self._end + offset))
        if offset < 0 and whence == io.SEEK_SET:
            raise ValueError("its directory points outside it")
        return self._file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._end - self._file.tell())
        return self._file.read(left if size < 0 else min(size, left))

    def seekable(self) -> bool:
        return True


def _load_archive(path: Path, file: IO[bytes], end: int) -> Any:
    with zipfile.ZipFile(_Prefix(file, end)) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        for entry in entries.values():
            entry.CRC = entry.CRC or None  # type: ignore[assignment]  # Torch can be told to write none.
        if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
            raise ValueError("it is big-endian")
        pickled = archive.read(entries["data.pkl"])
    records: dict[str, Extent] = {}

    def find_record(key: str, size: int) -> Extent:
        if key not in records:
            entry = entries[f"data/{key}"]
            if entry.compress_type != zipfile.ZIP_STORED or entry.file_size != size:
                raise ValueError("a tensor in it is compressed, or has the wrong size")
            file.seek(entry.header_offset + 26)  # To the lengths of the name and the padding before the data.
            start = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
            records[key] = Extent(path, start, size, entry.CRC)
        return records[key]

    return _Unpickler(io.BytesIO(pickled), find_record).load()


def _load_stream(path: Path, file: IO[bytes]) -> Any:
    """Five pickles, the last of which lists the storages. Each of those follows as a count and its bytes."""
    records: dict[str, Extent] = {}

    def load() -> Any:
        return _Unpickler(file, lambda key, size: records.setdefault(key, Extent(path, 0, size))).load()

    if load() != _OLD_MAGIC:
        raise ValueError("torch.save did not write it")
    _, _, content, keys = load(), load(), load(), load()
    end = file.tell()
    for key in keys:
        records[key].offset, end = end + 8, end + 8 + records[key].size
    if end > path.stat().st_size:
        raise EOFError(f"it should have {end:,} bytes")
    return content

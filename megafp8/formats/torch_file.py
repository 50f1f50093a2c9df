"""Open what `torch.save` wrote, without running it and without loading its tensors.

Such a file holds a pickle, and the bytes of each storage that the pickle's tensors view. `zipfile` and `pickle` parse
it, and each tensor becomes a `Lazy` over its storage's place in the file.

`torch.load(weights_only=True, mmap=True)` cannot take over, even with stand-ins under `safe_globals`. It refuses
subclasses of `dict` and `list`, names from `os` and `sys`, and pickle protocols other than 2. It maps only a whole zip
file, so it would load all of each `torch_dist` chunk, and all of a file from before torch 1.6.
"""

import io
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from megafp8.checkpoint.lazy import Lazy
from megafp8.checkpoint.reading import parsing
from megafp8.formats.extent import Extent
from megafp8.formats.pickles import Inert, InertUnpickler, check_pickle_size

_OLD_MAGIC = torch.serialization.MAGIC_NUMBER  # Starts the files of torch before 1.6, which are not zip archives.
_OLD_COUNT_BYTES = 8  # There, each storage starts with its count of elements.
_ZIP_HEADER = struct.Struct("<26xHH")  # Ends with the lengths of the name and the padding that precede an entry's data.


def load_saved(path: Path, offset: int = 0, size: int | None = None) -> Any:
    """What `torch.save` wrote to a file, or to `size` bytes of it, with every tensor as a `Lazy`."""
    with parsing(path), open(path, "rb") as file:
        file.seek(offset)
        if file.read(2) == b"PK":
            return _load_archive(path, file, end=path.stat().st_size if size is None else offset + size)
        file.seek(offset)
        return _load_stream(path, file)


class _Storage(NamedTuple):
    extent: Extent
    dtype: torch.dtype


def _tensor(storage: _Storage, first: int, shape: Any, strides: Any, *rest: Any) -> Lazy:
    """A type that has no storage class, such as FP8, is stored as bytes and named among the `rest`."""
    dtype = next((item for item in rest if isinstance(item, torch.dtype)), storage.dtype)
    return storage.extent.tensor(dtype, shape, strides, first)


def _with_attributes(build: Callable[..., Any], kind: type, arguments: Any, state: Any) -> Any:
    """A subclass, such as a quantised tensor, gives its data another meaning."""
    return build(*arguments) if kind.__name__ in ("Tensor", "Parameter") else Inert()


class _TensorUnpickler(InertUnpickler):
    builders = InertUnpickler.builders | {
        ("torch._utils", "_rebuild_tensor_v2"): _tensor,
        ("torch._utils", "_rebuild_tensor_v3"): _tensor,
        ("torch._utils", "_rebuild_parameter"): lambda data, *rest: data,
        ("torch._utils", "_rebuild_parameter_with_state"): lambda data, *rest: data,
        ("torch._tensor", "_rebuild_from_type_v2"): _with_attributes,
    }

    def __init__(self, file: IO[bytes], find_extent: Callable[[str, int], Extent]) -> None:
        """`find_extent` is given a storage's key and its size in bytes."""
        super().__init__(file)
        self._find_extent = find_extent

    def persistent_load(self, identity: Any) -> _Storage:
        _, storage_class, key, _device, count, *_ = identity
        name = storage_class.__name__
        dtype = torch.uint8 if name == "UntypedStorage" else torch.serialization.StorageType(name).dtype
        return _Storage(self._find_extent(key, count * dtype.itemsize), dtype)


class _Prefix(io.RawIOBase):
    """A file that seems to stop at `end`. A zip archive is found from its end, whatever comes before it."""

    def __init__(self, file: IO[bytes], end: int) -> None:
        self._file = file
        self._end = end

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
    """A zip archive of one folder, with the pickle in `data.pkl` and each storage in `data/KEY`."""
    with zipfile.ZipFile(_Prefix(file, end)) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        for entry in entries.values():
            entry.CRC = entry.CRC or None  # type: ignore[assignment]  # Torch can be told to write none.
        # These two are read whole, and may be compressed.
        check_pickle_size(path, sum(entries[name].file_size for name in ("data.pkl", "byteorder") if name in entries))
        if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
            raise ValueError("it is big-endian")
        pickled = archive.read(entries["data.pkl"])
    extents: dict[str, Extent] = {}

    def find_extent(key: str, size: int) -> Extent:
        if key not in extents:
            entry = entries[f"data/{key}"]
            if entry.compress_type != zipfile.ZIP_STORED or entry.file_size != size:
                raise ValueError("a tensor in it is compressed, or has the wrong size")
            file.seek(entry.header_offset)
            name_bytes, padding_bytes = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
            extents[key] = Extent(path, offset=file.tell() + name_bytes + padding_bytes, size=size, crc32=entry.CRC)
        return extents[key]

    return _TensorUnpickler(io.BytesIO(pickled), find_extent).load()


def _load_stream(path: Path, file: IO[bytes]) -> Any:
    """Five pickles, then the storages. Only the last pickle gives their order, and with it their offsets."""
    extents: dict[str, Extent] = {}

    def find_extent(key: str, size: int) -> Extent:
        return extents.setdefault(key, Extent(path, offset=0, size=size))

    def next_pickle() -> Any:
        return _TensorUnpickler(file, find_extent).load()

    if next_pickle() != _OLD_MAGIC:
        raise ValueError("torch.save did not write it")
    next_pickle()  # The format's version.
    next_pickle()  # The sizes of the writer's C types.
    content = next_pickle()
    keys = next_pickle()
    end = file.tell()
    for key in keys:
        extents[key].offset = end + _OLD_COUNT_BYTES
        end = extents[key].offset + extents[key].size
    if end > path.stat().st_size:
        raise EOFError(f"it should have {end:,} bytes")
    return content

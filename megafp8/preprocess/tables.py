"""Cut Parquet and Arrow files into records, one for each row. `limit` is the most characters that one may have.

Both formats store a repeated value once, so a small file can stand for gigabytes. Rows therefore become Python's
strings one at a time, and only once they are known to fit the limit.
"""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from megafp8.errors import UserError
from megafp8.preprocess.notes import listed
from megafp8.preprocess.records import Record

MAX_PARQUET_EXPANSION = (
    1000  # Unpacked over stored bytes, for a column's chunk above `_BATCH_BYTES`. Text gives 2 to 10.
)

_BATCH_BYTES = 1 << 28  # What the Parquet rows that are unpacked together take at worst.
_BATCH_ROWS = 256
_SMALL_CHUNK_BYTES = 1 << 20
_MOST_BYTES_PER_CHAR = 4


def table_rows(kind: str, file: io.BufferedReader, path: Path, keys: tuple[str, ...], limit: int) -> Iterator[Record]:
    """`kind` is "Parquet", "Arrow file" or "Arrow stream"."""
    read = {"Parquet": _parquet_batches, "Arrow file": _arrow_file_batches, "Arrow stream": _arrow_stream_batches}[kind]
    place = f"{path}, row"
    number = 0
    try:
        for batch in read(file, path, keys):
            columns = [batch.column(key) for key in keys]
            for cells in zip(*columns, strict=True):
                number += 1
                yield _record(place, number, dict(zip(keys, cells, strict=True)), limit)
    except MemoryError:
        raise
    except (pyarrow.ArrowException, EOFError, OSError) as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise UserError(f"Cannot read {path} as {kind.split()[0]}: {cause}.") from None


def _parquet_batches(file: io.BufferedReader, path: Path, keys: tuple[str, ...]) -> Iterator[pyarrow.RecordBatch]:
    table = pyarrow.parquet.ParquetFile(file)
    _require_columns(table.schema_arrow, path, keys)
    rows = 0
    for group in range(table.num_row_groups):
        for batch in _row_group(file, path, table.metadata, group, keys):
            rows += batch.num_rows
            yield batch
    if rows != table.metadata.num_rows:  # pyarrow passes over a page whose header is damaged.
        raise EOFError(f"its pages hold {rows:,} of its {table.metadata.num_rows:,} rows")


def _row_group(
    file: io.BufferedReader, path: Path, metadata: Any, group: int, keys: tuple[str, ...]
) -> Iterable[pyarrow.RecordBatch]:
    """Batches of so few rows that they are safe to unpack.

    A row's size is unknown until it is unpacked, but no value is larger than its column's whole chunk. A list may
    repeat such a value any number of times, so a small chunk of lists is read with each distinct value kept once.
    For a large one that would be slow.
    """
    row_bytes = 1
    as_dictionary = []
    for index in _leaves(metadata, keys):
        chunk = metadata.row_group(group).column(index)
        unpacked_bytes = chunk.total_uncompressed_size + 4 * chunk.num_values  # Each value also gets an offset.
        if unpacked_bytes > max(_BATCH_BYTES, MAX_PARQUET_EXPANSION * chunk.total_compressed_size):
            raise UserError(
                f"{path} has {chunk.total_compressed_size:,} bytes of text that would unpack to {unpacked_bytes:,}. "
                f"The limit is {MAX_PARQUET_EXPANSION:,} times the stored size. Write it in smaller row groups."
            )
        row_bytes += unpacked_bytes
        is_list = metadata.schema.column(index).max_repetition_level > 0
        if is_list and chunk.total_compressed_size <= _SMALL_CHUNK_BYTES:
            as_dictionary.append(chunk.path_in_schema)
    table = pyarrow.parquet.ParquetFile(
        file,
        metadata=metadata,
        read_dictionary=as_dictionary,
        buffer_size=1 << 20,
        pre_buffer=False,
        page_checksum_verification=True,
    )
    batch_rows = max(1, min(_BATCH_ROWS, _BATCH_BYTES // row_bytes))
    return table.iter_batches(batch_rows, row_groups=[group], columns=list(keys), use_threads=False)


def _leaves(metadata: Any, keys: tuple[str, ...]) -> list[int]:
    """The stored columns under `keys`. A list's has a name such as text.list.element."""
    prefixes = tuple(f"{key}." for key in keys)
    names = (metadata.schema.column(index).path for index in range(metadata.num_columns))
    return [index for index, name in enumerate(names) if name in keys or name.startswith(prefixes)]


def _arrow_file_batches(file: io.BufferedReader, path: Path, keys: tuple[str, ...]) -> Iterator[pyarrow.RecordBatch]:
    schema = pyarrow.ipc.open_file(file).schema
    _require_columns(schema, path, keys)
    options = pyarrow.ipc.IpcReadOptions(included_fields=list(map(schema.get_field_index, keys)), use_threads=False)
    reader = pyarrow.ipc.open_file(file, options=options)
    for index in range(reader.num_record_batches):
        yield _validated(reader.get_batch(index), keys)


def _arrow_stream_batches(file: io.BufferedReader, path: Path, keys: tuple[str, ...]) -> Iterator[pyarrow.RecordBatch]:
    while file.peek(1):  # Files joined with cat hold several streams.
        reader = pyarrow.ipc.open_stream(_NoShortReads(file), options=pyarrow.ipc.IpcReadOptions(use_threads=False))
        _require_columns(reader.schema, path, keys)
        for batch in reader:
            yield _validated(batch, keys)


class _NoShortReads(io.RawIOBase):
    """pyarrow takes the end of the file for a stream's closing mark, so it would miss a cut between two batches."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(size)
        if len(data) < size:
            raise EOFError("it ends before the stream's closing mark")
        return data


def _validated(batch: pyarrow.RecordBatch, keys: tuple[str, ...]) -> pyarrow.RecordBatch:
    """Arrow uses a file's offsets as they are, so a damaged one would be read from outside the buffer."""
    batch = batch.select(keys)
    batch.validate(full=True)
    return batch


def _require_columns(schema: pyarrow.Schema, path: Path, keys: tuple[str, ...]) -> None:
    for key in keys:
        if key not in schema.names:
            raise UserError(f"{path} has no column {key!r}. Columns found: {listed(schema.names)}. Set --json-keys.")
        if schema.names.count(key) > 1:
            raise UserError(f"{path} has several columns named {key!r}. Rename all but the one to read.")


def _record(place: str, number: int, cells: dict[str, pyarrow.Scalar], limit: int) -> Record:
    fields = {}
    chars = 0
    for key, cell in cells.items():
        is_list = isinstance(cell, pyarrow.ListScalar) and cell.is_valid
        if is_list and len(cell) > limit:
            return Record(place, number, kind="large")
        values = []
        for item in cell.values if is_list else [cell]:
            if isinstance(item, pyarrow.DictionaryScalar) and item.is_valid:
                item = item.value
            if isinstance(item, pyarrow.BinaryScalar) and item.is_valid:  # Some writers store text as bytes.
                stored = item.as_buffer()
                if len(stored) > _MOST_BYTES_PER_CHAR * limit:
                    return Record(place, number, kind="large")
                value = str(stored, "utf-8", errors="surrogateescape")
            else:
                value = item.as_py()
            values.append(value)
            if isinstance(value, str):
                chars += len(value)
            if chars > limit:
                return Record(place, number, kind="large")
        fields[key] = values if is_list else values[0]
    return Record(place, number, kind="value", value=fields, chars=chars)

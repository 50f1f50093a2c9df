"""Cut a Parquet file into records, one for each row."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from megafp8.errors import UserError
from megafp8.preprocess.records import Record


def parquet_rows(file: BinaryIO, path: Path, keys: tuple[str, ...]) -> Iterator[Record]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError("Reading Parquet needs the pyarrow package: pip install pyarrow") from None
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        columns = table.schema_arrow.names
        for key in keys:
            if key not in columns:
                raise UserError(f"{path} has no column {key!r}. Columns found: {', '.join(columns)}. Set --json-keys.")
        number = 0
        for batch in table.iter_batches(batch_size=256, columns=list(keys), use_threads=False):
            for row in batch.to_pylist():
                number += 1
                yield _record(f"{path}, row", number, row)
    except pyarrow.ArrowException as error:
        raise UserError(f"Cannot read {path} as Parquet: {error}") from None


def _record(place: str, number: int, row: dict[str, Any]) -> Record:
    fields = {}
    chars = 0
    for key, value in row.items():
        if isinstance(value, bytes):  # Some writers store text as bytes.
            value = value.decode(errors="surrogateescape")
        fields[key] = value
        parts = value if isinstance(value, list) else [value]
        chars += sum(len(part) for part in parts if isinstance(part, str))
    return Record(place, number, kind="value", value=fields, chars=chars)

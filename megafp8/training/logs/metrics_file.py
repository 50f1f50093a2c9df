"""Append rows to the metrics file, and to no other file that the flag may name by mistake."""

import os
from pathlib import Path
from typing import IO

from megafp8.errors import UserError

_ROW_START = b'{"kind": '
_SAMPLE_BYTES = 1 << 16


class MetricsFile:
    """A write that fails raises, and the next one starts on a line of its own."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: IO[bytes] | None = None
        self._within_line = False

    def open(self) -> IO[bytes]:
        if self._file is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if self._path.is_file():
                self._look_at_old_rows()
            self._file = open(self._path, "ab", buffering=0)  # noqa: SIM115
        return self._file

    def write(self, row: bytes) -> None:
        file = self.open()
        data = b"\n" + row + b"\n" if self._within_line else row + b"\n"
        while data:
            written = file.write(data)
            self._within_line = not data[:written].endswith(b"\n")
            data = data[written:]

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _look_at_old_rows(self) -> None:
        """A refusal could end a chain of jobs. So any sign of a row will do, among a kill's debris or other lines."""
        with open(self._path, "rb") as old:
            start = old.read(_SAMPLE_BYTES)
            size = old.seek(0, os.SEEK_END)
            old.seek(max(0, size - _SAMPLE_BYTES))
            ending = old.read()
        self._within_line = bool(ending) and not ending.endswith(b"\n")
        has_row = any(b'"kind"' in line and b'"iteration"' in line for line in (start + b"\n" + ending).splitlines())
        only_debris = all(map(_may_be_cut_row, start.replace(b"\0", b"").splitlines()))
        if not (has_row or only_debris or _is_the_log(self._path)):
            raise UserError(
                f"--metrics-file {self._path} exists, and holds no metrics rows, so it is not appended to. "
                "Name a new file."
            )


def _is_the_log(path: Path) -> bool:
    """As with `--metrics-file /dev/stdout` in a job whose output goes to a file."""
    return any(os.path.exists(stream) and path.samefile(stream) for stream in ("/dev/stdout", "/dev/stderr"))


def _may_be_cut_row(line: bytes) -> bool:
    """One that ends before the row's second key, which is the iteration."""
    return _ROW_START.startswith(line[: len(_ROW_START)]) and line.count(b":") <= 1 and b"}" not in line

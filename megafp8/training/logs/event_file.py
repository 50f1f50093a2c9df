"""Write scalars for TensorBoard.

Its own `SummaryWriter` writes on a thread, which one full disk ends for good, with a traceback. Here the library still
encodes the records, but a write that fails raises in the caller, and the next one takes its place in the file.
"""

import io
import os
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any


class EventFile:
    """A new file for each launch."""

    def __init__(self, folder: Path) -> None:
        name = f"events.out.tfevents.{int(time.time()):010d}.{socket.gethostname()}.{time.time_ns()}.{os.getpid()}"
        self._path = folder / name  # TensorBoard reads the files in the order of their names.
        self._file: IO[bytes] | None = None
        self._whole_bytes = 0

    def open(self) -> IO[bytes]:
        if self._file is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = open(self._path, "xb", buffering=0)  # noqa: SIM115
        return self._file

    def write(self, values: Mapping[str, float], step: int) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])
        data = _record(step=step, summary=summary)
        if not self._whole_bytes:
            data = _record(file_version="brain.Event:2") + data
        file = self.open()
        file.seek(self._whole_bytes)  # Over a record that was cut short, which would hide all after it.
        while data:
            data = data[file.write(data) :]
        self._whole_bytes = file.tell()

    def close(self) -> None:
        if self._file:
            self._file.close()


def _record(**fields: Any) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    encoded = io.BytesIO()
    RecordWriter(encoded).write(Event(wall_time=time.time(), **fields).SerializeToString())
    return encoded.getvalue()

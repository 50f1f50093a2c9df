"""Standard output and error for when they cannot be written: a full disk, a closed pipe or a terminal that is gone."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO, cast

from megafp8.errors import RunFailed
from megafp8.printable import escaped, short_lines

_failing: set[int] = set()  # Descriptors whose failure has been reported. Like them, it belongs to the process.


class _Stream:
    """Stands in for a text stream, and hands every failure to `_failed`."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write_unescaped(self, text: str) -> int:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        with self._guarded():
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._guarded():
            self._stream.flush()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._drop_buffer()
            self._failed(error)

    def _drop_buffer(self) -> None:
        """Python would try those bytes again as it exits, and end with status 120. Only a flush can remove them."""
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
            descriptor = self._stream.fileno()
            original = os.dup(descriptor)
            try:
                os.dup2(nowhere.fileno(), descriptor)
                self._stream.flush()
            finally:
                os.dup2(original, descriptor)
                os.close(original)

    def _failed(self, error: OSError) -> None:
        raise NotImplementedError


class Log(_Stream):
    """For lines about the work, which is worth more than they are. Those that cannot be written are lost."""

    def write(self, text: str) -> int:
        return self.write_unescaped(text)  # Progress bars draw through it.

    def _failed(self, error: OSError) -> None:
        with contextlib.suppress(OSError):
            if (descriptor := self._stream.fileno()) not in _failing:
                _failing.add(descriptor)
                advice = "The work goes on, and so will the log if it can be written again."
                write_log(sys.stderr, f"megafp8: warning: Cannot write the log: {error.strerror}. {advice}\n")


class Summary(Log):
    """For the lines of a command whose results are files. They are escaped and short."""

    def write(self, text: str) -> int:
        self.write_unescaped(short_lines(text))
        return len(text)


class Results(_Stream):
    """For what a command was asked for. It is escaped, and the command fails if it is lost."""

    def write(self, text: str) -> int:
        self.write_unescaped(escaped(text))
        return len(text)

    def _failed(self, error: OSError) -> None:
        if isinstance(error, BrokenPipeError):  # The reader, such as `head`, has what it wanted.
            sys.exit(141)
        raise RunFailed(f"Cannot write to standard output: {error.strerror}. Free some space, or send it elsewhere.")


Output = type[Log | Results]


def write_log(stream: TextIO | None, text: str) -> None:
    """In one piece, so that two ranks' lines cannot mix. Python has no `stream` for a descriptor that was closed."""
    if stream is not None:
        log = Log(stream)
        log.write(text)
        log.flush()


def write_unbuffered(text: str) -> None:
    """To standard error, past Python's buffers, whose lock a stuck or interrupted thread may hold."""
    with contextlib.suppress(OSError):
        os.write(2, escaped(text).encode())


@contextlib.contextmanager
def guarded_streams(output: Output) -> Iterator[None]:
    """Within the block, standard output is an `output` and standard error a `Log`, whoever prints."""
    with contextlib.ExitStack() as stack:
        # This also fills a closed descriptor, which would go to the next file opened, along with libraries' messages.
        out, err = (stream or stack.enter_context(open(os.devnull, "w")) for stream in (sys.stdout, sys.stderr))
        stack.enter_context(contextlib.redirect_stdout(cast(TextIO, output(out))))
        stack.enter_context(contextlib.redirect_stderr(cast(TextIO, Log(err))))
        yield

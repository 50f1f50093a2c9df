"""A file that a run reads for weeks, during which another program may cut or rewrite it.

Touching a mapped page past a file's end kills the process with SIGBUS, and nothing says which file it was. So bytes are
read with `pread` where that is cheap, and a mapping is used only just after the file's size has been looked at.
"""

import errno
import mmap
import os
import resource
import weakref
from collections.abc import Callable
from typing import TypeVar

from megafp8.errors import UserError

T = TypeVar("T")


class HeldFile:
    """Open for as long as it is referred to, so that renaming or replacing the file does not disturb its reader."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor = self._call(lambda: os.open(path, os.O_RDONLY))
        weakref.finalize(self, os.close, self._descriptor).atexit = False  # A thread may still be reading at exit.
        self.size = self._call(lambda: os.fstat(self._descriptor)).st_size

    def modified_ns(self) -> int:
        """When the file was last written. An error if it no longer has the size that it was opened with."""
        status = self._call(lambda: os.fstat(self._descriptor))
        if status.st_size != self.size:
            raise changed_in_use(self.path, f"it had {self.size:,} bytes and now has {status.st_size:,}")
        return status.st_mtime_ns

    def read(self, start: int, count: int) -> bytes:
        data = self._call(lambda: os.pread(self._descriptor, count, start))
        if count and not data:
            raise changed_in_use(self.path, f"it had {self.size:,} bytes and is now shorter")
        if len(data) < count:  # One call gives at most 2 GB.
            data += self.read(start + len(data), count - len(data))
        return data

    def mapped(self) -> mmap.mmap | bytes:
        self.modified_ns()
        return self._call(lambda: mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)) if self.size else b""

    def _call(self, system_call: Callable[[], T]) -> T:
        while True:
            try:
                return system_call()
            except OSError as error:
                if error.errno != errno.EMFILE:
                    raise UserError(f"Cannot read {self.path}: {error.strerror}.") from None
            # A blend of some hundred datasets passes the usual soft limit.
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            if soft == hard:
                raise UserError(
                    f"Cannot open {self.path}: this process may have only {hard:,} files open, and a dataset takes "
                    "three. Raise `ulimit -Hn`, or join datasets with `megafp8 merge`."
                )
            resource.setrlimit(resource.RLIMIT_NOFILE, (2 * soft if hard < 0 else min(2 * soft, hard), hard))


def changed_in_use(name: str, how: str) -> UserError:
    return UserError(
        f"{name} changed while it was being read: {how}. Put it back, or wait until it is written, and start again."
    )

"""Turn what ended a command into one error line, and see that a node prints each distinct line once."""

import contextlib
import errno
import hashlib
import os
import re
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from megafp8.console import size_text
from megafp8.errors import OwnError, RunFailed, UserError
from megafp8.printable import short_message
from megafp8.stdio import write_log

HEAD_START_SECONDS = 1.0  # Of a node's first rank, whose output is the one that people keep and watch.
_MARK = "megafp8-error-"

# PyTorch raises a plain RuntimeError for both.
_NO_HOST_MEMORY = re.compile(r"DefaultCPUAllocator|std::bad_alloc|Cannot allocate memory|size calculation overflowed")
_PEER_GONE = re.compile(r"Connection (closed|reset) by peer|remote process exited|gloo.*Broken pipe")

# What the system may say about any file, wherever a command touches one. With the exit status, and the fix.
_SYSTEM_ADVICE: dict[int, tuple[int, str]] = {
    errno.ENAMETOOLONG: (2, "Check the path, and its quoting."),
    errno.ELOOP: (2, "Mend the link that leads back to itself."),
    errno.ENOTDIR: (2, "A part of the path is a file."),
    errno.EISDIR: (2, "Name a file."),
    errno.EACCES: (2, "Check its permissions."),
    errno.EROFS: (2, "Write somewhere else."),
    errno.ENOSPC: (1, "Free some space."),
    errno.EDQUOT: (1, "Free some space."),
    errno.EMFILE: (1, "Raise the limit with `ulimit -n`."),
    errno.EIO: (1, "Check the disk, or the file server."),
    errno.ESTALE: (1, "Check the file server."),
}


class Failure(NamedTuple):
    message: str
    status: int
    own: bool = False  # This rank may be alone in meeting it.
    consequence: bool = False  # It follows from another rank's failure.


def explained(error: Exception, trains: bool) -> Failure | None:
    """None for a fault in the program, which keeps its traceback."""
    if isinstance(error, UserError):
        return Failure(str(error), status=2, own=isinstance(error, OwnError))
    torch = sys.modules.get("torch")
    on_gpu = torch is not None and isinstance(error, torch.OutOfMemoryError)
    if isinstance(error, RunFailed):
        return Failure(str(error), status=1, own=on_gpu)
    if on_gpu:
        return Failure("The GPU ran out of memory. Free it of other processes, or use --device cpu.", 1, own=True)
    if _lacks_host_memory(error):
        return Failure(_host_memory_message(error, trains), status=1, own=True)
    if isinstance(error, RuntimeError) and _PEER_GONE.search(str(error)):
        advice = "Look for its error line on the other nodes. If there is none, it was killed, perhaps for its memory."
        return Failure(f"Another rank has ended, so this one cannot go on. {advice}", status=1, consequence=True)
    if isinstance(error, OSError) and error.errno is not None and error.errno in _SYSTEM_ADVICE:
        place = f"{error.filename}: " if error.filename else ""
        status, advice = _SYSTEM_ADVICE[error.errno]
        return Failure(f"{place}{os.strerror(error.errno)}. {advice}", status, own=True)
    return None


def report_failure(failure: Failure) -> None:
    if _speaks(failure):
        write_log(sys.stderr, f"megafp8: error: {short_message(failure.message)}\n")


@contextlib.contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """A scheduler's SIGTERM then raises `SystemExit`, so that unfinished files are removed."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _lacks_host_memory(error: Exception) -> bool:
    if isinstance(error, RuntimeError | OSError):
        return bool(_NO_HOST_MEMORY.search(str(error)))
    return isinstance(error, MemoryError)


def _host_memory_message(error: Exception, trains: bool) -> str:
    who = f"Rank {os.environ['RANK']}" if "RANK" in os.environ else "This process"
    asked = re.search(r"allocate (\d+) bytes", str(error))
    amount = f" when it asked for {size_text(int(asked[1]))} more" if asked else ""
    smaller = "Lower --micro-batch-size, --seq-length or the model's size" if trains else "Ask for less at once"
    return f"{who} ran out of host memory{amount}. {smaller}, or give the job more memory."


def _speaks(failure: Failure) -> bool:
    """Whether this rank is the one to print the line.

    After an error the ranks cannot count on talking to each other. But torchrun gives a node's ranks one folder for
    each attempt, so whoever first makes a file there that is named after the message prints it.
    """
    local_rank = os.environ.get("LOCAL_RANK", "0")
    first_on_node = local_rank == "0"
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # ATTEMPT/LOCAL_RANK/error.json
    if error_file.name != "error.json":
        return first_on_node or failure.own
    folder = error_file.parent.parent
    on_any_rank = re.sub(r"(?i)\brank \d+", "", failure.message)
    mark = folder / (_MARK + hashlib.sha256(on_any_rank.encode(errors="replace")).hexdigest())
    deadline = time.monotonic() + HEAD_START_SECONDS
    try:
        while not first_on_node and not mark.exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        if failure.consequence and any(folder.glob(f"{_MARK}*")):
            return False
        with contextlib.suppress(FileExistsError), open(mark, "x") as file:
            file.write(local_rank)
        return mark.read_text() == local_rank  # Also if a worker's script has met the error before.
    except OSError:  # Better a line twice than not at all.
        return True

"""Claim a `--save` folder for one job."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from megafp8.errors import UserError
from megafp8.files import SCRATCH, made
from megafp8.parallel.grid import Control

PATIENCE_SECONDS = 5.0  # For the last attempt's processes to die.
_LOCK_FILE = ".lock"


@contextmanager
def claimed(root: Path, control: Control) -> Iterator[None]:
    """Lock the folder, clear what a killed job left, and check that every rank sees it."""
    token = control.gather(os.urandom(4).hex())[0]
    probe = root / f"{SCRATCH}probe-{token}"
    with ExitStack() as stack:
        with control.agreed():
            if control.rank == 0:
                try:
                    stack.enter_context(made(root))
                    if _lock(root, stack):
                        _clear_leftovers(root)
                    stack.callback(_leave_no_trace, root)
                    probe.touch()
                except OSError as error:
                    raise UserError(
                        f"Cannot write to --save {root}: {error.strerror}. Choose another folder."
                    ) from None
        seen = control.gather(probe.exists())
        if control.rank == 0:
            probe.unlink()
        if not all(seen):
            raise UserError(f"Rank {seen.index(False)} does not see --save {root}. Use storage that all nodes share.")
        yield


def _lock(root: Path, stack: ExitStack) -> bool:
    """Hold the lock until `stack` closes. Returns False where the file system has no locks.

    The operating system drops the lock with its process, so a dead job never blocks the next. filelock's soft lock
    is a file that would outlive the job. Without any lock saves are still whole, since each has its own scratch name.
    """
    path = root / _LOCK_FILE
    open(path, "a").close()  # A file that may not be written is an error, and must not pass for a lack of locks.
    try:
        stack.enter_context(filelock.FileLock(path, timeout=PATIENCE_SECONDS, fallback_to_soft=False))
    except filelock.Timeout:
        raise UserError(f"Another job is saving to {root}. Stop it, or give this one its own --save.") from None
    except OSError:
        return False
    return True


def _clear_leftovers(root: Path) -> None:
    for leftover in root.glob(f"{SCRATCH}*"):
        if leftover.is_dir():
            shutil.rmtree(leftover)
        else:
            leftover.unlink()


def _leave_no_trace(root: Path) -> None:
    """A launch that was refused, or saved nothing, leaves no folder behind."""
    with suppress(OSError):
        if os.listdir(root) == [_LOCK_FILE]:
            (root / _LOCK_FILE).unlink()

"""Claim a `--save` folder for one job."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from megafp8.errors import UserError
from megafp8.files import SCRATCH, made
from megafp8.parallel.grid import Control

PATIENCE_SECONDS = 5.0  # For the last attempt's processes to die.


@contextmanager
def claimed(root: Path, control: Control) -> Iterator[None]:
    """Lock the folder, clear what a killed job left, and check that every rank sees it.

    The operating system drops the lock with its process, so a dead job never blocks the next.
    """
    probe = root / f"{SCRATCH}probe-{control.gather(os.urandom(4).hex())[0]}"
    with ExitStack() as stack:
        with control.agreed():
            if control.rank == 0:
                try:
                    stack.enter_context(made(root))
                    if _lock(stack.enter_context(open(root / ".lock", "a")), root):
                        for leftover in root.glob(f"{SCRATCH}*"):
                            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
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


def _leave_no_trace(root: Path) -> None:
    """A launch that was refused, or saved nothing, leaves no folder behind."""
    with suppress(OSError):
        if os.listdir(root) == [".lock"]:
            (root / ".lock").unlink()


def _lock(file: IO[str], root: Path) -> bool:
    """False where the file system has no locks. Saves are then still whole, since each has its own scratch name."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise UserError(f"Another job is saving to {root}. Stop it, or give this one its own --save.") from None
            time.sleep(0.1)
        except OSError:
            return False
        else:
            return True

"""Fill a new or empty folder, so that nothing loads from it until all of it is there."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from megafp8.errors import UserError
from megafp8.files import SCRATCH, made, sync_folder

_SCRATCH = f"{SCRATCH}export"


@contextlib.contextmanager
def staged_folder(folder: Path, last: str) -> Iterator[Path]:
    """A place to write, whose files then move to `folder`. The one named `last`, which a reader needs, ends the move.

    The place is inside the folder, which may be a link or the root of a disk, and so cannot be renamed into being.
    """
    # Each writer has a place of its own, so two into one folder can fail, but never mix their files.
    scratch = folder / f"{_SCRATCH}{os.urandom(4).hex()}"
    try:
        require_unused(folder)
        with made(folder):
            try:
                for leftover in folder.glob(f"{_SCRATCH}*"):  # From a writer that was killed.
                    shutil.rmtree(leftover, ignore_errors=True)
                scratch.mkdir()
                yield scratch
                require_unused(folder)  # Writing may have taken an hour.
                for path in sorted(scratch.iterdir(), key=lambda path: path.name == last):
                    path.rename(folder / path.name)
                sync_folder(folder)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise _cannot_write(folder, error) from None


def require_unused(folder: Path) -> None:
    """The root of a new disk counts as empty."""
    try:
        names = os.listdir(folder) if folder.is_dir() else []
        is_file = folder.exists() and not folder.is_dir()
    except OSError as error:
        raise _cannot_write(folder, error) from None
    if is_file or any(name != "lost+found" and not name.startswith(_SCRATCH) for name in names):
        raise UserError(f"{folder} is in use, and is never overwritten. Name a new or empty folder.")


def _cannot_write(folder: Path, error: OSError) -> UserError:
    return UserError(f"Cannot write {folder}: {error.strerror}. Free some space, or choose another folder.")

"""Write files that survive a power cut, and that appear whole or not at all."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from megafp8.errors import UserError

SCRATCH = ".unfinished-"  # Starts the name of anything that a killed job may leave behind.
_DRAFT_NAME_CHARS = 50  # A name has at most 255 bytes, and a character up to 4.


@contextlib.contextmanager
def made(folder: Path) -> Iterator[None]:
    """Make `folder` and its parents, and afterwards remove those of them that are new and still empty."""
    new = [each for each in (folder, *folder.parents) if not each.exists()]
    if link := next((each for each in new if each.is_symlink()), None):  # Its storage may not be mounted.
        raise FileNotFoundError(errno.ENOENT, f"{link} is a link to {link.readlink()}, which is not there", str(folder))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for each in new:
            with contextlib.suppress(OSError):
                each.rmdir()


@contextlib.contextmanager
def open_synced(path: Path) -> Iterator[BinaryIO]:
    """Yield a file to write, whose bytes are on the disk when the block has ended."""
    with open(path, "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_synced(path: Path, data: bytes) -> None:
    with open_synced(path) as file:
        file.write(data)


def sync_folder(path: Path) -> None:
    """Make the names in a folder survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_synced(path: Path, data: bytes) -> None:
    """A kill leaves the old contents or the new. A link is replaced too, since it may lead to another run's file."""
    with _replacing(path) as file:
        file.write(data)
    sync_folder(path.parent)


@contextlib.contextmanager
def staged(path: Path, as_typed: bool = False) -> Iterator[BinaryIO]:
    """Yield a file that becomes `path` if the block succeeds. Makes its folder, and explains a failure to the user.

    A name `as_typed` by the user acts as after a shell's `>`: the file behind a link is written, and so is a pipe or a
    device. Under a name that we made up, a link is replaced, since it may lead to a file that others use.
    """
    try:
        if path.is_dir():
            raise UserError(f"Cannot write {path}: it is a folder. Name a file.")
        if as_typed and path.exists() and not path.is_file():
            with open(path, "wb") as file:
                yield file
            return
        target = Path(os.path.realpath(path)) if as_typed else path
        if as_typed and target.is_symlink():
            raise UserError(f"Cannot write {path}: it is a link that leads back to itself. Remove it.")
        with made(path.parent), _replacing(target) as file:
            yield file
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}. Check the folder and its space.") from None


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a hidden file that replaces `path` if the block succeeds, and is deleted otherwise."""
    draft = path.with_name(f"{SCRATCH}{path.name[:_DRAFT_NAME_CHARS]}.{os.urandom(4).hex()}")
    try:
        with open_synced(draft) as file:
            with contextlib.suppress(OSError):  # There may be no old file, or no modes on this file system.
                shutil.copymode(path, draft)
            yield file
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)

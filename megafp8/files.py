"""Write a file so that it appears whole or not at all."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from megafp8.errors import UserError


@contextlib.contextmanager
def made(folder: Path) -> Iterator[None]:
    """Make `folder` and its parents, and afterwards remove those of them that are new and still empty."""
    new = [each for each in (folder, *folder.parents) if not each.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for each in new:
            with contextlib.suppress(OSError):
                each.rmdir()


@contextlib.contextmanager
def staged(path: Path) -> Iterator[BinaryIO]:
    """Yield a hidden file that replaces `path` if the block succeeds, and is deleted otherwise."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        if path.is_dir():
            raise UserError(f"Cannot write {path}: it is a folder. Name a file.")
        with made(path.parent):
            try:
                with open(draft, "wb") as file:
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(draft, path)
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}. Check the folder and its space.") from None

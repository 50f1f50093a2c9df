"""Read checked bytes from a checkpoint's files. Whatever goes wrong names the file."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from zlib_ng.zlib_ng import crc32  # The checksums are zlib's, and several times faster.

from megafp8.errors import DamagedCheckpoint, UserError

__all__ = ["crc32", "parsing", "raw_bytes", "read_json", "read_runs"]


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Blame `path` for any failure in the block. Parsers raise nearly every kind of exception on bad bytes."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except FileNotFoundError:
        raise DamagedCheckpoint(f"{path} is missing.") from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise UserError(f"Cannot read {path}: {error.strerror}. Check its permissions and its disk.") from None
        with parsing(path), open(path, "rb") as file:
            if file.read(64).startswith(b"version https://git-lfs"):
                raise UserError(f"{path} is only a Git LFS pointer. Run `git lfs pull` in its folder.") from None
        raise DamagedCheckpoint(f"{path} is cut short or altered ({error or type(error).__name__}).") from None


def read_json(path: Path) -> dict[str, Any]:
    with parsing(path):
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it holds no JSON object")
    return content


def raw_bytes(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor."""
    return tensor.view(-1).view(torch.uint8).numpy().data


def read_runs(path: Path, runs: Iterable[tuple[int, memoryview]]) -> None:
    """Fill each buffer from its offset. A mapping would count the whole file as this process's memory."""
    with parsing(path), open(path, "rb", buffering=0) as file:
        for offset, buffer in runs:
            while len(buffer):  # A read may give fewer bytes than were asked for.
                count = os.preadv(file.fileno(), [buffer], offset)
                if not count:
                    raise EOFError(f"it ends before byte {offset:,}")
                offset += count
                buffer = buffer[count:]

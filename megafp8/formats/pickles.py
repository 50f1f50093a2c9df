"""Read a pickle without running it.

A pickle can name any function. Here a name gives one of a few builders of plain data, or else an inert stand-in, so
nothing that it names is imported or called.
"""

import collections
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, ClassVar

import torch

from megafp8.checkpoint.reading import parsing
from megafp8.errors import UserError

MAX_PICKLE_BYTES = 2_000_000_000  # Without the tensors' data.


class Inert:
    """Stands in for an object of any class. It keeps the attributes that were saved, and does nothing."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state
        parts = state if isinstance(state, tuple) else (state,)  # A class with slots saves two dictionaries.
        for part in parts:
            if isinstance(part, dict):
                self.__dict__.update(part)

    def __setitem__(self, key: Any, value: Any) -> None:
        """For subclasses of `dict`."""

    def append(self, item: Any) -> None:
        """For subclasses of `list`."""

    def extend(self, items: Any) -> None:
        """For subclasses of `list`."""


class InertUnpickler(pickle._Unpickler):
    """Python's, since the one in C sizes a table by an index in the file, and one flipped bit takes 32 GB."""

    builders: ClassVar[dict[tuple[str, str], Callable[..., Any]]] = {
        ("collections", "OrderedDict"): collections.OrderedDict,
        ("collections", "defaultdict"): lambda *factory: {},
        ("torch", "Size"): tuple,
    }

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8")

    def load(self) -> Any:
        try:
            return super().load()
        except MemoryError:  # No pickle here holds a tensor's data.
            raise ValueError("a length in it is absurd") from None

    def find_class(self, module: str, name: str) -> Any:
        """A new function or class each time, since a pickle can also set attributes on what it is given."""
        if build := self.builders.get((module, name)):
            return lambda *arguments: build(*arguments)
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        return type(name, (Inert,), {})


def check_pickle_size(path: Path, size: int) -> None:
    if size > MAX_PICKLE_BYTES:
        raise UserError(
            f"{path} has a pickle of {size:,} bytes, and the most that is read is {MAX_PICKLE_BYTES:,}. "
            "Check that it is the right file."
        )


def load_pickle(path: Path) -> Any:
    with parsing(path), open(path, "rb") as file:
        check_pickle_size(path, path.stat().st_size)
        return InertUnpickler(file).load()

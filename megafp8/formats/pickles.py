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

    def extend(self, items: Any) -> None:
        """For subclasses of `list`."""


class InertUnpickler(pickle.Unpickler):
    builders: ClassVar[dict[tuple[str, str], Callable[..., Any]]] = {
        ("collections", "OrderedDict"): collections.OrderedDict,
        ("collections", "defaultdict"): lambda *factory: {},
        ("torch", "Size"): tuple,
    }

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8")

    def find_class(self, module: str, name: str) -> Any:
        """A new function or class each time, since a pickle can also set attributes on what it is given."""
        if build := self.builders.get((module, name)):
            return lambda *arguments: build(*arguments)
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        return type(name, (Inert,), {})


def load_pickle(path: Path) -> Any:
    with parsing(path), open(path, "rb") as file:
        return InertUnpickler(file).load()

"""Import the extension that `--extension MODULE:NAME` names. Nothing else ever imports a user's code."""

import functools
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from megafp8.errors import UserError
from megafp8.extension.definition import Extension


def load_extension(reference: str) -> Extension:
    """An error inside the user's module keeps its traceback."""
    source, _, name = reference.rpartition(":")
    if not source or not name.isidentifier():
        raise UserError(f"--extension {reference} must be MODULE:NAME, as in my_layer.py:EXTENSION.")
    is_file = source.endswith(".py")
    module = _from_file(Path(os.path.expanduser(source)).resolve()) if is_file else _imported(source)
    extension = getattr(module, name, None)
    if not isinstance(extension, Extension):
        others = [key for key, value in vars(module).items() if isinstance(value, Extension)]
        found = f"It has {', '.join(others)}." if others else f"Define {name} = megafp8.Extension(...) there."
        raise UserError(f"--extension {reference}: {source} has no Extension called {name}. {found}")
    return _named(extension, f"{Path(source).name if is_file else source}:{name}")


@functools.cache
def _named(extension: Extension, name: str) -> Extension:
    return extension if extension.own_name else extension.replace(name=name)


@functools.cache
def _from_file(path: Path) -> ModuleType:
    """As for a script, the modules beside it can be imported."""
    if not path.is_file():
        raise UserError(f"--extension names {path}, which is not a file. Every node needs it at that path.")
    _search_in(path.parent)
    # Under its bare name it would hide, or be hidden by, any installed module of that name.
    spec = importlib.util.spec_from_file_location(f"megafp8_extension_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _imported(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise UserError(f"--extension names {name}, which is neither a module's name nor a path that ends in .py.")
    _search_in(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # It is one of the module's own imports that is missing.
            raise
        raise UserError(
            f"--extension names the module {name}, which is neither in {Path.cwd()} nor on Python's path. "
            "Give the path of its .py file, or set PYTHONPATH."
        ) from None


def _search_in(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()

"""Read the values that describe another program's model, and refuse those that are malformed or absurd."""

import reprlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megafp8.checkpoint.reading import parsing, read_json
from megafp8.errors import UserError

MAX_SETTINGS_BYTES = 100_000_000  # Of a JSON file. The index of a model with 100,000 tensors has a tenth of this.
MAX_STORED_LAYERS = 10_000
MAX_STORED_SIZE = 2**31 - 1  # Any other count, such as a width, a length or a number of ranks.
_KEYS_IN_NOTE = 20


def read_values(path: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    with parsing(path):
        size = path.stat().st_size
    if size > MAX_SETTINGS_BYTES:
        raise UserError(
            f"{path} has {size:,} bytes, and a model's description may have at most {MAX_SETTINGS_BYTES:,}. "
            "Check that it is the right file."
        )
    return read_json(path)


class Settings:
    """The values in a model's description, each checked as it is read. A null counts as absent."""

    def __init__(self, source: object, values: Mapping[str, Any]) -> None:
        self.source = source
        self.values = {key: value for key, value in values.items() if value is not None}
        self._read: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        """Unchecked."""
        self._read.add(key)
        return self.values.get(key, default)

    def pass_over(self, *keys: str) -> None:
        """These cannot change the model, whatever their values."""
        self._read.update(keys)

    def notes_on_unread(self, neutral: Mapping[str, Any]) -> list[str]:
        """One note, or none, on the keys that nothing has asked for. Those at their `neutral` values need none."""
        keys = [key for key, value in self.values.items() if key not in self._read and value != neutral.get(key)]
        if not keys:
            return []
        named = [f"{key[:80]} to {_shown(self.values[key])}" for key in keys[:_KEYS_IN_NOTE]]
        if len(keys) > _KEYS_IN_NOTE:
            named.append(f"and {len(keys) - _KEYS_IN_NOTE:,} more")
        return [
            f"{self.source} sets {', '.join(named)}, which megafp8 neither uses nor exports; "
            "check that the model does not depend on that"
        ]

    def count(self, key: str, default: int | None = None, most: int = MAX_STORED_SIZE) -> int:
        value = self.number(key, default)
        if value != int(value):
            raise self.malformed(key, "a whole number")
        if value > most:
            raise self.malformed(key, f"at most {most:,}")
        return int(value)

    def count_from_zero(self, key: str, default: int, most: int = MAX_STORED_SIZE) -> int:
        return 0 if self.get(key) == 0 else self.count(key, default, most)

    def layers(self, key: str, default: int | None = None) -> int:
        return self.count(key, default, most=MAX_STORED_LAYERS)

    def rate(self, key: str, default: float) -> float:
        """Of dropout."""
        value = self.get(key, default)
        if not isinstance(value, int | float) or not 0 <= value < 1:
            raise self.malformed(key, "at least 0 and below 1")
        return float(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= sys.float_info.max:
            raise self.malformed(key, "a number above 0")
        return float(value)

    def switch(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise self.malformed(key, "true or false")
        return bool(value)

    def marks(self, key: str, layers: int) -> list[bool]:
        value = self.get(key)
        if not isinstance(value, list) or len(value) != layers or any(each not in (0, 1) for each in value):
            raise self.malformed(key, f"a list with 0 or 1 for each of {layers} layers")
        return list(map(bool, value))

    def section(self, key: str) -> dict[str, Any]:
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.malformed(key, "an object")
        return value

    def inner(self, key: str) -> "Settings":
        """The values of a section."""
        return Settings(f"{self.source}'s {key[:80]}", self.section(key))

    def choice(self, key: str, *allowed: Any) -> Any:
        """One of the `allowed` values, or the first of them if the key is absent."""
        value = self.get(key, allowed[0])
        if value not in allowed:
            known = " or ".join(repr(each) for each in allowed if each is not None)
            raise self.unsupported(key, f"It needs {known}." if known else "")
        return value

    def unsupported(self, key: str, why: str = "") -> UserError:
        value = _shown(self.values[key])
        return UserError(f"{self.source} sets {key} to {value}, which megafp8 cannot reproduce. {why}".strip())

    def malformed(self, key: str, wanted: str) -> UserError:
        found = _shown(self.values[key]) if key in self.values else "missing"
        return UserError(f"In {self.source}, {key} should be {wanted}, but is {found}. Repair the file.")


def _shown(value: Any) -> str:
    """`repr` would walk all of a value, however large or deep."""
    return reprlib.repr(value)[:80]

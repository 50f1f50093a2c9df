"""Turn the JSON objects of a manifest into dataclasses or named tuples, and name whatever does not fit."""

import dataclasses
import types
import typing
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from megafp8.config import RateConfig
from megafp8.errors import UserError
from megafp8.optim import Schedule

T = TypeVar("T")

_UPGRADE = "which this megafp8 does not know. Upgrade it to the release that wrote the checkpoint."


def record(kind: type[T], values: dict[str, Any], path: Path) -> T:
    """A field that is left out has its default. Call it where `parsing` blames the file for a `ValueError`."""
    hints = typing.get_type_hints(kind)
    require_known(values, hints, path)
    for name, value in values.items():
        if not _fits(value, hints[name]):
            raise ValueError(f"its {name} is {str(value)[:40]!r}")
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        # Code that tests for each known choice would take a later release's for the last of them.
        if (choices := field.metadata.get("choices")) and values.get(field.name, choices[0]) not in choices:
            raise UserError(f"{path} has the {field.name} {str(values[field.name])[:80]!r}, {_UPGRADE}")
    return kind(**values)


def schedule_record(state: dict[str, Any], path: Path) -> Schedule:
    """As `record`, with the rate's flags that it nests."""
    return record(Schedule, state | {"config": record(RateConfig, state["config"], path)}, path)


def require_known(values: Mapping[str, Any], known: Collection[str], path: Path) -> None:
    """What a later release adds may change the meaning of the rest, so it cannot be passed over."""
    if unknown := [name for name in values.keys() if name not in known]:  # noqa: SIM118 (a list must fail here)
        raise UserError(f"{path} has the field {unknown[0][:80]!r}, {_UPGRADE}")


def _fits(value: Any, hint: Any) -> bool:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return True
    if origin in (types.UnionType, typing.Union):
        return any(_fits(value, part) for part in parts)
    if origin is list:
        return isinstance(value, list) and all(_fits(each, parts[0]) for each in value)
    if origin is dict:
        return isinstance(value, dict) and all(_fits(each, parts[1]) for each in value.values())
    if typing.is_typeddict(hint):
        return isinstance(value, dict)
    return isinstance(value, (int, float) if hint is float else hint)

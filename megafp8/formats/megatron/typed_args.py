"""Hold Megatron's saved arguments to the types of our flags of the same names, before anything computes with them."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from megafp8.config.limits import MAX_NUMBER
from megafp8.formats.settings import Settings


def flag_values(args: Settings, fields: Iterable[dataclasses.Field[Any]]) -> dict[str, Any]:
    """Of those of these flags that `args` has, by field name."""
    return {field.name: _value(args, field) for field in fields if field.name in args.values}


def _value(args: Settings, field: dataclasses.Field[Any]) -> Any:
    """Only a number's sign is checked, since Megatron takes values beyond some of our limits."""
    key, value = field.name, args.values[field.name]
    if field.type in (bool, bool | None):
        return args.switch(key)
    if field.type in (str, str | None):
        if not isinstance(value, str):
            raise args.malformed(key, "text")
        return value
    if field.type not in (int, int | None, float, float | None):  # A list, which Megatron may keep as one value.
        return value
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) <= MAX_NUMBER:
        raise args.malformed(key, "a number")
    if value < 0 and not field.metadata["zero_is_off"] and (field.metadata["at_least"] or 0) >= 0:
        raise args.malformed(key, "at least 0")
    if field.type in (float, float | None):
        return value
    if value != int(value):
        raise args.malformed(key, "a whole number")
    return int(value)

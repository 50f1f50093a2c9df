"""Parse a record's JSON, and check the fields that hold its text."""

import json
from typing import Any

from megafp8.preprocess.notes import listed
from megafp8.preprocess.records import Record

MAX_JSON_DEPTH = 500  # Python's parser gives up near 1,000, at a depth that depends on its caller.
TOO_DEEP = f"the JSON is nested more than {MAX_JSON_DEPTH} levels deep."

_QUOTED_CHARS = 16  # On each side of a syntax error.


def parsed(record: Record, keys: tuple[str, ...], example: str = "") -> dict[str, Any]:
    source = record.value
    try:
        value = json.loads(source)
    except json.JSONDecodeError as error:
        raise record.error(syntax_error(error, f" at column {error.pos + 1}")) from None
    except RecursionError:
        raise record.error(TOO_DEEP) from None
    except ValueError as error:
        raise record.error(f"the JSON cannot be read ({error}).") from None
    if len(source) > 2 * MAX_JSON_DEPTH and _is_too_deep(value):
        raise record.error(TOO_DEEP)
    if not isinstance(value, dict):
        example = example or f'{{"{keys[0]}": "..."}}'
        raise record.error(f"expected an object such as {example}, but found {shown(value)}.")
    for key in keys:
        # Of a key that comes twice, the parser keeps the last value. Counting spares most lines a second parse.
        if key in value and source.count(f'"{key}"') > 1:
            pairs = json.loads(source, object_pairs_hook=list)
            values = [each for name, each in pairs if name == key]
            if any(each != values[0] for each in values[1:]):
                raise record.error(f"the key {key!r} comes {len(values)} times. Keep one, or join the texts.")
    return value


def syntax_error(error: json.JSONDecodeError, where: str = "") -> str:
    """It quotes the text, since the parser's own words do not tell a comment from a cut or a stray comma."""
    start = max(error.pos - _QUOTED_CHARS, 0)
    near = error.doc[start : error.pos + _QUOTED_CHARS]
    return f"not valid JSON ({error.msg.removesuffix(' at')}{where}, near {near!r})."


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = [each for each in level if isinstance(each, (dict, list))]
        if not containers:
            return False
        level = [inner for each in containers for inner in (each.values() if isinstance(each, dict) else each)]
    return True


def sequences(record: Record, fields: dict[str, Any], key: str) -> list[str]:
    if key not in fields:
        raise record.error(f"there is no key {key!r}. Keys found: {listed(fields)}. Set --json-keys.")
    texts = fields[key] if isinstance(fields[key], list) else [fields[key]]
    for text in texts:
        if not isinstance(text, str):
            raise record.error(f"{key!r} must be a string or a list of strings, but holds {shown(text)}.")
        try:
            if not text.isascii():
                text.encode()
        except UnicodeEncodeError as error:
            if record.kind == "text":
                record = record._replace(number=record.number + text.count("\n", 0, error.start))
            raise record.error(
                "the text is not valid UTF-8, or has half of a surrogate pair. "
                "Save the file as UTF-8, or name its --encoding."
            ) from None
    return texts


def shown(value: object) -> str:
    return json.dumps(value, default=repr)[:40]

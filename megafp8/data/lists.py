"""Read the lists of datasets and weights that the data flags give, on the command line or in a file."""

import json
import math
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from megafp8.errors import UserError

SPLITS = ("train", "valid", "test")
MAX_LIST_BYTES = 16_000_000
MAX_DATASETS = 100_000  # In one list.
MAX_PREFIX_CHARS = 4096

# A comment, a word in either kind of quotes, or a bare word.
_WORD = re.compile(r"""(#.*)|"([^"]*)"(?!\S)|'([^']*)'(?!\S)|(\S+)""")
_MISSPELT_WEIGHT = re.compile(r"[\d.]+[,;:=% ]")  # As in 0,7 or 70% or 0.7,web.


class Word(NamedTuple):
    text: str
    place: str  # For messages: a flag, or a file and a line.


class Listed(NamedTuple):
    """One dataset of a list. Either all of a list have a weight, or none has."""

    prefix: str
    weight: float | None
    place: str


def from_flag(words: Sequence[str], flag: str) -> list[Listed]:
    return _datasets([Word(word, flag) for word in words], flag)


def from_text_file(path: str) -> list[Listed]:
    """The words of `--data-path`, as they would stand in a script: on any lines, with quotes and comments."""
    words: list[Word] = []
    for number, line in enumerate(_read(path, "--data-args-path").splitlines(), start=1):
        if line:
            _add_words(words, line, f"{path}, line {number}")
    return _datasets(words, str(path))


def from_json_file(path: str) -> dict[str, list[Listed]]:
    """The list of each split that has one."""
    shape = "an object with keys train, valid and test, each a list or a string of words"
    text = _read(path, "--per-split-data-args-path")
    try:
        # An object becomes a tuple of pairs, where a dict would drop a repeated key. A number stays the word it is.
        pairs = json.loads(text, object_pairs_hook=tuple, parse_int=str, parse_float=str, parse_constant=str)
    except json.JSONDecodeError as error:
        found = _shown(text[error.pos : error.pos + 20]) if error.pos < len(text) else "its end"
        raise UserError(
            f"{path}, line {error.lineno}: not valid JSON at {found} ({error.msg}). It must be {shape}, "
            "without comments or trailing commas."
        ) from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply. It must be {shape}.") from None
    if not isinstance(pairs, tuple) or not any(value for _, value in pairs):
        raise UserError(f"{path} must be {shape}.")
    lists, seen = {}, set()
    for split, value in pairs:
        if split not in SPLITS:
            raise UserError(f"{path} has the key {_shown(split)}. It must be {shape}.")
        if split in seen:
            raise UserError(f"{path} has the key {split} twice. Put all its datasets in one list.")
        seen.add(split)
        if value not in (None, "", []):
            place = f"{path}, under {split}"
            lists[split] = _datasets(_json_words(value, place), place)
    return lists


def _json_words(value: Any, place: str) -> list[Word]:
    words: list[Word] = []
    if isinstance(value, str):
        for line in value.splitlines():
            _add_words(words, line, place)
    elif isinstance(value, list) and all(isinstance(word, str) for word in value):
        words += (Word(word, place) for word in value)
    else:
        raise UserError(f'{place}: give a flat list of weights and prefixes, as in [3, "web", 1, "code"].')
    return words


def _read(path: str, flag: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_LIST_BYTES + 1)
        if len(data) > MAX_LIST_BYTES:
            raise UserError(f"{flag} {path} is over the limit of {MAX_LIST_BYTES:,} bytes. Name a list of datasets.")
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise UserError(f"Cannot read {flag} {path}: {error.strerror}.") from None
    except UnicodeError:
        raise UserError(f"Cannot read {flag} {path}: it is not UTF-8. Save it as UTF-8.") from None


def _add_words(words: list[Word], line: str, place: str) -> None:
    for match in _WORD.finditer(line.replace("\ufeff", " ")):  # Files that were joined keep their byte order marks.
        comment, *forms = match.groups()
        if not comment and match.group() != "\\":  # A script's lines end in one.
            words.append(Word(next(form for form in forms if form is not None), place))
        if len(words) > 2 * MAX_DATASETS:
            raise _too_many(place)


def _too_many(place: str) -> UserError:
    return UserError(
        f"{place}: the list is over the limit of {MAX_DATASETS:,} datasets. Join some with `megafp8 merge`."
    )


def _datasets(words: list[Word], place: str) -> list[Listed]:
    """The words are pairs of a weight and a prefix if every other one is a number, and otherwise all prefixes."""
    if not words:
        raise UserError(f"{place}: the list of datasets is empty. Name at least one prefix.")
    weights = [_number(word.text) for word in words[::2]]
    weighted = len(words) % 2 == 0 and None not in weights
    if len(weights if weighted else words) > MAX_DATASETS:
        raise _too_many(place)
    if not weighted:
        _refuse_stray_weights(words)
        return [Listed(_prefix(word), None, word.place) for word in words]
    for word in words[::2]:
        if not 0 <= float(word.text) < math.inf:
            raise UserError(f"{word.place}: a weight must be finite and not negative, and {_shown(word.text)} is not.")
    if not 0 < sum(float(word.text) for word in words[::2]) < math.inf:
        raise UserError(f"{place}: the weights must not be all 0, and their sum must be finite.")
    pairs = zip(words[1::2], weights, strict=True)
    return [Listed(_prefix(word) if weight else word.text, weight, word.place) for word, weight in pairs]


def _refuse_stray_weights(words: list[Word]) -> None:
    """In a list that is not made of pairs, blame the place where the pairs break off."""
    numeric = [word for word in words if _number(word.text) is not None or _MISSPELT_WEIGHT.match(word.text)]
    strays = [word for word in numeric if not os.path.exists(f"{word.text}.idx")]
    for word in strays:
        if _number(word.text) is None:
            raise UserError(
                f"{word.place}: {_shown(word.text)} is neither a weight nor a dataset. "
                "Write each weight as a plain number and a word of its own, as in 0.7 web 0.3 code."
            )
    if strays:
        fix = "Give every dataset one, as WEIGHT PREFIX pairs, or none."
        if bare := next((word for word in words[::2] if _number(word.text) is None), None):
            raise UserError(
                f"{bare.place}: {strays[0].text[:40]} looks like a weight, but {_shown(bare.text)} follows none. {fix}"
            )
        raise UserError(f"{words[-1].place}: {words[-1].text[:40]} looks like a weight, but no dataset follows. {fix}")


def _prefix(word: Word) -> str:
    text = word.text.strip()
    if not text:
        raise UserError(f"{word.place}: a dataset's prefix is empty. Is a variable unset?")
    if len(text) > MAX_PREFIX_CHARS:
        raise UserError(
            f"{word.place}: {_shown(text)} is over the limit of {MAX_PREFIX_CHARS:,} characters for a path."
        )
    # Python reads the stray bytes of a file's name as the surrogates from DC80 to DCFF. No name holds any other.
    if re.search("[\0\ud800-\udc7f\udd00-\udfff]", text):
        raise UserError(f"{word.place}: {_shown(text)} has characters that no path can. Name datasets in plain text.")
    return os.path.expanduser(text)


def _number(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None


def _shown(word: str) -> str:
    """In quotes, so that spaces and invisible characters show."""
    return repr(word if len(word) <= 200 else f"{word[:200]}...")

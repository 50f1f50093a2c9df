"""Cut JSON into records: the items of arrays, or objects that follow one another over several lines each.

A window moves over the text, and `json`'s own decoder parses one value at a time from it. If the value runs past the
window's end, the window doubles and the decoder tries again. So a document means the same here as in JSON Lines.
ijson would not do: it refuses the NaN that `json.dump` writes, turns half of a surrogate pair into "?", and tells
neither a value's line nor its size.

After a syntax error nothing marks where the next document starts, so such errors cannot be skipped.
"""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from megafp8.errors import UserError
from megafp8.preprocess.fields import TOO_DEEP, syntax_error
from megafp8.preprocess.records import Record

_READ_CHARS = 1 << 16
_LONGEST_TOKEN = 16  # An error this near the window's end may be a number, a word or an escape that was cut in two.
_VISIBLE = re.compile(r"[^\s\ufeff]")
_DECODER = json.JSONDecoder()


def json_values(file: TextIO, place: str, limit: int) -> Iterator[Record]:
    window = _Window(file, place, limit)
    while character := window.peek():
        if character == "[":
            yield from _array_items(window)
        else:
            yield window.take_value()


def _array_items(window: "_Window") -> Iterator[Record]:
    window.skip_character()
    while window.peek() != "]":
        yield window.take_value()
        if window.peek() == ",":
            window.skip_character()
        elif window.peek() != "]":
            raise window.error("not valid JSON (the array lacks a ',' or its ']').")
    window.skip_character()


class _Window:
    """The part of a file's text that is in memory, with a position in it and that position's line."""

    def __init__(self, file: TextIO, place: str, limit: int) -> None:
        self._file = file
        self._place = place
        self._limit = limit
        self._text = ""
        self._position = 0
        self._line = 1

    def peek(self) -> str:
        """Move to the next character that is not a space, and return it; nothing at the end of the file."""
        while not (match := _VISIBLE.search(self._text, self._position)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(match.start())
        return match[0]

    def skip_character(self) -> None:
        self._move_to(self._position + 1)

    def take_value(self) -> Record:
        while True:
            try:
                _, end = _DECODER.raw_decode(self._text, self._position)
                break
            except json.JSONDecodeError as error:
                self._widen_or_fail(error)
            except RecursionError:
                raise self.error(TOO_DEEP) from None
            except ValueError as error:
                raise self.error(f"the JSON cannot be read ({error}).") from None
        # The text goes on, not the value: it is checked as a line of JSON is, and is quicker to pass to a worker.
        source = self._text[self._position : end]
        record = Record(self._place, self._line, kind="json", value=source, chars=len(source))
        self._move_to(end)
        return record

    def error(self, cause: str, lines_ahead: int = 0) -> UserError:
        return UserError(f"{self._place} {self._line + lines_ahead}: {cause}")

    def _widen_or_fail(self, error: json.JSONDecodeError) -> None:
        lines_ahead = self._text.count("\n", self._position, error.pos)
        may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_TOKEN
        if may_go_on:
            if len(self._text) - self._position > self._limit:
                raise self.error(f"the document is longer than --max-document-chars {self._limit}.") from None
            if self._read_more():
                return
        raise self.error(syntax_error(error), lines_ahead) from None

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Drop what is behind, and double what is ahead, so that a long value is parsed only a few times."""
        ahead = self._text[self._position :]
        more = self._file.read(max(_READ_CHARS, len(ahead)))
        self._text = ahead + more
        self._position = 0
        return bool(more)

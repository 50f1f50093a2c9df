"""Cut JSON Lines and plain text into records. `limit` is the most characters that one may have."""

from collections.abc import Iterator
from typing import TextIO

from megafp8.preprocess.records import Record

# Files joined with cat keep each one's byte order mark, and some DOS programs end a file with Ctrl-Z.
_AROUND_JSON = "\ufeff\x1a\t\n "
_READ_CHARS = 1 << 20


def json_lines(file: TextIO, place: str, limit: int) -> Iterator[Record]:
    for number, line in _numbered_lines(file, limit):
        if line is None:
            yield Record(place, number, kind="large")
        elif line := line.strip(_AROUND_JSON):
            yield Record(place, number, kind="json", value=line, chars=len(line))


def whole_text(file: TextIO, place: str, limit: int) -> Iterator[Record]:
    blocks = []
    unread = limit + 1
    # One read of that size would allocate it all, however short the file is.
    while block := file.read(min(unread, _READ_CHARS)):
        blocks.append(block)
        unread -= len(block)
    as_read = "".join(blocks)
    text = as_read.rstrip("\n")  # Editors differ in how many line breaks they leave at the end.
    if text:
        text += "\n"
    yield Record(place, number=1, kind="text", value=text, chars=len(as_read))


def text_lines(file: TextIO, place: str, limit: int) -> Iterator[Record]:
    """Each line that is not blank."""
    for number, line in _numbered_lines(file, limit):
        if line is None:
            yield Record(place, number, kind="large")
        elif not line.isspace():
            yield _text_record(place, number, [line])


def paragraphs(file: TextIO, place: str, limit: int) -> Iterator[Record]:
    """Each stretch of lines that are not blank.

    A paragraph is reported as soon as it passes the limit. The rest of it is then read, but not kept.
    """
    lines: list[str] = []
    first_number = 0
    chars = 0
    too_long = False
    for number, line in _numbered_lines(file, limit):
        if line is not None and line.isspace():
            if lines:
                yield _text_record(place, first_number, lines)
            lines = []
            chars = 0
            too_long = False
        elif not too_long:
            if not lines:
                first_number = number
            if line is None or chars + len(line) > limit + 1:  # The last line break does not count.
                yield Record(place, first_number, kind="large")
                lines = []
                too_long = True
            else:
                lines.append(line)
                chars += len(line)
    if lines:
        yield _text_record(place, first_number, lines)


def _text_record(place: str, number: int, lines: list[str]) -> Record:
    text = "".join(lines).removesuffix("\n")
    return Record(place, number, kind="text", value=text, chars=len(text))


def _numbered_lines(file: TextIO, limit: int) -> Iterator[tuple[int, str | None]]:
    """A line past the limit comes as None at once, and is read to its end only if the caller goes on."""
    number = 0
    while line := file.readline(limit + 1):
        number += 1
        if len(line) <= limit or line.endswith("\n"):
            yield number, line
            continue
        yield number, None
        while line and not line.endswith("\n"):
            line = file.readline(_READ_CHARS)

"""Open a file as text, whatever its encoding."""

import codecs
import io
import json
from pathlib import Path
from typing import NamedTuple

from megafp8.errors import UserError
from megafp8.preprocess.compression import HEAD_BYTES

_MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")  # What `json.detect_encoding` says of a byte order mark.
_ARCHIVE_MARKS = (b"PK\x03\x04", b"7z\xbc\xaf\x27\x1c", b"Rar!\x1a\x07")
_OTHER_COMPRESSIONS = {b"\x04\x22\x4d\x18": "lz4", b"LZIP\x01": "lzip", b"]\0\0\x80\0": "lzma", b"\x1f\x9d": "compress"}


class OpenText(NamedTuple):
    file: io.TextIOWrapper  # Every line ends in LF.
    start: str  # The first characters, which `file` has yet to give.


def open_text(stream: io.BufferedReader, path: Path, encoding: str | None) -> OpenText:
    """A byte order mark overrides `encoding`.

    Bytes that do not decode become lone surrogates, so that the document that holds them can be named or skipped.
    """
    head = stream.peek(HEAD_BYTES)
    is_tar = head[257:263] in (b"ustar\0", b"ustar ")
    if is_tar or head.startswith(_ARCHIVE_MARKS):
        raise UserError(f"{path} is an archive. Unpack it, and give the folder.")
    for mark, program in _OTHER_COMPRESSIONS.items():
        if head.startswith(mark):
            raise UserError(f"{path} is compressed with {program}. Unpack it, or use gzip, zstd, bzip2 or xz.")

    detected = json.detect_encoding(head)
    if detected in _MARKED_ENCODINGS:
        encoding = detected
    elif not encoding:
        encoding = _unmarked_encoding(head)
    start = head.decode(encoding, errors="ignore")
    is_binary = start.count("\0") > len(start) // 100 + 1
    if is_binary or start.startswith("%PDF-"):
        raise UserError(
            f"{path} is not text. Give JSON Lines, JSON, Parquet, Arrow or plain text, or name its --encoding."
        )

    is_wide = codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))
    errors = "surrogatepass" if is_wide else "surrogateescape"
    return OpenText(io.TextIOWrapper(stream, encoding=encoding, errors=errors), start)


def _unmarked_encoding(head: bytes) -> str:
    """UTF-16 shows in the zero byte of its spaces and Latin letters, which always falls on the same side.

    `json.detect_encoding` looks only at the first character, and prose may start with a curly quote or in Cyrillic.
    """
    even_zeros = head[::2].count(0)
    odd_zeros = head[1::2].count(0)
    fewer, more = sorted((even_zeros, odd_zeros))
    if more > len(head) // 20 + 1 and fewer <= more // 10:
        return "utf-16-le" if odd_zeros > even_zeros else "utf-16-be"
    return "utf-8"

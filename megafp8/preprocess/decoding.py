"""Open a file as text, whatever its compression and encoding."""

import codecs
import io
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from xopen import xopen

from megafp8.errors import UserError

HEAD_BYTES = 1 << 16  # How much of a file is looked at to tell its kind.
_MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")  # What `json.detect_encoding` says of a byte order mark.
_BZIP2_BLOCK_MARKS = (b"1AY&SY", b"\x17rE8P\x90")  # Of a block of data, and of the end of the stream.


class OpenText(NamedTuple):
    file: io.TextIOWrapper  # Every line ends in LF.
    start: str  # The first characters, which `file` has yet to give.


def open_stored(path: Path) -> io.BufferedReader:
    """The file's bytes as they are stored.

    It is opened by descriptor, so it has no name. xopen would trust a name's suffix over the content, and downloads
    often have the wrong one.
    """
    return io.BufferedReader(io.FileIO(os.open(path, os.O_RDONLY)), HEAD_BYTES)


def open_text(stored: io.BufferedReader, path: Path, encoding: str | None) -> OpenText:
    """Unpack and decode. A byte order mark overrides `encoding`.

    Bytes that do not decode become lone surrogates, so that the document that holds them can be named or skipped.
    """
    stream = io.BufferedReader(_unpacked(stored), HEAD_BYTES)
    head = stream.peek(HEAD_BYTES)
    is_zip = head.startswith(b"PK\x03\x04")
    is_tar = head[257:263] in (b"ustar\0", b"ustar ")
    if is_zip or is_tar:
        raise UserError(f"{path} is an archive. Unpack it, and give the folder.")

    detected = json.detect_encoding(head)
    if detected in _MARKED_ENCODINGS:
        encoding = detected
    elif not encoding:
        encoding = _unmarked_encoding(head)
    start = head.decode(encoding, errors="ignore")
    is_binary = start.count("\0") > len(start) // 100 + 1
    if is_binary or start.startswith("%PDF-"):
        raise UserError(f"{path} is not text. Give JSON Lines, JSON, Parquet or plain text, or name its --encoding.")

    is_wide = codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))
    errors = "surrogatepass" if is_wide else "surrogateescape"
    return OpenText(io.TextIOWrapper(stream, encoding=encoding, errors=errors), start)


def _unpacked(stored: io.BufferedReader) -> Any:
    magic = stored.peek(10)
    if magic.startswith(b"BZh") and magic[4:10] not in _BZIP2_BLOCK_MARKS:
        return stored  # Text that starts with the three letters by which xopen knows bzip2.
    from_pzstd = magic.startswith(b"P*M\x18")  # Its files start with a skippable frame, which xopen does not know.
    # Without threads, xopen starts no other program, and reads only as far as it is asked to.
    return xopen(stored, "rb", threads=0, format="zst" if from_pzstd else None)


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

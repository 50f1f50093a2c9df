"""Open a file's bytes, unpacked if they are compressed. Every byte of the file is accounted for, or reading fails."""

import bz2
import io
import lzma
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from xopen import xopen

from megafp8.errors import UserError

HEAD_BYTES = 1 << 16  # How much of a file is looked at to tell its kind.
MAX_COMPRESSION_LAYERS = 4  # A server may compress a file that is compressed already.

_GZIP = re.compile(rb"\x1f\x8b")
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # A frame, or a skippable one such as pzstd writes.
_BZIP2 = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")  # With the mark of a block, since prose may start with "BZh".
_XZ = re.compile(rb"\xfd7zXZ\x00")


def open_stored(path: Path) -> io.BufferedReader:
    """The file's bytes as they are stored.

    It is opened by descriptor, so it has no name. xopen would trust a name's suffix over the content, and downloads
    often have the wrong one.
    """
    # `peek` reads once, and a pipe may answer with a single byte. The inner buffer reads on until it has the head.
    return _buffered(_buffered(io.FileIO(os.open(path, os.O_RDONLY))))


def unpacked(stored: io.BufferedReader, path: Path) -> io.BufferedReader:
    """`stored` itself if it is not compressed."""
    stream = stored
    for _ in range(MAX_COMPRESSION_LAYERS + 1):
        inner = _one_layer(stream)
        if inner is None:
            return stream
        stream = _buffered(inner)
    raise UserError(f"{path} is compressed more than {MAX_COMPRESSION_LAYERS} times over. Unpack it first.")


def _one_layer(stream: io.BufferedReader) -> Any:
    head = stream.peek(HEAD_BYTES)
    # Without threads, xopen starts no other program, and reads only as far as it is asked to.
    if _GZIP.match(head):
        return xopen(stream, "rb", threads=0, format="gz")
    if _ZSTD.match(head):
        return xopen(stream, "rb", threads=0, format="zst")
    if _BZIP2.match(head):
        return _buffered(_EveryStream(stream, bz2.BZ2Decompressor))
    if _XZ.match(head):
        return _buffered(_EveryStream(stream, lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ)))
    return None


def _buffered(file: Any) -> io.BufferedReader:
    return io.BufferedReader(file, HEAD_BYTES)


class _EveryStream(io.RawIOBase):
    """The bzip2 or xz streams of a file, one after another, with any zero bytes between them.

    `bz2.open` and `lzma.open` take a later stream that does not start well for the end of the file, without a word.
    Parallel compressors write many streams, so that can be nearly all of the text.
    """

    def __init__(self, packed: io.BufferedReader, start: Callable[[], bz2.BZ2Decompressor | lzma.LZMADecompressor]):
        self._packed = packed
        self._start = start
        self._decompressor = start()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            block = b""
            if self._decompressor.eof:
                block = self._after_padding()
                if not block:
                    return 0
                self._decompressor = self._start()
            elif self._decompressor.needs_input:
                block = self._packed.read(HEAD_BYTES)
                if not block:
                    raise EOFError("the file ends inside a compressed stream")
            if data := self._decompressor.decompress(block, max_length=len(buffer)):
                buffer[: len(data)] = data
                return len(data)

    def _after_padding(self) -> bytes:
        """The first bytes of whatever follows a stream; none at the end of the file."""
        block = self._decompressor.unused_data.lstrip(b"\0")
        while not block and (more := self._packed.read(HEAD_BYTES)):
            block = more.lstrip(b"\0")
        return block

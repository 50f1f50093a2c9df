"""Find a user's input files, and open each as text whatever its compression and encoding."""

import bz2
import codecs
import glob
import gzip
import importlib
import io
import lzma
import os
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from megafp8.errors import UserError

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson", ".jsonlines")
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
_COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
HEAD_BYTES = 1 << 16  # How much of a file is looked at to tell its kind.


def content_suffix(path: Path) -> str:
    """The suffix under that of the compression: .jsonl for a.JSONL.gz."""
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSED_SUFFIXES else path).suffix.lower()


def find_files(words: Sequence[str]) -> tuple[list[Path], list[Path]]:
    """The files that paths, globs and folders name, in that order and then by name; and those passed over."""
    files: dict[Path, Path] = {}
    passed: list[Path] = []
    for word in words:
        matches = [word] if os.path.exists(word) else sorted(glob.glob(os.path.expanduser(word), recursive=True))
        if not matches:
            raise UserError(f"--input {word} matches no file or folder.")
        for match in map(Path, matches):
            found = [match]
            if match.is_dir():
                inside = sorted(Path(name) for name in glob.glob(f"{glob.escape(str(match))}/**", recursive=True))
                found = [path for path in inside if _is_data(path)]
                passed += [path for path in inside if not path.is_dir() and not _is_data(path)]
            for path in found:
                files.setdefault(path.resolve(), path)
    if not files:
        raise UserError(
            f"{' '.join(words)} holds no JSON Lines, JSON, Parquet or text file. "
            "Name files of other suffixes with a glob, as in 'src/**/*.py'."
        )
    return list(files.values()), [path for path in dict.fromkeys(passed) if path.resolve() not in files]


def _is_data(path: Path) -> bool:
    known = content_suffix(path) in (*JSON_SUFFIXES, *TEXT_SUFFIXES, ".parquet")
    return known and not path.is_dir() and path.stem.lower() not in ("readme", "license")


def optional_module(name: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        package = name.partition(".")[0]
        raise UserError(f"{purpose} needs the {package} package: pip install {package}") from None


class _Zstd(io.RawIOBase):
    """Reads frame after frame. The library's own reader takes a file that was cut short for a complete one."""

    def __init__(self, source: io.BufferedReader) -> None:
        self._library = optional_module("zstandard", "Reading zstd")
        self._source, self._ready = source, memoryview(b"")
        self._frame: Any = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            between = self._frame is None or self._frame.eof
            data = (self._frame and self._frame.unused_data) or self._source.read(1 << 12)
            if not data:
                if between:
                    return 0
                raise EOFError("the compressed data is cut short")
            if between:
                self._frame = self._library.ZstdDecompressor(max_window_size=1 << 31).decompressobj()
            try:
                self._ready = memoryview(self._frame.decompress(data))
            except self._library.ZstdError as error:
                raise OSError(str(error)) from None
        size = min(len(buffer), len(self._ready))
        buffer[:size], self._ready = self._ready[:size], self._ready[size:]
        return size


def _unpacked(raw: io.BufferedReader) -> Any:
    """A decompressing reader if the file starts as a compressed one does, whatever its name."""
    magic = raw.peek(10)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=raw)
    if magic.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):  # A frame, or the skippable one of pzstd.
        return io.BufferedReader(_Zstd(raw))
    if magic.startswith(b"BZh") and magic[4:10] == b"1AY&SY":
        return bz2.BZ2File(raw)
    return lzma.LZMAFile(raw) if magic.startswith(b"\xfd7zXZ") else None


def open_text(raw: io.BufferedReader, path: Path, encoding: str | None) -> tuple[io.TextIOWrapper, str]:
    """The file's text with every line ending in LF, and how it starts.

    Bytes that do not decode become lone surrogates, so that the document that holds them can be named or skipped.
    """
    unpacked = _unpacked(raw)
    stream = raw if unpacked is None else io.BufferedReader(unpacked, HEAD_BYTES)
    head = stream.peek(HEAD_BYTES)
    if head.startswith(b"PK\x03\x04") or head[257:263] in (b"ustar\0", b"ustar "):
        raise UserError(f"{path} is an archive. Unpack it, and give the folder.")
    encoding = _marked_encoding(head) or encoding or _unmarked_encoding(head)
    start = head.decode(encoding, "ignore")
    if start.startswith("%PDF-") or start.count("\0") > len(start) // 100 + 1:
        raise UserError(f"{path} is not text. Give JSON Lines, JSON, Parquet or plain text, or name its --encoding.")
    wide = codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))
    return io.TextIOWrapper(stream, encoding, "surrogatepass" if wide else "surrogateescape"), start


def _marked_encoding(head: bytes) -> str | None:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-8-sig" if head.startswith(codecs.BOM_UTF8) else None


def _unmarked_encoding(head: bytes) -> str:
    """UTF-16 shows in the zero byte of its spaces and Latin letters, which always falls on the same side."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 20 + 1 and min(even, odd) <= max(even, odd) // 10:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"

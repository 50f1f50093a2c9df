"""Find the files that a user's paths, globs and folders name."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from megafp8.errors import UserError

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson", ".jsonlines")
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
_COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")


class FoundFiles(NamedTuple):
    files: list[Path]
    passed_over: list[Path]  # Files in the folders that do not look like data.


def content_suffix(path: Path) -> str:
    """The suffix under that of the compression: .jsonl for a.JSONL.gz."""
    if path.suffix.lower() in _COMPRESSED_SUFFIXES:
        path = path.with_suffix("")
    return path.suffix.lower()


def find_files(words: Sequence[str]) -> FoundFiles:
    """Each file once, in the order of the words and then by name."""
    files: dict[Path, Path] = {}  # By resolved path, so that two names of one file count once.
    others: list[Path] = []
    for word in words:
        for match in _matches(word):
            if not match.is_dir():
                files.setdefault(match.resolve(), match)
                continue
            for path in _files_under(match):
                if _is_data(path):
                    files.setdefault(path.resolve(), path)
                else:
                    others.append(path)
    if not files:
        raise UserError(
            f"{' '.join(words)} holds no JSON Lines, JSON, Parquet or text file. "
            "Name files of other suffixes with a glob, as in 'src/**/*.py'."
        )
    passed_over = [path for path in dict.fromkeys(others) if path.resolve() not in files]
    return FoundFiles(list(files.values()), passed_over)


def _matches(word: str) -> list[Path]:
    if os.path.exists(word):
        return [Path(word)]
    names = sorted(glob.glob(os.path.expanduser(word), recursive=True))
    if not names:
        raise UserError(f"--input {word} matches no file or folder.")
    return [Path(name) for name in names]


def _files_under(folder: Path) -> list[Path]:
    """At any depth, without hidden ones."""
    names = glob.glob(f"{glob.escape(str(folder))}/**", recursive=True)
    return sorted(Path(name) for name in names if not os.path.isdir(name))


def _is_data(path: Path) -> bool:
    known = content_suffix(path) in (*JSON_SUFFIXES, *TEXT_SUFFIXES, ".parquet")
    return known and path.stem.lower() not in ("readme", "license")

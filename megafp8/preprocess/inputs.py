"""Find the files that a user's paths, globs and folders name."""

import fnmatch
import glob
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from megafp8.errors import UserError
from megafp8.preprocess.notes import listed, listed_files
from megafp8.preprocess.saved_datasets import bookkeeping

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson", ".jsonlines")
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
TABLE_SUFFIXES = (".parquet", ".arrow", ".arrows", ".feather")
_COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")


class FoundFiles(NamedTuple):
    files: list[Path]
    passed_over: list[Path]  # What the folders hold that is hidden, or does not look like data.
    split_folders: list[Path]  # Each has all the splits of a saved dataset.


class _Listing(NamedTuple):
    folder: Path
    names: list[str]  # Of all that it holds, but the folders that are entered.


def content_suffix(path: Path) -> str:
    """The suffix under that of the compression: .jsonl for a.JSONL.gz."""
    if path.suffix.lower() in _COMPRESSED_SUFFIXES:
        path = path.with_suffix("")
    return path.suffix.lower()


def find_files(words: Sequence[str]) -> FoundFiles:
    """Each file once, in the order of the words and then by name."""
    files: dict[str, Path] = {}  # By real path, so that two names of one file count once.
    others: dict[str, Path] = {}
    search = _Search()
    try:
        for word in words:
            for match in _matches(word):
                data, rest = search.contents(match) if match.is_dir() else ([match], [])
                for path in data:
                    files.setdefault(os.path.realpath(path), path)
                for path in rest:
                    others.setdefault(os.path.realpath(path), path)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Mend that, or leave it out.") from None
    passed_over = [path for real, path in others.items() if real not in files and real not in search.entered]
    if not files:
        message = f"{listed(words)} holds no JSON Lines, JSON, Parquet, Arrow or text file"
        if passed_over:
            message += f", only {listed_files(passed_over)}"
        raise UserError(f"{message}. Name files of other suffixes with a glob, as in 'src/**/*.py'.")
    return FoundFiles(list(files.values()), passed_over, search.split_folders)


class _Search:
    """Goes through folders at any depth. It follows links, but enters no folder twice, so a loop of them ends."""

    def __init__(self) -> None:
        self.entered: set[str] = set()  # Real paths.
        self.split_folders: list[Path] = []

    def walk(self, top: Path) -> Iterator[_Listing]:
        waiting = [top]
        while waiting:
            folder = waiting.pop()
            real = os.path.realpath(folder)
            if real in self.entered:
                continue
            self.entered.add(real)
            below = []
            names = []
            for name in sorted(os.listdir(folder)):
                path = folder / name
                is_hidden = name.startswith(".") or name == "lost+found"  # Only root may read the latter.
                # A link upwards, such as one to the home folder, would bring in everything beside the input.
                if not is_hidden and path.is_dir() and not Path(real).is_relative_to(path.resolve()):
                    below.append(path)
                else:
                    names.append(name)
            yield _Listing(folder, names)
            waiting += reversed(below)

    def contents(self, top: Path) -> tuple[list[Path], list[Path]]:
        """The files to read, and everything else."""
        data = []
        rest = []
        for folder, names in self.walk(top):
            if "dataset_dict.json" in names:
                self.split_folders.append(folder)
            not_rows = bookkeeping(folder, names)
            for name in names:
                if name not in not_rows and _is_data(folder / name):
                    data.append(folder / name)
                else:
                    rest.append(folder / name)
        return sorted(data), sorted(rest)


def _matches(word: str) -> list[Path]:
    if os.path.lexists(word):
        return [Path(word)]
    pattern = Path(os.path.expanduser(word))
    paths = _expand(pattern) if word else []
    if pattern.name == "**":  # At the end, it stands for files too.
        paths += _expand(pattern / "*")
    names = sorted(map(str, paths))
    if word.endswith("/"):
        names = [name for name in names if os.path.isdir(name)]
    if not names:
        raise UserError(f"--input {word} matches no file or folder.")
    return [Path(name) for name in names]


def _expand(pattern: Path) -> list[Path]:
    """`glob.glob` would follow a loop of links without end, and take a folder that it may not read for empty."""
    found = [Path()]
    for part in pattern.parts:
        folders = [path for path in found if path.is_dir()]
        if part == "**":
            search = _Search()
            found = [listing.folder for top in folders for listing in search.walk(top)]
        elif glob.escape(part) == part:
            found = [folder / part for folder in folders if os.path.lexists(folder / part)]
        else:
            found = [folder / name for folder in folders for name in fnmatch.filter(os.listdir(folder), part)]
            if not part.startswith("."):
                found = [path for path in found if not path.name.startswith(".")]
    return found


def _is_data(path: Path) -> bool:
    known = content_suffix(path) in (*JSON_SUFFIXES, *TEXT_SUFFIXES, *TABLE_SUFFIXES)
    if not known or path.name.startswith(".") or path.stem.lower() in ("readme", "license"):
        return False
    # A link that leads nowhere raises an error here, since it stands for data that is missing.
    return stat.S_ISREG(path.stat().st_mode)

"""Join a folder's token datasets into one."""

import os
from pathlib import Path
from typing import NamedTuple

from megafp8.data.indexed import IndexedDataset, writing
from megafp8.errors import UserError


class Merged(NamedTuple):
    datasets: int
    documents: int
    tokens: int
    left_out: list[str]  # Names in the folder that are no part of a dataset. A folder's ends in a slash.


def merge(folder: Path, prefix: str) -> Merged:
    """The datasets follow each other in the order of their names."""
    if not os.path.basename(prefix):
        raise UserError(f"--output-prefix {prefix} has no name for the files. Add one, as in {prefix}all.")
    parts, left_out = _contents(folder)
    if not parts:
        raise UserError(
            f"{folder} holds no .bin and .idx files. Those in its subfolders, and hidden ones, do not count."
        )
    inputs = {os.path.realpath(part + suffix) for part in parts for suffix in (".bin", ".idx")}
    if inputs & {os.path.realpath(prefix + suffix) for suffix in (".bin", ".idx")}:
        raise UserError(f"--output-prefix {prefix} is one of the datasets in {folder}. Write to another folder.")
    dtype = IndexedDataset(parts[0]).dtype
    for dataset in map(IndexedDataset, parts):
        dataset.verify()
        if dataset.dtype != dtype:
            raise UserError(
                f"{dataset.prefix} stores {dataset.dtype} ids and {parts[0]} {dtype}, so their tokenizers differ. "
                "Preprocess both with the same one."
            )
    with writing(prefix, dtype) as writer:
        for part in parts:
            writer.add_dataset(IndexedDataset(part))
    return Merged(len(parts), writer.documents, writer.tokens, left_out)


def _contents(folder: Path) -> tuple[list[str], list[str]]:
    """The prefixes of the datasets, and the names of all else."""
    try:
        names = sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(f"--input {folder} is not a folder. Name the one that holds the .bin and .idx files.") from None
    except OSError as error:
        raise UserError(f"Cannot read --input {folder}: {error.strerror}.") from None
    prefixes, others = set(), []
    for name in names:
        if name.endswith((".bin", ".idx")) and not name.startswith("."):
            prefixes.add(str(folder / name)[:-4])
        else:
            others.append(f"{name}/" if os.path.isdir(folder / name) else name)
    # Those that may hold tokens come first, in case the list is cut short.
    others.sort(key=lambda name: not name.lower().endswith(("/", ".bin", ".idx")))
    return sorted(prefixes), others

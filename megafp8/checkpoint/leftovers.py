"""Clear from a `--save` folder what a killed job left, and nothing else."""

import os
import re
from pathlib import Path

from megafp8.checkpoint import manifest
from megafp8.console import warn_alone
from megafp8.files import SCRATCH

_TOKEN = "[0-9a-f]{8}"
# After `SCRATCH`: a checkpoint that was being written, replaced, pruned or abandoned.
_CHECKPOINT = re.compile(rf"\d+(-{_TOKEN}(\.old)?|\.pruned|\.abandoned)")
# After `SCRATCH`: a probe, a save's tracker, and the draft of a small file in this release's form and the first's.
_FILE = re.compile(rf"probe-{_TOKEN}|\d+-{_TOKEN}\.txt|.+\.{_TOKEN}|{_TOKEN}\..+")
_RANK_FILE = re.compile(r"rank_\d+\.safetensors")


def clear_leftovers(root: Path, untouched_since: float | None = None) -> None:
    """Where another job may be at work, only those last written before that time go. A failure is a warning."""
    for path in sorted(root.glob(f"{SCRATCH}*")):
        try:
            if not _is_ours(path):
                continue
            if untouched_since is not None and _last_written(path) >= untouched_since:
                continue
            if _is_folder(path):
                _remove_checkpoint(path)
            else:
                path.unlink()  # Of a link, only the name is ours.
        except FileNotFoundError:
            continue  # Its job has finished with it.
        except OSError as error:
            warn_alone(f"Cannot clear away {path}, which an earlier job left: {error.strerror}. Look, then remove it.")


def _is_ours(path: Path) -> bool:
    name = path.name.removeprefix(SCRATCH)
    return bool(_CHECKPOINT.fullmatch(name) or (_FILE.fullmatch(name) and not _is_folder(path)))


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _last_written(path: Path) -> float:
    inside = list(path.iterdir()) if _is_folder(path) else []
    return max(each.lstat().st_mtime for each in (path, *inside))


def _remove_checkpoint(folder: Path) -> None:
    """Its manifest may not be written yet, so its files are known by their names. Any other keeps the folder."""
    for path in folder.iterdir():
        if path.name == manifest.TOKENIZER and _is_folder(path):
            for name in os.listdir(path):
                (path / name).unlink()
            path.rmdir()
        elif path.name in (manifest.NAME, manifest.HISTORY) or _RANK_FILE.fullmatch(path.name):
            path.unlink()
    folder.rmdir()

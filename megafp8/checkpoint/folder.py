"""The names in a folder of checkpoints, as Megatron's: `iter_0000100/`, and a text file that names the latest."""

import os
import re
from pathlib import Path

TRACKER = "latest_checkpointed_iteration.txt"
ABANDONED = ".abandoned-"  # After a step's name: it is whole, and is on another line than the folder's.
PRUNED = ".pruned-"  # After a step's name: what pruning has left of it.
_TRACKER_BYTES = 1024  # More than a number takes in any encoding.


def step_folder(root: Path, iteration: int) -> Path:
    return root / f"iter_{iteration:07d}"


def saved_steps(root: Path) -> list[int]:
    """In ascending order. A save that did not finish has another name."""
    if not root.is_dir():
        return []
    matches = (re.fullmatch(r"iter_(\d{7}|[1-9]\d{7,})", name, re.ASCII) for name in os.listdir(root))
    return sorted(int(match[1]) for match in matches if match)


def renamed(step: Path, mark: str) -> Path:
    """Give a step's folder a name that no launch takes for a step's, and return it."""
    return step.rename(step.with_name(f"{step.name}{mark}{os.urandom(4).hex()}"))


def marked(root: Path, mark: str) -> list[Path]:
    """The folders that were `renamed` with this mark."""
    return sorted(root.glob(f"iter_{'[0-9]' * 7}*{mark}{'[0-9a-f]' * 8}"))


def read_tracker(root: Path) -> str | None:
    """A shell or an editor may have added a byte order mark, or written UTF-16, so only the ASCII letters count."""
    if not (root / TRACKER).is_file():
        return None
    with open(root / TRACKER, "rb") as file:
        return file.read(_TRACKER_BYTES).decode("ascii", errors="ignore").replace("\0", "").strip()

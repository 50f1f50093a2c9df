"""A folder of checkpoints, laid out as Megatron's: `iter_0000100/`, and a text file that names the latest."""

import os
import re
from pathlib import Path

from megafp8.errors import UserError

TRACKER = "latest_checkpointed_iteration.txt"


def step_folder(root: Path, iteration: int) -> Path:
    return root / f"iter_{iteration:07d}"


def saved_steps(root: Path) -> list[int]:
    """In ascending order. A save that did not finish has another name."""
    if not root.is_dir():
        return []
    matches = (re.fullmatch(r"iter_(\d{7,})", name) for name in os.listdir(root))
    return sorted(int(match[1]) for match in matches if match)


def candidates(root: Path, step: int | None) -> list[Path]:
    """The checkpoint that the folder offers, then the older ones to fall back on. The first may be missing."""
    steps = saved_steps(root)
    tracked = (root / TRACKER).is_file()
    if step is not None and (steps or tracked):
        if step not in steps:
            listed = ", ".join(map(str, steps)) or "none"
            raise UserError(f"--ckpt-step {step} is not in {root}. Its steps are: {listed}.")
        return [step_folder(root, step)]
    named = _read_tracker(root) if tracked else ""
    if named == "release":
        return [root / named]
    if named.isdecimal():
        latest = int(named)
        steps = [*(older for older in steps if older < latest), latest]
    elif named or (tracked and not steps):
        raise UserError(f"{root / TRACKER} should hold a step number, but holds {named[:40]!r}. Repair or remove it.")
    return [step_folder(root, iteration) for iteration in reversed(steps)]


def _read_tracker(root: Path) -> str:
    """A shell or an editor may have added a byte order mark, or written UTF-16, so only the ASCII letters count."""
    text = (root / TRACKER).read_bytes().decode("ascii", errors="ignore")
    return text.replace("\0", "").strip()

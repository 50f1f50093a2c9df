"""The two ways in which a step loses its plain name: it is set aside whole, or it is pruned.

The plain `iter_N` names of a folder hold one line, so that a relaunch, a fallback and a rollback can take any of them.
Nothing but pruning deletes, and that only the files which an ancestor's manifest lists. A kill may cut either anywhere.
"""

import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from megafp8.checkpoint import manifest
from megafp8.checkpoint.folder import ABANDONED, PRUNED, TRACKER, marked, renamed, saved_steps, step_folder
from megafp8.checkpoint.history import History, Line
from megafp8.checkpoint.listing import Listing
from megafp8.config import CheckpointConfig
from megafp8.errors import UserError
from megafp8.files import replace_synced, sync_folder


def ancestors(root: Path, line: Line, since: int = 0) -> list[int]:
    """The folder's steps that are on this line, in ascending order. Of those before step `since`, only the newest.

    Each step costs a read, and a folder may hold thousands, so what a save asks does not go further back than it must.
    """
    found = []
    for step in _newest_first(root):
        if _is_on(line, root, step):
            found.append(step)
            if step < since:
                break
    return found[::-1]


def with_ancestors(root: Path, history: History) -> History:
    """Format version 1 recorded none. If the checkpoint is one of the folder's steps, the folder tells them."""
    if not history.is_inferred:
        return history
    listing = _listing(root)
    return (listing.steps.get(history.step) == history and listing.history(history.step)) or history


def set_aside_others(root: Path, line: Line, now: int) -> list[Path]:
    """Rename the steps that are not on the line of a state at step `now`, and return their new names.

    An earlier step that has no history stays: it may be the Megatron checkpoint that the line began with.
    """
    steps = _listing(root).steps
    kept = [step for step, each in steps.items() if line.includes(each) or (each is None and step <= now)]
    others = sorted(steps.keys() - kept)
    if not others:
        return []
    try:
        if kept:
            replace_synced(root / TRACKER, str(kept[-1]).encode())
        else:
            (root / TRACKER).unlink(missing_ok=True)
        moved = [renamed(step_folder(root, step), ABANDONED) for step in reversed(others)]
        sync_folder(root)
    except OSError as error:
        raise UserError(
            f"Cannot set aside the checkpoints in {root} that do not lead to step {now}: {error.strerror}. "
            "Mend that, then launch again."
        ) from None
    return moved[::-1]


def prune(root: Path, line: Line, config: CheckpointConfig, protected: Collection[int]) -> list[str]:
    """Remove the ancestors that the flags do not keep. Returns warnings, since no failure here is worth the run."""
    if not (config.keep_checkpoints or config.save_retain_interval):
        return []
    warnings: list[str] = []
    try:
        unfinished, surplus = marked(root, PRUNED), _surplus(root, line, config, protected)
    except (OSError, UserError) as error:
        return [f"Nothing was pruned. {error}"]
    for remains in unfinished:  # Of a job that was killed while it pruned. Any failure has had its warning.
        with contextlib.suppress(OSError, UserError):
            _empty(remains, _own_files(remains))
    for step in surplus:
        warnings += _prune_step(step_folder(root, step))
    return warnings


def _surplus(root: Path, line: Line, config: CheckpointConfig, protected: Collection[int]) -> list[int]:
    """The ancestors to prune, oldest first. The history of an older step that stays anyway is not read."""
    to_keep, interval = config.keep_checkpoints or 1, config.save_retain_interval
    surplus = []
    for step in _newest_first(root):
        stays = step in protected or (interval and step % interval == 0)
        if to_keep and _is_on(line, root, step):
            to_keep -= 1
        elif not to_keep and not stays and _is_on(line, root, step):
            surplus.append(step)
    return surplus[::-1]


def _is_on(line: Line, root: Path, step: int) -> bool:
    return line.includes(manifest.stored_history(step_folder(root, step)))


def _newest_first(root: Path) -> list[int]:
    with _reading():
        return saved_steps(root)[::-1]


def _listing(root: Path) -> Listing:
    with _reading():
        return Listing.of(root)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from None


def _prune_step(folder: Path) -> list[str]:
    try:
        if folder.is_symlink():  # Someone moved the step to other storage, and there it stays.
            folder.unlink()
            return []
        files = _own_files(folder)
        folder = renamed(folder, PRUNED)  # First, so that a kill cannot leave half a checkpoint under a step's name.
        _empty(folder, files)
    except (OSError, UserError) as error:
        return [f"Cannot prune {folder}, which is now yours to remove: {getattr(error, 'strerror', None) or error}"]
    return [f"Pruning has left the files that are not the checkpoint's own in {folder}."] if folder.exists() else []


def _own_files(folder: Path) -> list[str]:
    """The manifest comes last, since it is the record of what is left to do."""
    if not os.path.lexists(folder / manifest.NAME):
        return []
    content = manifest.read(folder)
    history = [] if content["history"]["command"] is None else [manifest.HISTORY]
    return [*content["files"], *history, manifest.NAME]


def _empty(folder: Path, files: list[str]) -> None:
    for name in files:
        if not (folder / name).parent.is_symlink():  # What lies behind a link may serve others too.
            (folder / name).unlink(missing_ok=True)
    for each in (folder / manifest.TOKENIZER, folder):
        with contextlib.suppress(OSError):  # It holds something of the user's.
            each.rmdir()

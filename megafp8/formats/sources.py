"""Find the checkpoints that a command reads together, and keep what it writes apart from them."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from megafp8.checkpoint.interface import Checkpoint
from megafp8.errors import UserError
from megafp8.formats.detect import Place, open_checkpoint, open_folder


def open_sources(names: Sequence[str], last: int | None) -> list[Checkpoint]:
    """What each name means. With `last`, that many steps of each run, oldest first."""
    if last is None:
        return [open_checkpoint(name) for name in names]
    return [open_folder(path) for name in names for path in _last_steps(name, last)]


def require_apart(output: Path, sources: Sequence[Checkpoint]) -> None:
    """Beside a run's steps is a fine place, unless the run would take it for one of them."""
    real = Path(os.path.realpath(output))
    if re.fullmatch(r"iter_\d{7,}", real.name):
        raise UserError(f"--output {output} has the name of a run's step, and would be taken for one. Choose another.")
    for source in sources:
        if real.is_relative_to(os.path.realpath(source.path)):
            raise UserError(f"--output {output} lies in the checkpoint {source.path}. Name a folder outside it.")


def _last_steps(name: str, count: int) -> list[Path]:
    """Of the run's own line, so none that a branch or a rollback left behind."""
    place = Place.of(name)
    steps = place.listing.offered()
    if not steps and (place.is_checkpoint or place.is_hub_name):
        raise UserError(f"--last chooses among a run's steps, but {name} is no --save folder. Name one, or drop it.")
    if not steps:
        raise place.no_checkpoint()
    if len(steps) < count:
        raise UserError(f"--last is {count}, but the run in {name} has kept only {len(steps)} step(s). Lower it.")
    return steps[:count][::-1]

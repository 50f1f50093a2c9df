"""The steps whose samples a run passes over, and the file in `--save` that records its rollbacks."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from megafp8.config import Config
from megafp8.config.batches import BatchSchedule
from megafp8.errors import UserError
from megafp8.files import replace_synced

FILE, VERSION = "rollbacks.json", 1


class Rollback(NamedTuple):
    """A skipped step still counts and consumes its samples, so no later step moves in the data."""

    at_step: int  # The last spike before it.
    to_step: int  # The checkpoint it went back to.
    retry: int  # Rollbacks before it at this place in the data.
    first_step: int  # The skipped steps, both ends included.
    last_step: int
    first_sample: int
    samples: int


def write_rollbacks(folder: Path, rollbacks: Sequence[Rollback]) -> None:
    """A folder has no such file until it has had a rollback."""
    if rollbacks or (folder / FILE).exists():
        content = {"version": VERSION, "rollbacks": [each._asdict() for each in rollbacks]}
        replace_synced(folder / FILE, json.dumps(content, indent=1).encode())


def read_rollbacks(folder: Path) -> list[Rollback]:
    path = folder / FILE
    try:
        content = json.loads(path.read_bytes())
        version = content["version"]
        if version <= VERSION:
            return [Rollback(**{name: int(value) for name, value in each.items()}) for each in content["rollbacks"]]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        raise UserError(f"Cannot read {path}. Remove it; checkpoints hold the rollbacks before them.") from None
    raise UserError(f"{path} has version {version}, and this megafp8 reads up to {VERSION}. Upgrade it.")


def skipped_samples(config: Config) -> list[range]:
    """Positions in the training stream that `--iterations-to-skip` and the rollbacks so far pass over."""
    batches = BatchSchedule.of(config)
    rollbacks = read_rollbacks(Path(config.checkpoint.save)) if config.checkpoint.save else []
    return [
        *(range(batches.samples_after(i - 1), batches.samples_after(i)) for i in config.control.iterations_to_skip),
        *(range(each.first_sample, each.first_sample + each.samples) for each in rollbacks),
    ]

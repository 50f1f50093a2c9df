"""Which of the checkpoints in `--save` belong to this launch, and to the run's present line of steps."""

import contextlib
import hashlib
import os
from pathlib import Path

from megafp8.checkpoint.folder import TRACKER, saved_steps, step_folder
from megafp8.checkpoint.interface import Progress
from megafp8.config import Config
from megafp8.config.batches import BatchSchedule
from megafp8.config.config import sections
from megafp8.errors import UserError
from megafp8.files import replace_synced
from megafp8.formats.detect import open_folder


def launch_identity(config: Config) -> str:
    """The same for every attempt of one torchrun job. Its run id alone would not do, since that has a default."""
    job = [os.environ.get(name) for name in ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")]
    return hashlib.sha256(repr([job, *(getattr(config, name) for name in sections())]).encode()).hexdigest()[:16]


def stored_progress(path: Path) -> Progress | None:
    """None also if the checkpoint is damaged, which is for its reader to report."""
    with contextlib.suppress(UserError):
        return open_folder(path).progress
    return None


def set_aside_later(root: Path, step: int) -> list[Path]:
    """Rename the checkpoints past `step`, so that no rollback, fallback or restart takes their weights for ours."""
    later, suffix = [step_folder(root, each) for each in saved_steps(root) if each > step], os.urandom(4).hex()
    try:
        if later and step_folder(root, step).exists():
            replace_synced(root / TRACKER, str(step).encode())
        return [path.rename(path.with_name(f"{path.name}.abandoned-{suffix}")) for path in later]
    except OSError as error:
        raise UserError(f"Cannot rename the checkpoints past step {step} in {root}: {error.strerror}.") from None


def earliest_replayable(root: Path, now: Progress, batches: BatchSchedule) -> int:
    """The oldest saved step from which today's batch sizes lead to `now`. From an older one, steps would shift."""
    for step in reversed([each for each in saved_steps(root) if each < now.iteration]):
        if then := stored_progress(step_folder(root, step)):
            if samples_after(now.iteration, then, batches) != now.consumed_samples:
                break
            now = then
    return now.iteration


def samples_after(step: int, start: Progress, batches: BatchSchedule) -> int:
    consumed = start.consumed_samples
    for _ in range(start.iteration, step):
        consumed += batches.size_at(consumed)
    return consumed

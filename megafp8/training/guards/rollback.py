"""Go back to the checkpoint before a spike, in the same process, and pass over the samples around it."""

import shutil
from pathlib import Path
from typing import Any

from megafp8.checkpoint import manifest
from megafp8.checkpoint.folder import TRACKER, saved_steps, step_folder
from megafp8.console import warn
from megafp8.errors import DamagedCheckpoint, RunFailed, UserError
from megafp8.files import SCRATCH, replace_synced
from megafp8.formats.detect import open_folder
from megafp8.training.guards import skips
from megafp8.training.guards.skips import Rollback
from megafp8.training.guards.spikes import WINDOW
from megafp8.training.lineage import earliest_replayable, samples_after
from megafp8.training.run import Run

STREAK = 3  # Spikes in a row that call for a rollback.
STEPS_AHEAD = 4  # Skipped after the last spike. Each retry doubles them, and reaches twice as far back.


class Rollbacks:
    """All ranks call each method together. What the folder holds is read by rank 0 alone."""

    def __init__(self, run: Run) -> None:
        self._run, self._control, save = run, run.control, run.config.checkpoint.save
        trains = not run.config.eval.skip_train  # A job that only evaluates leaves the folder to the one that trains.
        self._root = Path(save).expanduser() if save and trains else None
        self.history = [Rollback(**each) for each in run.progress.extras.get("rollbacks", ())]
        recorded, self._earliest = [], 0
        with self._control.agreed():
            if self._root and self._control.rank == 0 and saved_steps(self._root):
                recorded = skips.read_rollbacks(self._root)  # It is ahead of the checkpoints until the next save.
                if run.config.control.spike_action == "rollback":
                    self._earliest = earliest_replayable(self._root, run.progress, run.batches)
            elif self._root and self._control.rank == 0:
                (self._root / skips.FILE).unlink(missing_ok=True)  # Another run's, whose checkpoints are gone.
        self.history = max(self.history, self._control.gather(recorded)[0], key=len)

    def state_dict(self) -> list[dict[str, Any]]:
        return [each._asdict() for each in self.history]

    def skips(self, step: int) -> bool:
        return any(each.first_step <= step <= each.last_step for each in self.history)

    def targets(self) -> list[int]:
        """The folder's own checkpoints up to the present step, oldest first."""
        root, now, steps = self._root, self._run.progress.iteration, []
        if root and self._control.rank == 0:
            steps = [step for step in manifest.native_steps(root) if self._earliest <= step <= now]
        return self._control.gather(steps)[0]

    def protected(self, last_update: int) -> list[int]:
        """The checkpoints that a rollback may yet need. The last update is untried, and may prove the bad one."""
        targets, unsettled = self.targets(), self._unsettled()
        before = [step for step in targets if step < last_update]
        return (before[-1:] or targets[:1]) + ([unsettled.to_step] if unsettled else [])

    def go_back(self, last_update: int) -> Rollback:
        """Replace the run's state with one from before `last_update`, the suspect if the samples are not."""
        run, unsettled, now = self._run, self._unsettled(), self._run.progress.iteration
        retry = unsettled.retry + 1 if unsettled else 0
        if retry >= run.config.control.max_rollbacks:
            raise RunFailed(
                f"The loss still spikes at step {now} after {retry} rollbacks there, so nothing more was saved. Look "
                "at the data with `megafp8 samples`; then lower --lr, or give --iterations-to-skip or --max-rollbacks."
            )
        first, last = last_update - (2**retry - 1), min(now + STEPS_AHEAD * 2**retry, run.batches.iterations)
        targets = self.targets()
        preferred = [step for step in reversed(targets) if step < first]
        target = self._load(preferred + [step for step in targets if first <= step <= now - STREAK])
        first = max(first, target + 1)
        start, stop = (samples_after(step, run.progress, run.batches) for step in (first - 1, last))
        self.history.append(Rollback(now, target, retry, first, last, start, stop - start))
        self._record(target, [step for step in targets if step > target])
        return self.history[-1]

    def _unsettled(self) -> Rollback | None:
        """The last rollback, until the run is well past it."""
        latest = self.history[-1] if self.history else None
        return latest if latest and self._run.progress.iteration <= latest.last_step + WINDOW else None

    def _load(self, steps: list[int]) -> int:
        """Restore the first of these checkpoints that is whole."""
        assert self._root
        for step in steps:
            try:
                with self._control.agreed():
                    checkpoint = open_folder(step_folder(self._root, step))
                self._run.rewind(checkpoint)
                return step
            except DamagedCheckpoint as error:
                warn(self._control, f"{error} Trying another checkpoint.")
        raise RunFailed(f"The loss spiked, and {self._root} has no whole checkpoint from before. Restore one there.")

    def _record(self, target: int, abandoned: list[int]) -> None:
        """In an order that a kill can cut anywhere: the next launch then meets the spike again, or skips it."""
        root = self._root
        with self._control.agreed():
            if root and self._control.rank == 0:
                try:
                    replace_synced(root / TRACKER, str(target).encode())
                    for step in abandoned:  # They hold the updates that were just undone.
                        shutil.rmtree(step_folder(root, step).rename(root / f"{SCRATCH}{step}.abandoned"))
                    replace_synced(root / skips.FILE, skips.encode_rollbacks(self.history))
                except OSError as error:
                    raise UserError(
                        f"Cannot record a rollback in {root}: {error.strerror}. Mend that, then launch again."
                    ) from None

"""Go back to the checkpoint before a spike, in the same process, and pass over the samples around it."""

from typing import Any

from megafp8.checkpoint.folder import step_folder
from megafp8.checkpoint.interface import Checkpoint
from megafp8.console import warn
from megafp8.data.loader import build_streams
from megafp8.errors import DamagedCheckpoint, RunFailed, UserError
from megafp8.formats.detect import open_folder
from megafp8.training.guards import skips
from megafp8.training.guards.skips import Rollback
from megafp8.training.guards.spikes import WINDOW
from megafp8.training.lineage import Lineage
from megafp8.training.run import Run

STREAK = 3  # Spikes in a row that call for a rollback.
STEPS_AHEAD = 4  # Skipped after the last spike. Each retry doubles them, and reaches twice as far back.


class Rollbacks:
    """All ranks call each method together. What the folder holds is read by rank 0 alone."""

    def __init__(self, run: Run, lineage: Lineage) -> None:
        self._run, self._control, self._lineage = run, run.control, lineage
        self.history = [Rollback(**each) for each in run.progress.extras.get("rollbacks", ())]
        recorded = []
        with self._control.agreed():
            if lineage.root and self._control.rank == 0 and run.origin.goes_on:  # Otherwise it is another line's.
                recorded = skips.read_rollbacks(lineage.root)  # It is ahead of the checkpoints until the next save.
        self.history = max(self.history, self._control.from_first(recorded), key=len)

    def state_dict(self) -> list[dict[str, Any]]:
        return [each._asdict() for each in self.history]

    def skips(self, step: int) -> bool:
        return any(each.first_step <= step <= each.last_step for each in self.history)

    def targets(self, since: int = 0) -> list[int]:
        """The line's checkpoints from the last launch that branched or changed the training on, oldest first.

        Of those before step `since`, only the newest.
        """
        boundary = self._run.line.boundary or 0
        return [step for step in self._lineage.saved_steps(since) if step >= boundary]

    def protected(self, last_update: int) -> list[int]:
        """The checkpoints that a rollback may yet need. The last update is untried, and may prove the bad one."""
        unsettled = self._unsettled()
        return self.targets(since=last_update)[:1] + ([unsettled.to_step] if unsettled else [])

    def go_back(self, last_update: int) -> Rollback:
        """Replace the run's state with one from before `last_update`, the suspect if the samples are not."""
        run, unsettled, now = self._run, self._unsettled(), self._run.progress.iteration
        retry = unsettled.retry + 1 if unsettled else 0
        if retry >= run.config.control.max_rollbacks:
            raise RunFailed(
                f"The loss still spikes at step {now} after {retry} rollbacks there, so nothing more was saved. Look "
                "at the data with `megafp8 samples`; then lower --lr, or give --iterations-to-skip or --max-rollbacks."
            )
        first, last = last_update - (2**retry - 1), min(now + STEPS_AHEAD * 2**retry, run.last_step)
        targets = self.targets()
        preferred = [step for step in reversed(targets) if step < first]
        target = self._load(preferred + [step for step in targets if first <= step <= now - STREAK])
        first = max(first, target + 1)
        start, stop = (
            run.batches.samples_after(step - target, run.progress.consumed_samples) for step in (first - 1, last)
        )
        self.history.append(Rollback(now, target, retry, first, last, start, stop - start))
        self.settle_folder()
        return self.history[-1]

    def settle_folder(self) -> None:
        """Make the folder hold the run's line alone, and its rollbacks.

        A kill can cut this anywhere. The next launch then meets the spike again, or skips it.
        """
        self._lineage.set_aside_others()
        with self._control.agreed():
            if (root := self._lineage.root) and self._control.rank == 0:
                try:
                    skips.write_rollbacks(root, self.history)
                except OSError as error:
                    raise UserError(
                        f"Cannot record the rollbacks in {root}: {error.strerror}. Mend that, then launch again."
                    ) from None

    def _unsettled(self) -> Rollback | None:
        """The last rollback, until the run is well past it."""
        latest = self.history[-1] if self.history else None
        return latest if latest and self._run.progress.iteration <= latest.last_step + WINDOW else None

    def _load(self, steps: list[int]) -> int:
        """Restore the first of these checkpoints that is whole."""
        root, boundary, now = self._lineage.root, self._run.line.boundary, self._run.progress
        assert root
        for step in steps:
            try:
                with self._control.agreed():
                    checkpoint = open_folder(step_folder(root, step), self._control, self._run.config)
                    fits = step == boundary or self._replays(checkpoint, now.iteration, now.consumed_samples)
                if fits:
                    self._run.rewind(checkpoint)
                    return step
            except DamagedCheckpoint as error:
                warn(self._control, f"{error} Trying another checkpoint.")
        since = f" and since step {boundary}, where a launch branched or changed the training" if boundary else ""
        raise RunFailed(
            f"The loss spiked, and {root} has no whole checkpoint from before{since}. "
            "Restore one there, or name an earlier one with --ckpt-step."
        )

    def _replays(self, checkpoint: Checkpoint, step: int, consumed: int) -> bool:
        """Whether today's batch sizes and data lead from it to `step`. Format version 1 recorded no boundaries."""
        run, then = self._run, checkpoint.progress
        assert then
        if run.batches.samples_after(step - then.iteration, then.consumed_samples) != consumed:
            return False
        if checkpoint.flags is not None:
            return True
        streams = build_streams(run.config, run.tokenizer, then.extras.get("data"), then.consumed)
        streams.close()
        return not streams.train_changed

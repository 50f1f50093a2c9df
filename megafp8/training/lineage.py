"""Keep the `--save` folder in step with the running state's line."""

from collections.abc import Collection
from pathlib import Path

from megafp8.checkpoint import upkeep
from megafp8.console import warn
from megafp8.training.run import Run


class Lineage:
    """All ranks call each method together. Rank 0 alone looks at the folder."""

    def __init__(self, run: Run) -> None:
        self._run, save = run, run.config.checkpoint.save
        # A job that only evaluates leaves the folder to the one that trains.
        self.root = Path(save) if save and not run.config.eval.skip_train else None

    def saved_steps(self, since: int = 0) -> list[int]:
        """Those of the line that the folder holds, oldest first. Of those before step `since`, only the newest."""
        control, steps = self._run.control, []
        with control.agreed():
            if self.root and control.rank == 0:
                steps = upkeep.ancestors(self.root, self._run.line, since)
        return control.from_first(steps)

    def set_aside_others(self) -> None:
        control, step = self._run.control, self._run.progress.iteration
        with control.agreed():
            if self.root and control.rank == 0 and (moved := upkeep.set_aside_others(self.root, self._run.line, step)):
                names = [str(path) for path in moved]
                if len(names) > 5:
                    names[2:-2] = [f"{len(names) - 4} more"]
                warn(control, f"The run goes on from step {step}. What does not lead there is now {', '.join(names)}.")

    def prune(self, protected: Collection[int]) -> None:
        run = self._run
        if self.root and run.control.rank == 0:
            for warning in upkeep.prune(self.root, run.line, run.config.checkpoint, protected):
                warn(run.control, warning)
        run.control.any(False)  # The others wait here, and not in the next step's collectives.

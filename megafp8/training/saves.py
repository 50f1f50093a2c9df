"""Save a run at most once a step, at once or in the background, and never with weights that are not finite."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any

from megafp8.checkpoint.save import Saver
from megafp8.errors import RunFailed
from megafp8.training.guards.weight_checks import weights_are_finite
from megafp8.training.logs.reporter import Reporter
from megafp8.training.run import Run


class Saves:
    """All ranks call `begin` and `finish` together. Without `--save` they do nothing."""

    def __init__(self, run: Run, reporter: Reporter) -> None:
        self._run, self._reporter, self._saver = run, reporter, None
        if folder := run.config.checkpoint.save:
            self._saver = Saver(Path(folder).expanduser(), run.config, run.engine.grid, run.tokenizer.files())
        self.saved_at = run.progress.iteration or None  # The step whose state is on disk, or on its way there.
        self._reason = ""
        self._protected: Collection[int] = ()

    @property
    def writing(self) -> bool:
        return bool(self._saver and self._saver.writing)

    def begin(self, reason: str, extras: dict[str, Any], protected: Collection[int], background: bool) -> None:
        """A `background` save stays open until `finish`, which then spares the `protected` steps from pruning."""
        run, iteration = self._run, self._run.progress.iteration
        self.finish()
        if not self._saver or self.saved_at == iteration:
            return
        if not weights_are_finite(run.engine):
            raise RunFailed(
                f"The weights are not finite after step {iteration}, so they were not saved. "
                "Resume from an earlier checkpoint with a lower --lr or a wider precision."
            )
        progress = run.snapshot()
        progress = dataclasses.replace(progress, extras={**progress.extras, **extras})
        self._saver.begin(run.engine.model, run.engine.optimizer, progress, background)
        self.saved_at, self._reason, self._protected = iteration, reason, protected
        if not background:
            self.finish()

    def finish(self) -> None:
        if self._saver and self._saver.pending:
            self._reporter.event("save", self._reason, self._saver.finish(self._protected))

"""What a folder of checkpoints holds, read once, and which of its steps it offers to a run."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path

from megafp8.checkpoint.folder import ABANDONED, TRACKER, marked, read_tracker, saved_steps, step_folder
from megafp8.checkpoint.history import History
from megafp8.checkpoint.manifest import stored_history
from megafp8.errors import UserError


@dataclass(frozen=True)
class Listing:
    """Only `of` touches the disk."""

    root: Path
    # In ascending order. A step has no history if it is another program's, or too damaged to say.
    steps: dict[int, History | None] = field(default_factory=dict)
    tracker: str | None = None  # The file's text, if there is one.
    abandoned: tuple[Path, ...] = ()

    @classmethod
    def of(cls, root: Path, histories: bool = True) -> "Listing":
        steps = {step: stored_history(step_folder(root, step)) if histories else None for step in saved_steps(root)}
        return cls(root, steps, read_tracker(root), tuple(marked(root, ABANDONED)))

    def newest(self) -> History | None:
        """Of the last step that has a history."""
        return next(filter(None, reversed(self.steps.values())), None)

    def history(self, step: int) -> History | None:
        """A step's own. Format version 1 recorded no ancestors: they are the folder's older steps of that version."""
        history = self.steps.get(step)
        if history is None or not history.is_inferred:
            return history
        older = [each for number, each in self.steps.items() if number < step and each and each.is_inferred]
        return dataclasses.replace(history, ancestors={each.stretch: each.step for each in older})

    def offered(self, asked: int | None = None) -> list[Path]:
        """The checkpoint to take, then those to fall back on. The first may be missing."""
        if asked is not None and (self.steps or self.tracker is not None):
            if asked not in self.steps:
                raise UserError(f"--ckpt-step {asked} is not in {self.root}. {self._steps_text()}.")
            return [step_folder(self.root, asked)]
        if self.tracker == "release":
            return [self.root / self.tracker]
        return [step_folder(self.root, step) for step in self._line_of(self._latest())]

    def _latest(self) -> int | None:
        path, text = self.root / TRACKER, self.tracker
        if text is None or (not text and self.steps):
            return max(self.steps, default=None)
        if not text.isdecimal():
            raise UserError(f"{path} should hold a step number, but holds {text[:40]!r}. Repair or remove it.")
        named = int(text)
        # To fall back is right only where the newest step is gone. Otherwise it would leave later ones behind.
        if named not in self.steps and named <= max(self.steps, default=named):
            raise UserError(
                f"{path} names step {named}, which is not in that folder. {self._steps_text()}. "
                "Restore that step, write another into the file, or remove the file to take the newest."
            )
        return named

    def _line_of(self, latest: int | None) -> list[int]:
        """It and the older steps, newest first, less any that are known to be on another line."""
        if latest is None:
            return []
        line, child = [latest], self.history(latest)
        for step in reversed([older for older in self.steps if older < latest]):
            history = self.steps[step]
            if child is None or history is None or child.includes(history):
                line.append(step)
                child = child or self.history(step)
        return line

    def _steps_text(self) -> str:
        steps = [str(step) for step in self.steps]
        shown = steps if len(steps) <= 20 else [*steps[:5], "...", *steps[-15:]]
        return f"Its steps are: {', '.join(shown) or 'none'}"

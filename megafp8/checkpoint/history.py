"""Where a checkpoint came from.

A run's steps form a tree, since it can go back and take another way. A *stretch* is a series of steps that one launch
took without going back, and has a random name. So a stretch and a step identify a checkpoint, wherever it is moved.
Its *line* is the way from the root to it, recorded as the last step that the way took in each stretch. That record
grows with the restarts and not with the saves, and it still proves descent when the checkpoints between are pruned.
"""

import os
from dataclasses import dataclass, field
from typing import Any

Command = dict[str, Any]  # The flags that tell one launch's purpose from another's, by field name, as JSON values.


@dataclass(frozen=True)
class History:
    """The names of its fields are part of the checkpoint format."""

    stretch: str
    step: int
    parent: str | None = None  # The `id` of the checkpoint before it on its line.
    ancestors: dict[str, int] = field(default_factory=dict)  # By stretch, the last step of it that is on the line.
    command: Command | None = None  # The one that began the line. Format version 1 did not record it.
    boundary: int | None = None  # The last step at which a launch branched or changed the training.

    @property
    def id(self) -> str:
        return f"{self.stretch}:{self.step}"

    @property
    def is_inferred(self) -> bool:
        """Whether the checkpoint is of format version 1, which says nothing of its past."""
        return self.command is None

    @property
    def line(self) -> dict[str, int]:
        return self.ancestors | {self.stretch: self.step}

    def includes(self, other: "History | None") -> bool:
        """Whether `other` is this checkpoint or an ancestor of it."""
        return other is not None and other.step <= self.line.get(other.stretch, -1)


class Line:
    """The history of a running state. All ranks keep one, and rank 0's goes into the checkpoints."""

    def __init__(self, command: Command, start: History | None) -> None:
        self.command = command
        self.boundary = start.boundary if start else None
        self.go_back(start)

    def go_back(self, start: History | None) -> None:
        """Begin a new stretch at a checkpoint, or at a state that has no past of ours."""
        self.last = start  # The newest checkpoint on the line.
        self._stretch = os.urandom(6).hex()

    def extend(self, step: int) -> History:
        """The history of a checkpoint that is about to be saved."""
        self.last = History(
            stretch=self._stretch,
            step=step,
            parent=self.last.id if self.last else None,
            ancestors=self.last.line if self.last else {},
            command=self.command,
            boundary=self.boundary,
        )
        return self.last

    def includes(self, other: History | None) -> bool:
        return self.last is not None and self.last.includes(other)

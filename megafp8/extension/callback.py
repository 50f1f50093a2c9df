"""Code that a run calls at fixed points, and what that code sees of the run."""

from collections.abc import Mapping
from typing import Any, Literal, Protocol

Hook = Literal["on_start", "before_step", "before_update", "after_step", "after_evaluation", "on_end"]


class RunView(Protocol):
    """A run, as a callback sees it."""

    @property
    def iteration(self) -> int:
        """The step that is being taken, or else the last one. Steps count from 1."""

    @property
    def metrics(self) -> Mapping[str, Any]:
        """The metrics row of that step, or in `after_evaluation` the evaluation's. Empty before this launch's first."""

    @property
    def rank(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    def save(self) -> None:
        """Save after this step. It is enough that one rank asks."""

    def stop(self) -> None:
        """Save and stop after this step. It is enough that one rank asks."""

    def log(self, **values: Any) -> None:
        """Add a row of the kind "callback" to the metrics, with rank 0's values. Numbers are drawn too."""


class Callback:
    """Override any of these. Every rank calls them, in the order of the extension's list."""

    def on_start(self, run: RunView) -> None:
        """Once in each launch, after the state has been restored."""

    def before_step(self, run: RunView) -> None:
        """Before the forward pass. The metrics are still those of the step before."""

    def before_update(self, run: RunView) -> None:
        """The losses and the gradient norm are known, and the weights are about to change."""

    def after_step(self, run: RunView) -> None:
        """Also after a step whose update was skipped, but not after one whose samples were passed over."""

    def after_evaluation(self, run: RunView) -> None:
        """`run.metrics["kind"]` is "valid" or "test"."""

    def on_end(self, run: RunView) -> None:
        """The launch has finished or stopped, and has saved. It is not called after an error."""

    def state_dict(self) -> dict[str, Any]:
        """JSON values. Each checkpoint keeps rank 0's."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """On every rank, when a run resumes or rolls back."""

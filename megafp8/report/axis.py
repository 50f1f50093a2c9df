"""What the charts are drawn against: steps, or the tokens that each run had consumed by then."""

from collections.abc import Sequence

import numpy as np

from megafp8.errors import UserError
from megafp8.report.charts import Mark
from megafp8.report.history import History
from megafp8.report.series import Point


class Axis:
    """Runs with different batches compare only by tokens. So that is the default for several, if all count them."""

    def __init__(self, runs: Sequence[History], asked: str | None) -> None:
        self._runs = runs
        self._tokens = [_tokens_by_step(run) for run in runs]
        uncounted = [run.name for run, known in zip(runs, self._tokens, strict=True) if not len(known)]
        if asked == "tokens" and uncounted:
            raise UserError(f"The run {uncounted[0]} has no train row with consumed_tokens. Give --x-axis steps.")
        self.unit = asked or ("tokens" if len(runs) > 1 and not uncounted else "steps")
        self.caption = f"The charts are drawn against {self.unit}."
        if len(runs) > 1 and uncounted and not asked:
            self.caption = f"The charts are drawn against steps, since {uncounted[0]} does not count tokens."

    def points(self, run: int, by_step: Sequence[Point]) -> list[Point]:
        places = self.places(run, [step for step, _ in by_step])
        return [(place, value) for place, (_, value) in zip(places, by_step, strict=True)]

    def marks(self) -> list[Mark]:
        """Of all the runs' events."""
        marks: list[Mark] = []
        for index, run in enumerate(self._runs):
            events = run.events.marks
            starts = self.places(index, [event.first for event in events])
            ends = self.places(index, [event.last for event in events])
            marks += map(Mark, events, starts, ends)
        return marks

    def places(self, run: int, steps: list[float]) -> list[float]:
        """A step that was undone lies where its second taking does. Past the last row, its rate goes on."""
        if self.unit == "steps":
            return steps
        known_steps, tokens = self._tokens[run].T
        last_rate = (tokens[-1] - tokens[-2]) / max(known_steps[-1] - known_steps[-2], 1)
        wanted = np.array(steps, np.float64)
        beyond = np.maximum(wanted - known_steps[-1], 0)
        return (np.interp(wanted, known_steps, tokens) + beyond * last_rate).tolist()


def _tokens_by_step(run: History) -> np.ndarray:
    """`[points, 2]`, or empty. It starts at step 0, which places any older rows that have no count."""
    known = [(step, tokens) for step, tokens in run.train.points("consumed_tokens") if step > 0 and tokens is not None]
    return np.array([(0, 0), *known] if known else [], np.float64)

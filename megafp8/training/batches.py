"""Read each step's batch while the device is still busy with the step before."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from megafp8.data.loader import Microbatch
from megafp8.errors import UserError
from megafp8.parallel.control import Control
from megafp8.training.run import Run


class UnreadableBatch(UserError):
    """All ranks raise it together, and between steps. So the run's state is whole, and can still be saved."""


@contextlib.contextmanager
def agreed_reading(control: Control) -> Iterator[None]:
    """If any rank cannot read its part of a batch in the block, all raise `UnreadableBatch`."""
    try:
        with control.agreed():
            yield
    except UserError as error:
        raise UnreadableBatch(str(error)) from error


class _Batch(NamedTuple):
    start: int  # In the training stream.
    microbatches: list[Microbatch]


class BatchReader:
    """It reads at the run's place in the training stream."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._ahead: _Batch | None = None

    def next(self) -> list[Microbatch]:
        """All ranks call this together."""
        if self._ahead and self._ahead.start == self._run.progress.consumed_samples:
            return self._ahead.microbatches
        with agreed_reading(self._run.control):
            batch = self._read()
        return batch.microbatches

    def read_ahead(self) -> bool:
        """Returns whether that worked. If it did not on some rank, all must `forget`, so that they fail together."""
        self._ahead = None
        if self._run.progress.iteration < self._run.last_step:
            with contextlib.suppress(UserError):
                self._ahead = self._read()
        return self._ahead is not None

    def forget(self) -> None:
        self._ahead = None

    def _read(self) -> _Batch:
        run, start = self._run, self._run.progress.consumed_samples
        assert run.streams.train
        return _Batch(start, run.streams.train.microbatches(start, run.batches.size_at(start), run.engine.grid.dp.rank))

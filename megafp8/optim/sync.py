"""Drive the buckets' sums over the ranks, and their copies to the host, while the backward pass goes on."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from megafp8.optim.gradients import Gradients, StreamedGradients
from megafp8.optim.sums import Job, advance, finish
from megafp8.parallel import Sharing

MOST_TENDED = 2  # Jobs in their first transfer. An all-to-all needs a receive buffer the size of its bucket.


class GradientSync:
    def __init__(self, gradients: Sequence[Gradients], device: torch.device) -> None:
        self._gradients = gradients
        # A sum for each bucket, so that the norm's last bits do not depend on the order in which they are measured.
        self._squares = torch.zeros(len(gradients), 1, dtype=torch.float64, device=device)
        self._places = self._squares.unbind()
        # Apart for each set of ranks, so that what a rank has of experts cannot change the order of the others' sums.
        self._tended: dict[Sharing, list[Job]] = {each.sharing: [] for each in gradients}
        self._until_end: list[Job] = []
        self._streaming: list[Job] = []  # Each has had a block's computation for its transfer by the next `tick`.
        self._just_started: list[Job] = []
        for each in gradients:
            if isinstance(each, StreamedGradients):
                each.on_complete = functools.partial(_start, self._just_started)
            elif each.needs_tending:
                each.on_complete = functools.partial(self._tend, self._tended[each.sharing])
            else:
                each.on_complete = functools.partial(_start, self._until_end)

    def begin(self) -> None:
        self._squares.zero_()
        for gradients, squares in zip(self._gradients, self._places, strict=True):
            gradients.begin_step(squares)

    def tick(self) -> None:
        """The backward pass has reached another block. The streamed buckets of the block before the last move on."""
        self._streaming = [job for job in self._streaming if advance(job)] + self._just_started
        self._just_started.clear()

    def settle(self) -> None:
        """A backward pass has ended. Afterwards the device holds no streamed bucket."""
        self.tick()
        jobs, self._streaming = self._streaming, []
        finish(jobs)

    def finish(self, squares: Tensor) -> None:
        """Afterwards each bucket's held gradients are whole, and `squares` has this rank's share of their norm."""
        for tended in self._tended.values():
            while tended:
                _start(self._until_end, tended.pop(0))
        finish(self._until_end)
        self._until_end.clear()
        finish([gradients.ending() for gradients in self._gradients])
        squares += self._squares.sum()

    def _tend(self, tended: list[Job], job: Job) -> None:
        if len(tended) == MOST_TENDED:
            _start(self._until_end, tended.pop(0))
        _start(tended, job)


def _start(running: list[Job], job: Job) -> None:
    """Start the job's next transfer, if it has one."""
    if advance(job):
        running.append(job)

"""Run a stage's first, second and last microbatches, and repeat the second's effect for those in between.

The first differs by what it caches and the last by the gradient exchange. The others do the same operations on the
same shapes, and share no tensor with anything outside the stage but their input and their output.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from megafp8.engine.memory import Tracker
from megafp8.model import Gradient, Inputs, Stage, Tape
from megafp8.planner.dry_run.meter import Meter, Work
from megafp8.planner.dry_run.waits import Event

TYPICAL = 1  # The microbatch that stands for the repeated ones.


class Effect(NamedTuple):
    """Of one pass, measured from its start."""

    rise_bytes: int  # At its highest point.
    kept_bytes: int  # At its end. A backward pass gives bytes back.
    work: Work
    events: tuple[Event, ...]


class _Handover:
    """Holds a tensor until it is taken."""

    def __init__(self, x: Tensor | None) -> None:
        self._x = x

    def take(self) -> Tensor | None:
        x, self._x = self._x, None
        return x


class Repeating:
    """Stands in a pipeline for a `Stage`."""

    forward_effect: Effect
    backward_effect: Effect

    def __init__(
        self, stage: Stage, microbatches: int, boundary: Callable[[], Tensor], tracker: Tracker, meter: Meter
    ) -> None:
        """`boundary` makes a tensor like those that pass between stages."""
        self.head = stage.head
        self.most_in_flight = 0  # Microbatches between their two passes.
        self._stage, self._boundary, self._tracker, self._meter = stage, boundary, tracker, meter
        self._parameters = [each for each in stage.parameters if each.trains]
        self._repeated = range(TYPICAL + 1, microbatches - 1)
        self._forwards = self._backwards = 0

    def forward(self, x: Tensor | None, inputs: Inputs, tape: Tape) -> Tensor:
        index, self._forwards = self._forwards, self._forwards + 1
        self.most_in_flight = max(self.most_in_flight, self._forwards - self._backwards)
        # Real or repeated, the inputs stay until the backward pass has been measured.
        tape.append(lambda grad, _held=inputs: self._end_backward(grad))  # type: ignore[misc]
        self._begin()
        if index in self._repeated:
            out = self._boundary() if x is None else x
            self._repeat(self.forward_effect)
        else:
            handover = _Handover(x)
            del x  # The stage frees its input when it is done with it, so this frame must let go.
            out = self._stage.forward(handover.take(), inputs, tape)
            effect = self._end()
            if index <= TYPICAL:
                self.forward_effect = effect
        if not self.head:
            tape.append(self._begin_backward)
        return out

    def loss_gradient(self, x: Tensor, inputs: Inputs) -> Tensor:
        self._begin()
        return x if self._backwards in self._repeated else self._stage.loss_gradient(x, inputs)

    def _begin_backward(self, grad: Gradient) -> Gradient:
        self._begin()
        return grad

    def _end_backward(self, grad: Gradient) -> Gradient:
        index, self._backwards = self._backwards, self._backwards + 1
        if index in self._repeated:
            self._repeat(self.backward_effect)
            for parameter in self._parameters:
                parameter.pass_over()
        else:
            effect = self._end()
            if index <= TYPICAL:
                self.backward_effect = effect
        return grad

    def _begin(self) -> None:
        tracker = self._tracker
        self._start, self._earlier_peak, self._reading = tracker.live, tracker.peak, self._meter.reading()
        self._first_event = len(self._meter.events)
        tracker.peak = tracker.live

    def _end(self) -> Effect:
        tracker = self._tracker
        work, events = self._meter.reading() - self._reading, tuple(self._meter.events[self._first_event :])
        effect = Effect(tracker.peak - self._start, tracker.live - self._start, work, events)
        tracker.peak = max(tracker.peak, self._earlier_peak)
        return effect

    def _repeat(self, effect: Effect) -> None:
        self._tracker.live = self._start + effect.kept_bytes
        self._tracker.peak = max(self._earlier_peak, self._start + effect.rise_bytes)

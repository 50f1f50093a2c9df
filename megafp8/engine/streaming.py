"""Bring each block's weights, gradients and activations to the device just before their use, and let them go after it.

Sharding and offloading differ only in where those come from: the other ranks, the host, or both. At each border between
two stops, what the one behind needed is released, and what the one after the next needs is sent for. So every transfer
has a block's computation to hide behind.

A pass through a stage starts with nothing fetched, and ends so. That exposes one fetch at its start, but nothing is
held between a pipeline's passes, and no pass has to guess which comes next.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from megafp8.config import Config
from megafp8.engine.shelves import Shelf, Shelves
from megafp8.model import Gradient, Parameter, Stage, Tape
from megafp8.model.guide import Guide
from megafp8.optim import Optimizer
from megafp8.optim.gradients import StreamedGradients
from megafp8.optim.weights import StreamedWeights
from megafp8.parallel import HostLink


class _Needs(NamedTuple):
    """Of one stop in one direction."""

    weights: Sequence[StreamedWeights]
    gradients: Sequence[StreamedGradients]


class StreamingGuide(Guide):
    def __init__(self, stage: Stage, optimizer: Optimizer, config: Config, link: HostLink) -> None:
        self._sync = optimizer.sync
        self._shelves = [Shelves(link) for _ in stage.stops]
        self._forward = [_needs(stop.parameters, optimizer) for stop in stage.stops]
        self._head = _needs(stage.head.parameters if stage.head else [], optimizer)
        self._backward = list(self._forward)
        if stage.embedding:  # Its gradient does not depend on its weights.
            self._backward[0] = self._backward[0]._replace(weights=[])
        offloading = config.parallel.offloaded_layers(config.model.num_layers)
        self._offloads = [stop.block is not None and stop.block in offloading for stop in stage.stops]
        if stage.head and stage.stops:  # Its backward pass is the next to run.
            self._offloads[-1] = False
        self._acquired: list[StreamedWeights] = []
        self._saved: list[Tensor] | None = None  # By the current stop, if they are to be offloaded.
        self._shelved: dict[int, Shelf] = {}  # In the current forward pass, by place.

    def cross(self, place: int, tape: Tape | None) -> None:
        if place == 0:
            self._shelved = {}
        self._hold_weights(self._forward[place : place + 3])
        if self._saved:
            self._shelved[place - 1] = self._shelves[place - 1].store(self._saved)
        is_end = place == len(self._forward)
        # Only now has the next block's first norm read the residual stream that a block saved.
        for done in (place - 2, place - 1) if is_end else (place - 2,):
            if shelf := self._shelved.get(done):
                shelf.vacate()
        self._saved = [] if tape is not None and not is_end and self._offloads[place] else None
        if tape is not None:
            tape.append(functools.partial(self._back_to, place - 1, self._shelved))

    def note_saved(self, *tensors: Tensor) -> None:
        if self._saved is not None:
            self._saved += tensors

    def enter_head(self, training: bool) -> None:
        if training:
            self._enter_backward([self._head, *self._backward[::-1][:2]])
        else:
            self._hold_weights([self._head])

    def leave_head(self) -> None:
        self._hold_weights([])

    def _back_to(self, place: int, shelved: dict[int, Shelf], gradient: Gradient) -> Gradient:
        """The backward pass is about to enter the stop at `place`, or has ended."""
        assert gradient.postponed is None
        if place < 0:
            self._hold_weights([])
            self._sync.settle()
            return gradient
        self._sync.tick()
        if shelf := shelved.pop(place, None):
            shelf.fetch()
        self._enter_backward(self._backward[: place + 1][::-1][:3])
        if following := shelved.get(place - 1):
            following.fetch()
        if shelf:
            shelf.wait()
        return gradient

    def _enter_backward(self, ahead: Sequence[_Needs]) -> None:
        for gradients in ahead[0].gradients:  # If nothing has sent for them yet, they must not queue behind the next.
            gradients.prepare()
        self._hold_weights(ahead)
        for needs in ahead[1:2]:
            for gradients in needs.gradients:
                gradients.prepare()
        for gradients in ahead[0].gradients:
            gradients.open()

    def _hold_weights(self, ahead: Sequence[_Needs]) -> None:
        """`ahead` is the stop that the pass enters, and up to two more."""
        wanted = [weights for needs in ahead[:2] for weights in needs.weights]
        for weights in self._acquired:
            if weights not in wanted:
                weights.release()
        self._acquired = wanted
        for needs in ahead:
            for weights in needs.weights:
                weights.prepare()
        for weights in wanted:
            weights.acquire()


def _needs(parameters: Sequence[Parameter], optimizer: Optimizer) -> _Needs:
    buckets = dict.fromkeys(optimizer.bucket_of[parameter] for parameter in parameters)
    return _Needs(
        weights=[bucket.weights for bucket in buckets if isinstance(bucket.weights, StreamedWeights)],
        gradients=[bucket.gradients for bucket in buckets if isinstance(bucket.gradients, StreamedGradients)],
    )

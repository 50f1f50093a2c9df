"""Some parameters laid end to end: their weights, their gradients, and this rank's share of their optimizer state."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megafp8.kernels import GROUP
from megafp8.kernels.definitions.state import Moment
from megafp8.model import Parameter, Runtime
from megafp8.optim.gradients import Gradients, OffloadedGradients, ShardedGradients
from megafp8.optim.offsets import Offsets, Run
from megafp8.optim.rule import Segment
from megafp8.optim.storage import Storage
from megafp8.optim.sums import Sums
from megafp8.optim.weights import StreamedWeights, Weights


class Flat(NamedTuple):
    """All that an update reads, for some consecutive elements of a bucket. See `Segment`."""

    weights: Tensor
    extra: Tensor | None
    grads: Tensor
    state: dict[str, Moment]

    def part(self, at: slice) -> "Flat":
        extra = None if self.extra is None else self.extra[at]
        return Flat(self.weights[at], extra, self.grads[at], {name: each.part(at) for name, each in self.state.items()})

    def segment(self, run: Run, at: slice) -> Segment:
        """`at` is where the run lies in these tensors."""
        return Segment(run.parameter, run.offset, *self.part(at))

    def updated(self) -> list[Tensor]:
        """The tensors that an update writes."""
        tensors = [self.weights, self.extra, *(tensor for moment in self.state.values() for tensor in moment)]
        return [tensor for tensor in tensors if tensor is not None]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Flat":
        def changed(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else change(tensor)

        state = {name: Moment(change(each.values), changed(each.scales)) for name, each in self.state.items()}
        return Flat(change(self.weights), changed(self.extra), change(self.grads), state)


class Bucket:
    def __init__(self, parameters: Sequence[Parameter], storage: Storage, sums: Sums, runtime: Runtime) -> None:
        self.parameters, self.storage = parameters, storage
        self.offsets = offsets = Offsets(parameters, storage.sharing)
        self._link = link = runtime.link
        self.weights = (StreamedWeights if storage.streams_weights else Weights)(offsets, storage, runtime)
        self.gradients = _gradients_class(storage)(offsets, storage, sums, runtime) if storage.grads else None

        def zeros(count: int, dtype: torch.dtype) -> Tensor:
            return link.zeros(count, dtype, on_host="optimizer" in storage.offloaded)

        def moment(dtype: torch.dtype) -> Moment:
            scales = zeros(offsets.held_size // GROUP * 2, torch.float32).view(-1, 2) if dtype.itemsize == 1 else None
            return Moment(zeros(offsets.held_size, dtype), scales)

        extra_type = {torch.bfloat16: torch.int16, torch.float16: torch.float32}.get(self.weights.held.dtype)
        self.held = Flat(  # Each tensor is at home, which is the device or the host.
            weights=self.weights.held,
            extra=zeros(offsets.held_size, extra_type) if extra_type else None,
            grads=self.gradients.held if self.gradients else zeros(0, torch.float32),
            state={slot.name: moment(slot.dtype) for slot in storage.slots},
        )

    def segments(self, span: slice, longest: int | None = None) -> Iterator[Segment]:
        """Cover the parameters within a held `span`, with views of the tensors at home."""
        for run in self.offsets.runs(span, longest):
            yield self.held.segment(run, self.offsets.in_held(run.span))

    def publish(self) -> None:
        """After the held weights have been written to, other than by an update."""
        offsets, changed = self.offsets, []
        if self.storage.fp8_weights:
            weights = self._link.borrow(self.held.weights, "update").wait()
            changed = [(run, weights[offsets.in_held(run.span)]) for run in offsets.runs(offsets.held)]
        if copy := self.weights.refresh(changed):
            copy.wait()
        self.weights.send()


def _gradients_class(storage: Storage) -> type[Gradients]:
    if storage.shards_grads:
        return ShardedGradients
    return OffloadedGradients if storage.streams_grads else Gradients

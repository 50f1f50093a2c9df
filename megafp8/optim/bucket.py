"""Some parameters laid end to end: their weights, gradients, and this rank's share of their optimizer state."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from megafp8.arithmetic import round_up
from megafp8.fp8 import WeightMemo
from megafp8.kernels import E4M3, GROUP
from megafp8.kernels.definitions.casts import multiplier_for
from megafp8.kernels.definitions.state import Moment
from megafp8.model import Parameter, Runtime
from megafp8.optim.rule import Segment, Slot
from megafp8.parallel import Group, Pending, Piece

Key = TypeVar("Key")


class Storage(NamedTuple):
    """What a bucket keeps. Parameters share a bucket only if they agree on all of it."""

    data_parallel: Group
    grads: torch.dtype | None  # None if the parameters do not train.
    slots: tuple[Slot, ...]
    fp8_weights: bool  # The whole weights are FP8 data, and only this rank's shard has more bits.


def overlap(a: slice, b: slice) -> slice | None:
    start, stop = max(a.start, b.start), min(a.stop, b.stop)
    return slice(start, stop) if start < stop else None


class Bucket:
    """Parameters and shards start at multiples of 128, so moment groups depend on neither DP nor the bucket size."""

    def __init__(self, parameters: Sequence[Parameter], storage: Storage, sharded: bool, runtime: Runtime) -> None:
        self.parameters, self.storage, self.sharded = parameters, storage, sharded
        self.kernels = runtime.kernels
        self.group = storage.data_parallel
        *self.starts, used = itertools.accumulate((round_up(p.numel, GROUP) for p in parameters), initial=0)
        share = round_up(used, GROUP * self.group.size) // self.group.size
        self.shard = slice(self.group.rank * share, (self.group.rank + 1) * share)
        self.held = self.shard if sharded else slice(0, share * self.group.size)  # Where this rank has state.
        size, held = share * self.group.size, self.held.stop - self.held.start

        def zeros(count: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(count, dtype=dtype, device=runtime.device)

        def moment(dtype: torch.dtype) -> Moment:
            scales = zeros(held // GROUP * 2, torch.float32).view(-1, 2) if dtype.itemsize == 1 else None
            return Moment(zeros(held, dtype), scales)

        self.weights = zeros(size, E4M3 if storage.fp8_weights else runtime.dtype)
        self.held_weights = zeros(held, runtime.dtype) if storage.fp8_weights else self.weights[self.held]
        self.scales = None
        if storage.fp8_weights:  # They lie 16 bytes apart, since a product must copy a scale that is not so aligned.
            self.scales = zeros(4 * len(parameters), torch.float32).view(-1, 4)
        self.grads = zeros(size, storage.grads) if storage.grads else zeros(0, torch.float32)
        extra_type = {torch.bfloat16: torch.int16, torch.float16: torch.float32}.get(runtime.dtype)
        self.extra = zeros(held, extra_type) if extra_type else None
        self.state = {slot.name: moment(slot.dtype) for slot in storage.slots}
        self._arrival = Pending(self.weights)
        for index, (parameter, start) in enumerate(zip(parameters, self.starts, strict=True)):
            parameter.data = self.weights[start : start + parameter.numel].view(parameter.shape)
            if parameter.trains:
                parameter.grad = self.grads[start : start + parameter.numel].view(parameter.shape)
            parameter.scale = None if self.scales is None else self.scales[index, :1]
            if sharded:
                parameter.wait = self.wait

    def segments(self, span: slice, longest: int | None = None) -> Iterator[Segment]:
        """Cover the parameters within `span`, which is `held` or `shard`."""
        for parameter, start in zip(self.parameters, self.starts, strict=True):
            part = overlap(span, slice(start, start + round_up(parameter.numel, GROUP)))
            if part is None:
                continue
            for low in range(part.start, part.stop, longest or part.stop):
                high = min(part.stop, low + (longest or part.stop))
                at = slice(low - self.held.start, high - self.held.start)
                extra = None if self.extra is None else self.extra[at]
                state = {name: moment.part(at) for name, moment in self.state.items()}
                yield Segment(parameter, low - start, self.held_weights[at], extra, self.grads[low:high], state)

    def stretches(self, key: Callable[[Parameter, Piece], Key | None], span: slice) -> list[tuple[Key, slice]]:
        """The longest stretches of pieces with one key other than None, cut to `span`. Padding inside them is zero."""
        keyed = [
            (key(parameter, piece), start + piece.span.start, start + piece.span.stop)
            for parameter, start in zip(self.parameters, self.starts, strict=True)
            for piece in parameter.pieces
        ]
        found = []
        for value, members in itertools.groupby(keyed, key=lambda item: item[0]):
            _, starts, stops = zip(*members, strict=True)
            if value is not None and (part := overlap(span, slice(starts[0], stops[-1]))):
                found.append((value, part))
        return found

    def publish(self) -> None:
        """After the held weights have changed: start sending them to the ranks that do not hold their state."""
        self.refresh()
        self.send()

    def refresh(self) -> None:
        for parameter in self.parameters:
            parameter.memo = WeightMemo()
        if self.scales is not None:
            self._cast_shard(self.scales[:, 0])

    def send(self) -> None:
        if self.sharded:
            self._arrival = self.group.all_gather(self.weights[self.shard], self.weights)

    def wait(self) -> None:
        self._arrival.wait()

    def _cast_shard(self, scales: Tensor) -> None:
        """The same bytes as casting each whole weight would give."""
        amaxes = scales.new_zeros(len(scales))
        parts = [(self.parameters.index(segment.parameter), segment) for segment in self.segments(self.shard)]
        for index, segment in parts:
            self.kernels.amax(segment.weights.view(-1, GROUP), amaxes[index : index + 1])
        self.group.all_reduce_amax(amaxes).wait()
        for index, segment in parts:
            data = self.weights[self.starts[index] + segment.offset :][: len(segment.weights)].view(-1, GROUP)
            at = slice(index, index + 1)
            self.kernels.quantize(segment.weights.view(-1, GROUP), amaxes[at], scales[at], data, None, None)
        scales.copy_(multiplier_for(amaxes, E4M3).reciprocal())  # Also of the weights outside this shard.

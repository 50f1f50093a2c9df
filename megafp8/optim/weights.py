"""A bucket's weights: the held ones that the optimizer steps, and the whole ones that the layers read."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megafp8.fp8 import WeightMemo
from megafp8.kernels import E4M3, GROUP
from megafp8.kernels.definitions.casts import multiplier_for
from megafp8.model import Runtime
from megafp8.optim.offsets import Offsets, Run
from megafp8.optim.storage import Storage
from megafp8.parallel import Pending


class Weights:
    """Whole on the device at all times. After an update each rank sends its shard to the others.

    `working` is what this rank keeps of the weights in the form that the layers read, and `shard` is its held part.
    `held` is that part in the model's type: the same tensor, unless the layers read FP8.
    """

    def __init__(self, offsets: Offsets, storage: Storage, runtime: Runtime) -> None:
        self._offsets, self._sharing = offsets, storage.sharing
        self._kernels, self._link = runtime.kernels, runtime.link
        dtype = torch.float32 if storage.stays_fp32 else runtime.dtype
        self.working, self.shard = self._allocate(E4M3 if storage.fp8_weights else dtype, storage)
        self.held, self.scales = self.shard, None
        if storage.fp8_weights:
            on_host = bool(storage.offloaded & {"weights", "optimizer"})
            self.held = self._link.zeros(offsets.held_size, runtime.dtype, on_host)
            # They lie 16 bytes apart, since a product must copy a scale that is not so aligned.
            self.scales = torch.zeros(len(offsets.parameters), 4, device=runtime.device)
        self._arrival: Pending | None = None
        for index, parameter in enumerate(offsets.parameters):
            parameter.scale = None if self.scales is None else self.scales[index, :1]
            parameter.wait = self.wait

    def _allocate(self, dtype: torch.dtype, storage: Storage) -> tuple[Tensor, Tensor]:
        whole = self._link.zeros(self._offsets.size, dtype, on_host=False)
        self._show(whole)
        return whole, whole[self._offsets.held]

    def refresh(self, changed: Sequence[tuple[Run, Tensor]]) -> Pending | None:
        """After the held weights have changed to these, which are on the device. Returns a copy that it started."""
        for parameter in self._offsets.parameters:
            parameter.memo = WeightMemo()
        if self.scales is None:
            return None
        cast = self.shard
        if self._link.holds(cast):
            cast = self._link.zeros(len(cast), cast.dtype, on_host=False)
        self._cast(changed, cast, self.scales[:, 0])
        return self._link.give_back(cast, self.shard, "update")

    def send(self) -> None:
        """Start to send the refreshed shard to the ranks that do not hold its state."""
        self._arrival = self._sharing.shards.all_gather(self.shard, self.working)

    def wait(self) -> None:
        if self._arrival:
            self._arrival.wait()

    def _show(self, whole: Tensor) -> None:
        for parameter, view in self._offsets.views(whole):
            parameter.data = view

    def _cast(self, changed: Sequence[tuple[Run, Tensor]], out: Tensor, scales: Tensor) -> None:
        """The same bytes as casting each whole weight would give."""
        amaxes = scales.new_zeros(len(scales))
        places = {parameter: slice(index, index + 1) for index, parameter in enumerate(self._offsets.parameters)}
        for run, weights in changed:
            self._kernels.amax(weights.view(-1, GROUP), amaxes[places[run.parameter]])
        self._sharing.shards.all_reduce_amax(amaxes).wait()
        for run, weights in changed:
            at, data = places[run.parameter], out[self._offsets.in_held(run.span)].view(-1, GROUP)
            self._kernels.quantize(weights.view(-1, GROUP), amaxes[at], scales[at], data, None, None)
        scales.copy_(multiplier_for(amaxes, E4M3).reciprocal())  # Also of the weights outside this shard.


class StreamedWeights(Weights):
    """This rank keeps only its shard, on the device or the host. The whole exists from `acquire` to `release`."""

    def _allocate(self, dtype: torch.dtype, storage: Storage) -> tuple[Tensor, Tensor]:
        self._prepared: Pending | None = None
        self._absent = self._link.room(0, dtype)
        self._hide()
        shard = self._link.zeros(self._offsets.held_size, dtype, on_host="weights" in storage.offloaded)
        return shard, shard

    def prepare(self) -> None:
        """A shard on the host must reach the device before it can be gathered. Calling this early hides that copy."""
        if self._sharing.gathers.size > 1 and not (self._prepared or self._arrival):
            self._prepared = self._link.borrow(self.shard, "weights")

    def acquire(self) -> None:
        """Start to fetch the whole weights, unless they are here or on their way. Reading one waits for them."""
        if self._arrival:
            return
        self.prepare()
        if self._prepared:
            whole = self._link.room(self._offsets.size, self.shard.dtype)
            self._arrival, self._prepared = self._sharing.gathers.all_gather(self._prepared.wait(), whole), None
        else:
            self._arrival = self._link.borrow(self.shard, "weights")
        self._show(self._arrival.buffer)

    def release(self) -> None:
        self.wait()
        self._arrival = None
        self._hide()

    def send(self) -> None:
        """Nothing is sent until it is needed."""

    def _hide(self) -> None:
        for parameter in self._offsets.parameters:
            parameter.data = self._absent

"""A bucket's gradients: where the backward pass adds them up, and how they become this rank's share of their sum."""

from collections.abc import Callable

import torch
from torch import Tensor

from megafp8.kernels.definitions.random import make_key
from megafp8.model import Parameter, Runtime
from megafp8.optim.offsets import Offsets
from megafp8.optim.storage import Storage
from megafp8.optim.sums import Job, Sums, awaited, finish
from megafp8.parallel import Group, Pending, Piece


class Gradients:
    """Whole on the device at all times, and summed over the ranks once, after the step's last microbatch.

    `kept` is all that this rank keeps of them, and `held` is the part for which it has state.
    """

    def __init__(self, offsets: Offsets, storage: Storage, sums: Sums, runtime: Runtime) -> None:
        assert storage.grads and storage.kept_grads
        self.parameters = offsets.parameters
        self.sharing = storage.sharing
        self._offsets, self._dtype = offsets, storage.grads
        self._sums, self._kernels, self._link = sums, runtime.kernels, runtime.link
        size = offsets.held_size if storage.shards_grads else offsets.size
        self.kept = self._link.zeros(size, storage.kept_grads, on_host="gradients" in storage.offloaded)
        self.held = self.kept if storage.shards_grads else self.kept[offsets.held]
        # True if its job should not be left alone until the step's end: it holds a buffer, or has a second transfer.
        self.needs_tending = (
            sums.in_pairs(storage.grads) or min(self.sharing.shards.size, self.sharing.replicas.size) > 1
        )
        self.on_complete: Callable[[Job], None] = lambda job: finish([job])
        self._counted = offsets.counted
        self._shared = [(group, offsets.in_held(span)) for group, span in offsets.stretches(_sharers, offsets.held)]
        self._missing = 0  # Parameters whose gradients are still to come.
        for parameter in self.parameters:
            parameter.on_complete = self._one_more
        if not storage.streams_grads:
            self._show(self.kept)

    def begin_step(self, squares: Tensor) -> None:
        """`squares`, FP64 `[1]`, is to get this bucket's share of the squared norm."""
        self._missing, self._squares = len(self.parameters), squares

    def ending(self) -> Job:
        """After the data-parallel sums: add the parts that other ranks found of the same gradients, and measure.

        Those ranks have equal buckets, and so equal shards. Summing with them last sends the least, and leaves every
        one with the same bits even if their data-parallel sums added in different orders.
        """
        assert all(parameter.is_complete for parameter in self.parameters), "a parameter got no gradient"
        if not self._link.holds(self.held):
            yield from self._shared_sums(self.held)
        elif self._shared:  # Without yielding, so that the device holds one such bucket at a time.
            held = self._link.borrow(self.held, "gradients").wait()
            finish([self._shared_sums(held)])
            self._link.give_back(held, self.held, "gradients").wait()

    def _one_more(self) -> None:
        self._missing -= 1
        if not self._missing:
            self._missing = len(self.parameters)
            self.on_complete(self._settling())

    def _settling(self) -> Job:
        return self._summed(self.kept)

    def _summed(self, whole: Tensor) -> Job:
        held = whole[self._offsets.held]
        yield from self._sums.scattered(self.sharing.shards, whole, held)
        yield from self._sums.everywhere(self.sharing.replicas, held)

    def _shared_sums(self, held: Tensor) -> Job:
        sums = [group.all_reduce(held[span]) for group, span in self._shared]
        yield
        for pending in sums:
            pending.wait()
        self._measure(held)

    def _measure(self, held: Tensor) -> None:
        for span in self._counted:
            self._kernels.sum_squares(held[span], self._squares)

    def _show(self, whole: Tensor) -> None:
        for parameter, view in self._offsets.views(whole):
            parameter.grad = view


class StreamedGradients(Gradients):
    """Whole on the device only from `open` until a microbatch's backward pass has been through their block."""

    def __init__(self, offsets: Offsets, storage: Storage, sums: Sums, runtime: Runtime) -> None:
        super().__init__(offsets, storage, sums, runtime)
        self._is_first = True  # No microbatch of this step has been added yet.
        self._so_far: Pending | None = None  # Their sum, on its way to the device.
        self._whole: Tensor | None = None
        self._absent = self._link.room(0, self._dtype)
        for parameter in self.parameters:
            parameter.completes_each_microbatch = True
            parameter.grad = self._absent

    def begin_step(self, squares: Tensor) -> None:
        super().begin_step(squares)
        self._is_first = True

    def prepare(self) -> None:
        """Start to fetch the sum of the earlier microbatches. Calling this early hides that copy."""
        if not (self._is_first or self._so_far):
            self._so_far = self._link.borrow(self.kept, "gradients")

    def open(self) -> None:
        if self._whole is None:
            self.prepare()
            self._whole = self._opened()
            self._show(self._whole)

    def _opened(self) -> Tensor:
        raise NotImplementedError

    def _closing(self, whole: Tensor, so_far: Pending | None, is_last: bool) -> Job:
        raise NotImplementedError

    def _settling(self) -> Job:
        assert self._whole is not None
        job = self._closing(self._whole, self._so_far, is_last=self.parameters[0].is_complete)
        self._whole, self._so_far, self._is_first = None, None, False
        for parameter in self.parameters:
            parameter.grad = self._absent
        return job

    def _blank(self) -> Tensor:
        """The backward pass overwrites all of it but the padding."""
        whole = self._link.room(self._offsets.size, self._dtype)
        for span in self._offsets.padding:
            whole[span].zero_()
        for parameter in self.parameters:
            parameter.forget_gradient()
        return whole

    def _stored(self, held: Tensor) -> Job:
        """The step's sums are measured as they leave the device, unless `ending` must fetch them again anyway."""
        if self._link.holds(self.held):
            if not self._shared:
                self._measure(held)
            yield from awaited(self._link.give_back(held, self.held, "gradients"))


class OffloadedGradients(StreamedGradients):
    """The running sum lives on the host. The products add to it on the device, as they would if it stayed there."""

    def _opened(self) -> Tensor:
        return self._so_far.wait() if self._so_far else self._blank()

    def _closing(self, whole: Tensor, so_far: Pending | None, is_last: bool) -> Job:
        if is_last:
            yield from self._summed(whole)
            yield from self._stored(whole[self._offsets.held])
        else:
            yield from awaited(self._link.give_back(whole, self.kept, "gradients"))


class ShardedGradients(StreamedGradients):
    """Each microbatch's gradients are summed over the ranks at once, and each rank adds up only its shard of them."""

    def _opened(self) -> Tensor:
        return self._blank()

    def _closing(self, whole: Tensor, so_far: Pending | None, is_last: bool) -> Job:
        rounding = self.parameters[0].rounding_key()
        term = self._link.room(len(self.held), torch.float32 if self._sums.in_pairs(whole.dtype) else whole.dtype)
        yield from self._sums.scattered(self.sharing.shards, whole, term)
        del whole
        if so_far is None:
            held = self._link.room(len(self.held), self.held.dtype) if self._link.holds(self.held) else self.held
            held.copy_(term)
        elif (held := so_far.wait()).dtype == torch.bfloat16 and rounding is not None:
            self._kernels.add_stochastically(term.float(), held, make_key(rounding, "shard"))
        else:
            held.add_(term)
        del term
        if is_last:
            yield from self._sums.everywhere(self.sharing.replicas, held)
            yield from self._stored(held)
        elif self._link.holds(self.held):
            yield from awaited(self._link.give_back(held, self.held, "gradients"))


def _sharers(parameter: Parameter, piece: Piece) -> Group | None:
    """The ranks, data-parallel ones aside, that each computed a part of this piece's gradient."""
    if parameter.tied.size > 1:
        return parameter.tied
    return piece.replicas if piece.partial else None

"""Keep a block's saved activations on the host between its two passes.

The tape's closures, and a library's autograd graph, hold views of those tensors that nothing else can reach. So the
tensors stay, and only their storages' memory is freed, and later allocated and filled again.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from megafp8.parallel import HostLink, Pending
from megafp8.parallel.host import TO_CARD, TO_HOST

ACTIVATIONS = "activations"
HEADROOM = 0.125


class Shelves:
    """One block's buffers on the host. Pinning is slow, so they are made in the first step and used again.

    The block saves the same tensors in the same order every time. Only the experts' change in size, with their load. A
    buffer that has become too small is replaced by one with room to spare, so their number never grows.
    """

    def __init__(self, link: HostLink) -> None:
        self.link = link
        self._spare: dict[int, list[Tensor]] = defaultdict(list)  # By their tensor's place in that order.

    def store(self, tensors: Sequence[Tensor]) -> "Shelf":
        """Start to copy the tensors' whole storages."""
        distinct = {tensor.untyped_storage(): tensor for tensor in tensors}
        return Shelf(self, [_storage_bytes(tensor) for tensor in distinct.values()])

    def take(self, place: int, nbytes: int) -> Tensor:
        """At least so many bytes."""
        if self._spare[place]:
            buffer = self._spare[place].pop()
            if len(buffer) >= nbytes:
                return buffer
            self.link.host_bytes -= len(buffer)
            nbytes += int(nbytes * HEADROOM)
        return self.link.zeros(nbytes, torch.uint8, on_host=True)

    def put_back(self, buffers: Sequence[Tensor]) -> None:
        for place, buffer in enumerate(buffers):
            self._spare[place].append(buffer)


class Shelf:
    """One block's activations in one microbatch. Call `vacate`, `fetch` and `wait`, in that order."""

    def __init__(self, shelves: Shelves, storages: Sequence[Tensor]) -> None:
        self._shelves, self._link = shelves, shelves.link
        self._buffers = [shelves.take(place, len(on_device)) for place, on_device in enumerate(storages)]
        self._pairs = [(each, buffer[: len(each)]) for each, buffer in zip(storages, self._buffers, strict=True)]
        self._copies: list[Pending] = [self._link.copy(*pair, TO_HOST, ACTIVATIONS) for pair in self._pairs]

    def vacate(self) -> None:
        self._wait_for_copies()
        for on_device, _ in self._pairs:
            self._link.resize(on_device.untyped_storage(), 0)

    def fetch(self) -> None:
        """Does nothing if it has been called before."""
        if self._copies:
            return
        for on_device, on_host in self._pairs:
            self._link.resize(on_device.untyped_storage(), len(on_host))
            self._copies.append(self._link.copy(on_host, on_device, TO_CARD, ACTIVATIONS))

    def wait(self) -> None:
        """Afterwards only the tape holds the tensors, so each is freed after its use."""
        self._wait_for_copies()
        self._shelves.put_back(self._buffers)
        self._pairs, self._buffers = [], []

    def _wait_for_copies(self) -> None:
        while self._copies:
            self._copies.pop().wait()


def _storage_bytes(tensor: Tensor) -> Tensor:
    """All of a tensor's storage. Writing to this view does not count, for autograd, as a change of the tensor."""
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.data.as_strided((count,), (1,), 0).view(torch.uint8)

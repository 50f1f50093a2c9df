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


class Shelves:
    """A stage's buffers on the host. Pinning is slow, so they are made in the first step and used again."""

    def __init__(self, link: HostLink) -> None:
        self.link = link
        self._spare: dict[int, list[Tensor]] = defaultdict(list)  # By size.

    def store(self, tensors: Sequence[Tensor]) -> "Shelf":
        """Start to copy the tensors' whole storages."""
        distinct = {tensor.untyped_storage(): tensor for tensor in tensors}
        return Shelf(self, [_storage_bytes(tensor) for tensor in distinct.values()])

    def take(self, nbytes: int) -> Tensor:
        spare = self._spare[nbytes]
        return spare.pop() if spare else self.link.zeros(nbytes, torch.uint8, on_host=True)

    def put_back(self, buffer: Tensor) -> None:
        self._spare[len(buffer)].append(buffer)


class Shelf:
    """One block's activations in one microbatch. Call `vacate`, `fetch` and `wait`, in that order."""

    def __init__(self, shelves: Shelves, storages: Sequence[Tensor]) -> None:
        self._shelves, self._link = shelves, shelves.link
        self._pairs = [(on_device, shelves.take(len(on_device))) for on_device in storages]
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
        while self._pairs:
            self._shelves.put_back(self._pairs.pop()[1])

    def _wait_for_copies(self) -> None:
        while self._copies:
            self._copies.pop().wait()


def _storage_bytes(tensor: Tensor) -> Tensor:
    """All of a tensor's storage. Writing to this view does not count, for autograd, as a change of the tensor."""
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.data.as_strided((count,), (1,), 0).view(torch.uint8)

"""The host's memory as storage for a device: buffers there, and copies to and from them beside the computation.

A copy starts once all the work that was queued before it is done, and whoever waits for it holds up only the work that
is queued afterwards. Every buffer is allocated on the computation's stream and kept until its copy has been waited for.
So the allocator can never hand out memory that a copy still uses, and the host never has to wait.

On the CPU the same copies run at once, between buffers that are just as separate.
"""

import contextlib
import mmap
import weakref
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import _disable_current_modes

from megafp8.console import size_text
from megafp8.errors import RunFailed
from megafp8.parallel.group import Pending, Traffic

TO_CARD, TO_HOST = "to card", "to host"  # In the traffic's counts, each stands where a group's name does.


class HostLink:
    """`what` names a copy's cargo, for the counts."""

    def __init__(self, device: torch.device, traffic: Traffic) -> None:
        self.device = device
        self.host_bytes = 0  # Of the buffers that it has made, and that are still in use.
        self.on_resize: list[Callable[[UntypedStorage], None]] = []
        self._traffic = traffic
        self._storages: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._streams: dict[str, torch.cuda.Stream] = {}  # One for each direction, so that both are used at once.

    def zeros(self, count: int, dtype: torch.dtype, on_host: bool) -> Tensor:
        """A flat buffer that is to last."""
        if not (on_host and count):
            return torch.zeros(count, dtype=dtype, device=self.device)
        with _disable_current_modes():  # It is none of the device's memory, which a meter may be counting.
            buffer = _host_zeros(count * dtype.itemsize, self.device, self._streams).view(dtype)
        self._storages.add(buffer.untyped_storage())
        self.host_bytes += buffer.nbytes
        return buffer

    def room(self, count: int, dtype: torch.dtype) -> Tensor:
        """A flat buffer on the device, for something that is passing through."""
        return torch.empty(count, dtype=dtype, device=self.device)

    def holds(self, tensor: Tensor) -> bool:
        """Whether the tensor lies in one of the host's buffers."""
        return tensor.untyped_storage() in self._storages

    def borrow(self, home: Tensor, what: str) -> Pending:
        """The tensor on the device: itself, or a copy if its home is the host."""
        if not self.holds(home):
            return Pending(home)
        return self.copy(home, self.room(home.numel(), home.dtype).view(home.shape), TO_CARD, what)

    def give_back(self, borrowed: Tensor, home: Tensor, what: str) -> Pending:
        """Undo `borrow`, after the tensor has changed."""
        return self.copy(borrowed, home, TO_HOST, what) if self.holds(home) else Pending(home)

    def copy(self, source: Tensor, target: Tensor, direction: str, what: str) -> Pending:
        assert source.is_contiguous() and target.is_contiguous() and source.dtype == target.dtype
        route, traffic = (direction, what), self._traffic
        traffic.sent_bytes[route] += source.nbytes
        traffic.calls[route] += 1
        if self.device.type == "meta":
            works = [SimpleNamespace(wait=traffic.observe(route, source.nbytes))] if traffic.observe else []
        else:
            works = self._start(source, target, direction)
        return Pending(target, works, [source])

    def resize(self, storage: UntypedStorage, nbytes: int) -> None:
        """Free a storage's memory, or give it new memory, under all the tensors that view it."""
        storage.resize_(nbytes)
        for listener in self.on_resize:
            listener(storage)

    def synchronize(self) -> None:
        """Hold the host until every copy is done. Only then may it read or write its buffers itself."""
        for stream in self._streams.values():
            stream.synchronize()

    def _start(self, source: Tensor, target: Tensor, direction: str) -> list[Any]:
        """Returns what to wait for."""
        if self.device.type != "cuda":
            target.copy_(source)
            return []
        if direction not in self._streams:
            self._streams[direction] = torch.cuda.Stream(self.device)
        stream = self._streams[direction]
        stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            self._enqueue(source, target)
        return [stream.record_event()]  # Its `wait` holds up the current stream, and not the host.

    def _enqueue(self, source: Tensor, target: Tensor) -> None:
        target.copy_(source, non_blocking=True)


def _host_zeros(nbytes: int, device: torch.device, streams: Mapping[str, torch.cuda.Stream]) -> Tensor:
    """Bytes in pages of their own. PyTorch's pinned allocator would round each buffer up to a power of two."""
    if device.type == "meta":
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    try:
        pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise _no_room(nbytes, str(error)) from None
    array = np.frombuffer(pages, np.uint8)
    if device.type == "cuda":
        # A child of a fork would get a copy of every pinned page, or share it until the parent wrote and lost the pin.
        pages.madvise(mmap.MADV_DONTFORK)
        with contextlib.suppress(OSError):  # Large pages are quicker to pin, where the kernel has them.
            pages.madvise(mmap.MADV_HUGEPAGE)
        cuda = torch.cuda.cudart()
        if code := int(cuda.cudaHostRegister(array.ctypes.data, nbytes, 0)):
            raise _no_room(nbytes, f"CUDA error {code}")
        weakref.finalize(array, _unpin, array.ctypes.data, pages, streams).atexit = False
    return torch.from_numpy(array)


def _unpin(address: int, pages: mmap.mmap, streams: Mapping[str, torch.cuda.Stream]) -> None:
    """It holds the `pages`, so that they are unmapped only afterwards."""
    for stream in streams.values():
        stream.synchronize()
    torch.cuda.cudart().cudaHostUnregister(address)


def _no_room(nbytes: int, cause: str) -> RunFailed:
    return RunFailed(
        f"The host could not provide {size_text(nbytes)} more of pinned memory for --offload ({cause}). Offload fewer "
        "parts, or allow the job more memory; in Docker, also give --ulimit memlock=-1."
    )

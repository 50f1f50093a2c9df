"""Collectives over one group of ranks. All tensor traffic passes through here, and is counted."""

import math
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megafp8.parallel.trail import Trail

# Renamed in torch 2.13.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
SEND, RECEIVE = True, False  # The direction of a transfer in `exchange`.
UNEVEN, BROADCAST = "all_to_all_uneven", "broadcast"  # Their names in the counts.


@dataclass
class Traffic:
    """What one rank has asked of its groups, keyed by (group, collective)."""

    sent_bytes: Counter[tuple[str, str]] = field(default_factory=Counter)  # The least that the collective needs.
    calls: Counter[tuple[str, str]] = field(default_factory=Counter)
    latest: tuple[str, str] | None = None
    mark: Callable[[], None] | None = None  # If set, it is called before and after each wait for a peer.
    trail: Trail | None = None  # If set, it is marked at each collective's start, and around each wait.
    # If set, a dry run calls it with each transfer's route and bytes, and calls the result when it waits for that one.
    observe: Callable[[tuple[str, str], int], Callable[[], None]] | None = None


class Pending:
    """A transfer in flight. It owns its buffers until `wait` is called, which may happen more than once."""

    def __init__(
        self, result: Tensor, works: Sequence[Any] = (), held: Sequence[Tensor] = (), traffic: Traffic | None = None
    ) -> None:
        self._result, self._works, self._held, self._traffic = result, works, held, traffic

    @property
    def buffer(self) -> Tensor:
        """The tensor that `wait` will return. Until then it may be viewed, but not read."""
        return self._result

    def wait(self) -> Tensor:
        if not (self._works or self._held):  # Every use of a weight comes through here.
            return self._result
        mark = self._traffic.mark if self._works and self._traffic else None
        trail = self._traffic.trail if self._works and self._traffic else None
        if mark:
            mark()
        if trail:
            trail.mark()
        for work in self._works:
            work.wait()
        if trail:
            trail.mark(ends_wait=True)
        if mark:
            mark()
        self._works = self._held = ()  # On gloo, a second wait on a send or a receive would hang.
        return self._result


class Group:
    """Some ranks, as seen from one of them. Tensors are split and joined along their first axis.

    A group of one does nothing. A group without a `handle` allocates and counts but sends nothing, for dry runs.
    """

    def __init__(self, name: str, ranks: Sequence[int], rank: int, handle: Any, traffic: Traffic) -> None:
        self.name, self.ranks, self.handle, self.traffic = name, tuple(ranks), handle, traffic
        self.size, self.rank = len(ranks), ranks.index(rank)
        self._milestones: deque[torch.cuda.Event] = deque()

    def share(self, count: int) -> slice:
        """This rank's even part of `count` things."""
        return slice(self.rank * count // self.size, (self.rank + 1) * count // self.size)

    def all_reduce(self, x: Tensor, largest: bool = False) -> Pending:
        """Sum `x` in place, or take its maximum."""
        if self.size == 1:
            return Pending(x)
        op = dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM
        return self._start("all_reduce", 2 * self._sent_bytes(x), x, x, lambda _, x, **to: dist.all_reduce(x, op, **to))

    def all_reduce_amax(self, magnitudes: Tensor) -> Pending:
        """Raise FP32 magnitudes to their maximum. They travel as integers, since a float maximum may drop a NaN."""
        if self.size == 1:
            return Pending(magnitudes)
        return self.all_reduce(magnitudes.view(torch.int32).bitwise_and_(0x7FFFFFFF), largest=True)

    def all_gather(self, shard: Tensor, out: Tensor | None = None) -> Pending:
        """`shard` may be this rank's part of `out`, and must be in a group of one."""
        if self.size == 1:
            return Pending(shard)
        if out is None:
            out = shard.new_empty((self.size * shard.shape[0], *shard.shape[1:]))
        return self._start("all_gather", self._sent_bytes(out), out, shard, _all_gather)

    def reduce_scatter(self, x: Tensor, out: Tensor | None = None) -> Pending:
        """`out` may be this rank's part of `x`, and must be in a group of one."""
        if self.size == 1:
            return Pending(x)
        if out is None:
            out = x.new_empty((x.shape[0] // self.size, *x.shape[1:]))
        return self._start("reduce_scatter", self._sent_bytes(x), out, x, _reduce_scatter)

    def all_to_all(self, x: Tensor) -> Pending:
        """Send part `r` of `x` to rank `r`. Part `r` of the result came from rank `r`."""
        if self.size == 1:
            return Pending(x)
        return self._start("all_to_all", self._sent_bytes(x), torch.empty_like(x), x, dist.all_to_all_single)

    def all_to_all_uneven(self, x: Tensor, sent: list[int], out: Tensor, received: list[int]) -> Pending:
        """As `all_to_all`, with so many rows to and from each rank, at the starts of two buffers. Any may be 0.

        The result is the rows of `out` that were received.
        """
        x, out = x[: sum(sent)], out[: sum(received)]
        if self.size == 1:
            return Pending(out.copy_(x))
        width = math.prod(x.shape[1:])
        collective = partial(
            dist.all_to_all_single,
            output_split_sizes=[rows * width for rows in received],
            input_split_sizes=[rows * width for rows in sent],
        )
        leaving, arriving = ((sum(rows) - rows[self.rank]) * width * x.itemsize for rows in (sent, received))
        return self._start(UNEVEN, leaving, out, x, collective, arriving)

    def broadcast(self, x: Tensor, source: int) -> Pending:
        """Overwrite `x` with that rank's."""
        if self.size == 1:
            return Pending(x)
        return self._start(
            BROADCAST, self._sent_bytes(x), x, x, lambda _, x, **to: dist.broadcast(x, self.ranks[source], **to)
        )

    def exchange(self, transfers: Sequence[tuple[bool, int, Tensor]]) -> Pending:
        """Start (is_send, peer, tensor) transfers as one batch. Peers match them in order, without tags."""
        sent_bytes = sum(tensor.nbytes for is_send, _, tensor in transfers if is_send)
        self._count("send", sent_bytes)
        if self.handle is None:
            return self._dry("send", sent_bytes, transfers[0][2].new_empty(0), [tensor for _, _, tensor in transfers])
        tensors = [_wire(tensor) for _, _, tensor in transfers]
        # Gloo's collectives take a GPU's tensors, but its transfers do not.
        staged = tensors[0].is_cuda and dist.get_backend(self.handle) == "gloo"
        wires = [tensor.cpu() if staged else tensor for tensor in tensors]
        operations, copies = [], []
        for (is_send, peer, _), tensor, wire in zip(transfers, tensors, wires, strict=True):
            operations.append(dist.P2POp(dist.isend if is_send else dist.irecv, wire, self.ranks[peer], self.handle))
            if staged and not is_send:
                copies.append(SimpleNamespace(wait=partial(tensor.copy_, wire)))
        return Pending(tensors[0].new_empty(0), [*dist.batch_isend_irecv(operations), *copies], wires, self.traffic)

    def stay_within(self, calls: int, device: torch.device) -> None:
        """Hold the host back until a GPU has reached the point where this was called that many `calls` ago."""
        if device.type != "cuda":
            return
        self._milestones.append(torch.cuda.current_stream(device).record_event())
        if len(self._milestones) > calls:
            self._milestones.popleft().synchronize()

    def _sent_bytes(self, whole: Tensor) -> int:
        return whole.nbytes * (self.size - 1) // self.size

    def _count(self, kind: str, sent_bytes: int) -> None:
        self.traffic.latest = key = (self.name, kind)
        self.traffic.sent_bytes[key] += sent_bytes
        if self.traffic.trail and kind != "send":  # Before the count, since a full queue blocks the host here.
            self.traffic.trail.mark(starts=self.name)
        self.traffic.calls[key] += 1

    def _dry(self, kind: str, sent_bytes: int, out: Tensor, held: Sequence[Tensor]) -> Pending:
        observe = self.traffic.observe
        works = [SimpleNamespace(wait=observe((self.name, kind), sent_bytes))] if observe else []
        return Pending(out, works, held)

    def _start(
        self, kind: str, sent_bytes: int, out: Tensor, x: Tensor, collective: Callable[..., Any], arriving: int = 0
    ) -> Pending:
        """If more bytes are `arriving` than are sent, a dry run takes the time of those."""
        # Gloo reduces the wrong elements of a strided view, without an error.
        assert x.is_contiguous() and out.is_contiguous(), f"{kind} needs contiguous tensors"
        self._count(kind, sent_bytes)
        if self.handle is None:
            return self._dry(kind, max(sent_bytes, arriving), out, [x])
        return Pending(out, [collective(_wire(out), _wire(x), group=self.handle, async_op=True)], [x], self.traffic)


def _wire(x: Tensor) -> Tensor:
    """Flat, and FP8 as plain bytes, which every backend carries."""
    return x.view(-1).view(torch.uint8) if x.element_size() == 1 else x.view(-1)


SOLO = Group("solo", [0], 0, None, Traffic())

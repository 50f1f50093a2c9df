"""Make gloo as unforgiving as a GPU about the buffers of a transfer in flight.

Until `wait`, an output holds NaN, and touching it or the input fails the test. Gloo alone would usually have finished.
Copies to and from the host are held to the same. A buffer for a passing block holds NaN before and after its use.
"""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import _disable_current_modes

from megafp8.optim.weights import StreamedWeights
from megafp8.parallel import Group, HostLink, Pending


class Withheld:
    """A finished transfer, whose results are delivered only when it is waited for."""

    def __init__(self, inputs, outputs, results, open_transfers):
        self.deliveries, self.open_transfers = list(zip(outputs, results, strict=True)), open_transfers
        for out in outputs:
            _bytes(out).fill_(0xFF)  # NaN in every float type.
        self.watched = [(tensor, _bytes(tensor).clone()) for tensor in (*inputs, *outputs)]
        open_transfers.add(self)

    def wait(self):
        assert all(torch.equal(_bytes(now), then) for now, then in self.watched), "a buffer changed in flight"
        for out, result in self.deliveries:
            _bytes(out).copy_(_bytes(result))
        self.open_transfers.remove(self)


def _bytes(tensor):
    return tensor.view(-1).view(torch.uint8)


@contextmanager
def strict_transfers():
    """Yields the set of transfers that have not been waited for."""
    start, exchange, open_transfers = Group._start, Group.exchange, set()

    def strict_start(group, kind, sent_bytes, out, x, collective, arriving=0):
        assert x.is_contiguous() and out.is_contiguous()
        copy = x.clone()
        result = copy if out is x else torch.empty_like(out)
        real = start(group, kind, sent_bytes, result, copy, collective, arriving)
        return Pending(out, [real, Withheld([x], [out], [result], open_transfers)])

    def strict_exchange(group, transfers):
        copies = [(is_send, peer, tensor.clone()) for is_send, peer, tensor in transfers]
        real = exchange(group, copies)
        sent = [tensor for is_send, _, tensor in transfers if is_send]
        outputs, results = ([tensor for is_send, _, tensor in some if not is_send] for some in (transfers, copies))
        return Pending(torch.empty(0), [real, Withheld(sent, outputs, results, open_transfers)])

    def strict_copy(link, source, target, direction):
        assert link.holds(source) != link.holds(target)
        return [Withheld([source], [target], [source.clone()], open_transfers)]

    def strict_room(link, count, dtype):
        buffer = room(link, count, dtype)
        _bytes(buffer).fill_(0xFF)
        return buffer

    def strict_release(weights):
        whole = weights._arrival.wait()
        release(weights)
        _bytes(whole).fill_(0xFF)

    room, release = HostLink.room, StreamedWeights.release
    with (
        patch.multiple(Group, _start=strict_start, exchange=strict_exchange),
        patch.multiple(HostLink, _start=strict_copy, room=strict_room),
        patch.object(StreamedWeights, "release", strict_release),
    ):
        yield open_transfers


@contextmanager
def uncounted_messages():
    """Gloo's thread may hold a message for a moment after its transfer. So it gets copies, which no peak counts."""
    start = Group._start

    def start_on_copies(group, kind, sent_bytes, out, x, collective, arriving=0):
        def on_copies(result, source, **options):
            with _disable_current_modes():
                sent = source.clone()
                received = sent if out is x else torch.empty_like(result)
            work = collective(received, sent, **options)
            return SimpleNamespace(wait=lambda: (work.wait(), result.copy_(received)))

        return start(group, kind, sent_bytes, out, x, on_copies, arriving)

    with patch.object(Group, "_start", start_on_copies):
        yield

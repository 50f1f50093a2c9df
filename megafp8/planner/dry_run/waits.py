"""How long a rank's device stands idle for its transfers, from the order in which it starts them and waits for them.

Each group's link carries one transfer at a time, in the order of their starts, while the device goes on computing. A
wait stalls the device until that transfer has arrived, and so delays everything after it.

The host is taken to be well ahead of the device, until it waits to read from it. From then on it has no lead, and the
device also stalls wherever it has done all that the host has had time to issue.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from megafp8.parallel.copies import HOST_READ

READ_SECONDS = 100e-6  # An assumption: for the host to wake from a read, and to work out sizes from it.
Route = tuple[str, str]  # A group, and a collective.


class Event(NamedTuple):
    """The start of a transfer, or a wait for one."""

    at: float  # The seconds that the device has computed for, without any stall.
    transfer: int
    route: Route
    sent_bytes: int
    waits: bool
    issued: float = 0.0  # The seconds that the host has spent on launches.


def exposed_seconds(events: Sequence[Event], wire_seconds: Callable[[Route, int], float]) -> float:
    stalled = 0.0
    link_free: dict[str, float] = {}
    arrivals: dict[int, float] = {}
    host_start = -math.inf  # When a host that is where it is now would have issued its first launch.
    for event in events:
        stalled = max(stalled, host_start + event.issued - event.at)
        now = event.at + stalled
        group, _ = event.route
        if event.route == HOST_READ:
            if not event.waits:
                arrivals[event.transfer] = now
            elif event.transfer in arrivals:
                host_start = max(host_start, arrivals[event.transfer] - event.issued) + READ_SECONDS
        elif event.waits:
            stalled += max(0.0, arrivals.get(event.transfer, now) - now)
        else:
            start = max(now, link_free.get(group, now))
            arrival = start + wire_seconds(event.route, event.sent_bytes)
            arrivals[event.transfer] = arrival
            link_free[group] = arrival
    return stalled

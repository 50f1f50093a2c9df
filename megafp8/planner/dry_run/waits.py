"""How long a rank's device stands idle for its transfers, from the order in which it starts them and waits for them.

Each group's link carries one transfer at a time, in the order of their starts, while the device goes on computing. A
wait stalls the device until that transfer has arrived, and so delays everything after it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

Route = tuple[str, str]  # A group, and a collective.


class Event(NamedTuple):
    """The start of a transfer, or a wait for one."""

    at: float  # The seconds that the device has computed for, without any stall.
    transfer: int
    route: Route
    sent_bytes: int
    waits: bool


def exposed_seconds(events: Sequence[Event], wire_seconds: Callable[[Route, int], float]) -> float:
    stalled = 0.0
    link_free: dict[str, float] = {}
    arrivals: dict[int, float] = {}
    for event in events:
        now = event.at + stalled
        group, _ = event.route
        if event.waits:
            stalled += max(0.0, arrivals.get(event.transfer, now) - now)
        else:
            start = max(now, link_free.get(group, now))
            arrival = start + wire_seconds(event.route, event.sent_bytes)
            arrivals[event.transfer] = arrival
            link_free[group] = arrival
    return stalled

"""Place the sends and receives among each rank's passes, in an order that cannot deadlock.

NCCL matches transfers in the order they were posted, with no tags and no buffering. So the passes are timed in a
simulation, every message is keyed by when it is produced, and all ranks post theirs in that one order. The earliest
unfinished transfer is then always at the head of both its queues. They are posted one at a time, because the calls
in one NCCL group may block each other unless the peer's group mirrors it.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from megafp8.pipeline.schedules import Action, rank_order

SEND_PATIENCE = 2  # Passes that a transfer may overlap before it is waited for, which frees what it sent.
FORWARD_TIME, BACKWARD_TIME = 1, 2  # In the simulation, where a transfer takes no time.


class Transfer(NamedTuple):
    is_send: bool
    peer: int
    consumer: Action  # The pass whose input this is.


class Tick(NamedTuple):
    """Post `transfers` in order, wait for those of all ticks up to `wait_through`, then run `action`."""

    transfers: tuple[Transfer, ...]
    wait_through: int
    action: Action | None


class Span(NamedTuple):
    """When a pass runs in the simulation."""

    start: int
    end: int


class Event(NamedTuple):
    """A pass or a transfer on one rank. The fields are in the order in which events sort."""

    time: int
    is_pass: bool  # So that a transfer is posted before a pass that starts at the same time.
    action: Action  # The pass, or the one whose input travels. It breaks ties alike on both ranks.
    transfer: Transfer | None = None


@functools.lru_cache(maxsize=8)
def build_table(ranks: int, virtual: int, microbatches: int, training: bool) -> list[list[Tick]]:
    orders = [rank_order(rank, ranks, virtual, microbatches, training) for rank in range(ranks)]
    times = simulate(orders, ranks * virtual)
    events: list[list[Event]] = [[] for _ in orders]
    for action, span in times.items():
        rank = action.stage % ranks
        events[rank].append(Event(span.start, is_pass=True, action=action))
        source = producer(action, ranks * virtual)
        if source and source.stage != action.stage:
            sender = source.stage % ranks
            send = Transfer(is_send=True, peer=rank, consumer=action)
            receive = Transfer(is_send=False, peer=sender, consumer=action)
            events[sender].append(Event(times[source].end, is_pass=False, action=action, transfer=send))
            events[rank].append(Event(times[source].end, is_pass=False, action=action, transfer=receive))
    return [_ticks(sorted(own)) for own in events]


def producer(action: Action, stages: int) -> Action | None:
    """The pass whose result `action` starts from."""
    if not action.backward:
        return action._replace(stage=action.stage - 1) if action.stage else None
    if action.stage == stages - 1:
        return action._replace(backward=False)
    return action._replace(stage=action.stage + 1)


def simulate(orders: Sequence[Sequence[Action]], stages: int) -> dict[Action, Span]:
    """When each pass starts and ends. The ranks take turns, and each runs until it needs a pass that has not run."""
    times: dict[Action, Span] = {}
    done = [0] * len(orders)  # Passes, by rank.
    clocks = [0] * len(orders)
    while len(times) < sum(map(len, orders)):
        before = len(times)
        for rank, order in enumerate(orders):
            while done[rank] < len(order):
                action = order[done[rank]]
                source = producer(action, stages)
                if source and source not in times:
                    break
                start = max(clocks[rank], times[source].end if source else 0)
                clocks[rank] = start + (BACKWARD_TIME if action.backward else FORWARD_TIME)
                times[action] = Span(start, clocks[rank])
                done[rank] += 1
        assert len(times) > before, "the passes wait for each other in a circle"
    return times


def _ticks(events: Sequence[Event]) -> list[Tick]:
    """A tick for each pass, with the transfers since the one before, and a last tick that waits for everything."""
    ticks: list[Tick] = []
    batch: list[Transfer] = []
    arrives_in: dict[Action, int] = {}
    for event in events:
        if event.transfer:
            batch.append(event.transfer)
            arrives_in[event.action] = len(ticks)
        else:
            wait_through = max(arrives_in.get(event.action, -1), len(ticks) - SEND_PATIENCE)
            ticks.append(Tick(tuple(batch), wait_through, event.action))
            batch = []
    return [*ticks, Tick(tuple(batch), wait_through=len(ticks), action=None)]

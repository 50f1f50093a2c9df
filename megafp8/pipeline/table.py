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


class Transfer(NamedTuple):
    is_send: bool
    peer: int
    consumer: Action  # The pass whose input this is.


class Tick(NamedTuple):
    """Post `transfers` in order, wait for those of all rows up to `wait_through`, then run `action`."""

    transfers: tuple[Transfer, ...]
    wait_through: int
    action: Action | None


@functools.lru_cache(maxsize=8)
def build_table(ranks: int, virtual: int, microbatches: int, training: bool) -> list[list[Tick]]:
    orders = [rank_order(rank, ranks, virtual, microbatches, training) for rank in range(ranks)]
    times = simulate(orders, ranks * virtual)
    events: list[list[tuple[int, bool, Action, Transfer | None]]] = [[] for _ in orders]
    for action, (start, _) in times.items():
        rank, source = action.stage % ranks, producer(action, ranks * virtual)
        events[rank].append((start, True, action, None))
        if source and source.stage != action.stage:
            sender, sent = source.stage % ranks, times[source][1]
            events[sender].append((sent, False, action, Transfer(True, rank, action)))
            events[rank].append((sent, False, action, Transfer(False, sender, action)))
    return [_rows([transfer or action for _, _, action, transfer in sorted(mine)]) for mine in events]


def producer(action: Action, stages: int) -> Action | None:
    """The pass whose result `action` starts from."""
    if not action.backward:
        return action._replace(stage=action.stage - 1) if action.stage else None
    return action._replace(stage=action.stage + 1) if action.stage + 1 < stages else action._replace(backward=False)


def simulate(orders: Sequence[Sequence[Action]], stages: int) -> dict[Action, tuple[int, int]]:
    """When each pass starts and ends, if a forward takes 1, a backward 2 and a transfer nothing."""
    times: dict[Action, tuple[int, int]] = {}
    done, clocks = [0] * len(orders), [0] * len(orders)
    while len(times) < sum(map(len, orders)):
        before = len(times)
        for rank, order in enumerate(orders):
            while done[rank] < len(order):
                action = order[done[rank]]
                source = producer(action, stages)
                if source and source not in times:
                    break
                start = max(clocks[rank], times[source][1] if source else 0)
                clocks[rank] = start + 1 + action.backward
                times[action] = start, clocks[rank]
                done[rank] += 1
        assert len(times) > before, "the passes wait for each other in a circle"
    return times


def _rows(events: Sequence[Transfer | Action]) -> list[Tick]:
    rows: list[Tick] = []
    batch: list[Transfer] = []
    arrives_in: dict[Action, int] = {}
    for event in events:
        if isinstance(event, Transfer):
            batch.append(event)
            arrives_in[event.consumer] = len(rows)
        else:
            rows.append(Tick(tuple(batch), max(arrives_in.get(event, -1), len(rows) - SEND_PATIENCE), event))
            batch = []
    return [*rows, Tick(tuple(batch), len(rows), None)]

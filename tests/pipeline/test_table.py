"""Schedule tables, run through a strict model of NCCL and held to the textbook's figures."""

import itertools
import random
from collections import deque

import pytest

from megafp8.pipeline.schedules import rank_order
from megafp8.pipeline.table import SEND_PATIENCE, Tick, Transfer, build_table, simulate


def finishes(table, stages):
    """Whether every rank ends, if each has one queue, nothing is buffered, and there are no tags.

    A transfer happens only while both of its ends are at the heads of their ranks' queues.
    """
    queues, at, posted = [deque() for _ in table], [0] * len(table), [-1] * len(table)
    ready = [set() for _ in table]  # The passes whose input is here.

    def host(rank):
        if at[rank] == len(table[rank]):
            return False
        transfers, wait_through, action = table[rank][at[rank]]
        if posted[rank] < at[rank]:
            posted[rank] = at[rank]
            assert all(each.consumer in ready[rank] for each in transfers if each.is_send), "sent before it exists"
            queues[rank].extend((at[rank], transfer) for transfer in transfers)
            return True
        if queues[rank] and queues[rank][0][0] <= wait_through:
            return False
        if action:
            assert action in ready[rank] or action[:2] == (False, 0), "ran before its input arrived"
            unawaited = table[rank][max(0, wait_through + 1) : at[rank] + 1]
            assert all(each.consumer != action for row in unawaited for each in row.transfers), "it was only lucky"
            step, turns = -1 if action.backward else 1, action[:2] == (False, stages - 1)
            ready[rank].add(action._replace(backward=True) if turns else action._replace(stage=action.stage + step))
        at[rank] += 1
        return True

    def wire(rank):
        if not queues[rank] or not (send := queues[rank][0][1]).is_send or not queues[send.peer]:
            return False
        receive = queues[send.peer][0][1]
        if receive.is_send or receive.peer != rank:
            return False
        assert send.consumer == receive.consumer, "a message reached the wrong receive"
        queues[rank].popleft(), queues[send.peer].popleft(), ready[send.peer].add(send.consumer)
        return True

    while any([step(rank) for rank in range(len(table)) for step in (host, wire)]):
        pass
    return at == [len(rows) for rows in table] and not any(queues)


def shapes():
    """Every small shape, and a seeded sample of those with up to 16 ranks."""
    chooser = random.Random(0)
    yield from itertools.product((2, 3, 4), (1, 2, 3), range(1, 10))
    for _ in range(40):
        yield chooser.randint(5, 16), chooser.randint(1, 4), chooser.randint(1, 36)
    yield 16, 4, 33


@pytest.mark.slow
@pytest.mark.parametrize("training", [True, False])
def test_no_table_deadlocks_and_every_pass_runs_once(training):
    for ranks, virtual, microbatches in shapes():
        table = build_table(ranks, virtual, microbatches, training)
        passes = sorted(row.action for rows in table for row in rows if row.action)
        assert passes == list(
            itertools.product((False, True)[: 1 + training], range(ranks * virtual), range(microbatches))
        )
        assert finishes(table, ranks * virtual), (ranks, virtual, microbatches)


def in_program_order(ranks, microbatches):
    """1F1B as it is usually first written: receive, compute, send. Gloo runs this, and NCCL hangs."""
    table = []
    for rank in range(ranks):
        rows = []
        for action in rank_order(rank, ranks, 1, microbatches, True):
            step = -1 if action.backward else 1
            receives = (Transfer(False, rank - step, action),) if 0 <= rank - step < ranks else ()
            rows.append(Tick(receives, len(rows), action))
            if 0 <= rank + step < ranks:
                sends = (Transfer(True, rank + step, action._replace(stage=rank + step)),)
                rows.append(Tick(sends, -1, None))
        table.append([*rows, Tick((), len(rows), None)])
    return table


def test_the_model_finds_the_deadlock_in_a_known_bad_table():
    assert finishes(in_program_order(2, 1), 2)
    assert not finishes(in_program_order(2, 4), 2)


@pytest.mark.parametrize(("ranks", "virtual", "rounds"), [*itertools.product((2, 4, 7, 16), (1, 2, 4), (1, 2, 5))])
def test_bubble_and_live_activations_are_the_textbooks(ranks, virtual, rounds):
    """Narayanan et al. (2021): the bubble is (p - 1) / (v m). Korthikanti et al. (2022) count the activations."""
    microbatches = ranks * rounds
    orders = [rank_order(rank, ranks, virtual, microbatches, True) for rank in range(ranks)]
    busy = 3 * virtual * microbatches
    end = max(end for _, end in simulate(orders, ranks * virtual).values())
    assert (end - busy) / busy == pytest.approx((ranks - 1) / (virtual * microbatches))
    live = max(itertools.accumulate(-1 if action.backward else 1 for action in orders[0]))
    textbook = ranks if virtual == 1 else ranks * virtual + ranks - 1
    assert live == min(textbook, virtual * microbatches)


@pytest.mark.slow
def test_an_output_is_freed_soon_after_it_is_sent():
    for shape in shapes():
        for rows in build_table(*shape, True):
            assert all(row.wait_through >= index - SEND_PATIENCE for index, row in enumerate(rows))
            assert rows[-1].wait_through == len(rows) - 1

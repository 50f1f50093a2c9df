"""Test and time the collectives."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from megafp8.console import size_text
from megafp8.doctor.health import Finding
from megafp8.parallel import Grid, Group

REPEATS = 5


class _Collective(NamedTuple):
    run: Callable[[Tensor], Tensor]
    expected: Callable[[], Tensor]  # What this rank should receive.


def collectives(grid: Grid, device: torch.device, size_bytes: int) -> Iterator[tuple[str, Callable[[], list[Finding]]]]:
    """For each collective that training uses, its name and a trial that all ranks run together."""
    group = grid.world
    rank = group.rank
    size = group.size
    width = max(1, size_bytes // torch.float32.itemsize // size)

    def parts(owner: int) -> Tensor:
        """`[ranks, width]` of small whole numbers, which differ by owner, part and place, and sum exactly."""
        return ((torch.arange(size * width, device=device) % 251).view(size, width) + owner).float()

    def summed() -> Tensor:
        return parts(0) * size + size * (size - 1) // 2

    def row_of_each(row: int) -> Tensor:
        return parts(0)[row] + torch.arange(size, device=device).unsqueeze(1)

    # As tokens travel to their experts: a whole part, half of one or nothing, the same in both directions.
    counts = [width * ((rank + peer + 1) % 3) // 2 for peer in range(size)]

    def cut_short(x: Tensor) -> Tensor:
        return torch.cat([part[:count] for part, count in zip(x, counts, strict=True)])

    def unevenly(x: Tensor) -> Tensor:
        return group.all_to_all_uneven(cut_short(x), counts, x.new_empty(sum(counts)), counts).wait()

    tested = {
        "all_reduce": _Collective(run=lambda x: group.all_reduce(x).wait(), expected=summed),
        "reduce_scatter": _Collective(
            run=lambda x: group.reduce_scatter(x).wait(), expected=lambda: summed()[rank : rank + 1]
        ),
        "all_gather": _Collective(run=lambda x: group.all_gather(x[:1]).wait(), expected=lambda: row_of_each(0)),
        "all_to_all": _Collective(run=lambda x: group.all_to_all(x).wait(), expected=lambda: row_of_each(rank)),
        "all_to_all_uneven": _Collective(run=unevenly, expected=lambda: cut_short(row_of_each(rank))),
        "send": _Collective(run=lambda x: _round_the_ring(group, x), expected=lambda: parts((rank - 1) % size)),
    }

    def trial(name: str) -> list[Finding]:
        return [_check_and_time(grid, name, tested[name], parts(rank))]

    for name in tested:
        yield name, partial(trial, name)


def _check_and_time(grid: Grid, name: str, collective: _Collective, x: Tensor) -> Finding:
    """A rank that gets wrong values still takes the timed turns, since the others would wait for it."""
    traffic = grid.world.traffic
    is_right = torch.equal(collective.run(x), collective.expected())  # Also the warm-up.
    grid.control.any(False)  # A barrier, so that all clocks start together.
    bytes_before = traffic.sent_bytes.total()
    began = time.perf_counter()
    for _ in range(REPEATS):
        result = collective.run(x)
    result.flatten()[:1].tolist()  # Waits for the device.
    seconds = grid.control.reduce(time.perf_counter() - began, max) / REPEATS
    if not is_right:
        return Finding("network", f"{name} gave wrong values", failed=True)
    rate = (traffic.sent_bytes.total() - bytes_before) / REPEATS / seconds
    return Finding("network", f"{name} of {size_text(x.nbytes)}: {seconds * 1e3:.2f} ms, {size_text(rate)}/s a rank")


def _round_the_ring(group: Group, x: Tensor) -> Tensor:
    received = torch.empty_like(x)
    send_to_next = (True, (group.rank + 1) % group.size, x)
    receive_from_previous = (False, (group.rank - 1) % group.size, received)
    group.exchange([send_to_next, receive_from_previous]).wait()
    return received

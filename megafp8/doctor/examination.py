"""Examine every rank of a job, then the network between them."""

import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import torch.distributed as dist

from megafp8.config import ParallelConfig
from megafp8.doctor.health import Finding, examine
from megafp8.doctor.network import collectives
from megafp8.doctor.roll_call import RollCall, by_ranks
from megafp8.parallel import Grid
from megafp8.parallel.launch import connected, pick_device
from megafp8.parallel.naming import ranks_text


def examine_job(roll: RollCall, device_choice: str, config: ParallelConfig, size_bytes: int) -> Iterator[Finding]:
    """All ranks call this together, and rank 0 gets the findings. Each names its ranks, unless all found it."""
    device = pick_device(device_choice)
    connection = ExitStack()
    grid: Grid | None = None

    def step(name: str, work: Callable[[], list[Finding]]) -> Iterator[Finding]:
        results = roll.step(name, work)
        for finding, ranks in by_ranks([Finding(*row) for row in rows] for rows in results).items():
            everywhere = len(ranks) == roll.size
            yield finding if everywhere else finding._replace(text=f"{finding.text} ({ranks_text(ranks)})")

    def connect() -> list[Finding]:
        nonlocal grid
        control = connection.enter_context(connected(config, device))
        grid = Grid.build(config, kv_heads=1, rank=control.rank, control=control)
        return [Finding("network", f"{control.size} ranks over {dist.get_backend()}")]

    yield from step("joining", lambda: [Finding("host", socket.gethostname())])
    # A thread has its own current GPU, so the one that takes the steps picks it again.
    yield from step("checking the kernels", lambda: examine(pick_device(device_choice)))
    yield from step("connecting", connect)
    assert grid is not None  # A step that fails raises on every rank.
    for name, trial in collectives(grid, device, size_bytes):
        yield from step(f"testing {name}", trial)
    roll.step("disconnecting", connection.close)

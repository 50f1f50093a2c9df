"""Progress on standard error: a bar on a terminal, and otherwise a line now and then."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from megafp8.console import Ranks, remark

LINE_SECONDS = 30.0


@contextmanager
def progress(ranks: Ranks, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Yields the function to call with each amount that is done. Only rank 0 shows its share, which is like any."""
    console = Console(stderr=True)
    draws, writes = ranks.rank == 0 and console.is_terminal, ranks.rank == 0 and not console.is_terminal
    what = unit if ranks.size == 1 else f"{unit} on the first of {ranks.size} ranks"
    columns = (BarColumn(), MofNCompleteColumn(), what, TimeRemainingColumn())
    began = written_at = time.monotonic()
    done = 0

    def advance(amount: int) -> None:
        nonlocal done, written_at
        done += amount
        bar.update(task, completed=done)
        if writes and amount and (done == total or time.monotonic() > written_at + LINE_SECONDS):
            written_at = time.monotonic()
            remark(f"Done with {done:,} of {total:,} {what}, in {written_at - began:,.1f} s.")

    with Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not draws) as bar:
        task = bar.add_task(unit, total=total)
        yield advance

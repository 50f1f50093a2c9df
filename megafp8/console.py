"""Lines for people, from one rank."""

import sys
from typing import Protocol


class Ranks(Protocol):
    """This process's place in the job."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...


def say(control: Ranks, text: str, last_rank: bool = False) -> None:
    """Megatron's log lines come from the last rank, and its users' scripts look for them on the last node."""
    if control.rank == (control.size - 1 if last_rank else 0):
        sys.stdout.write(f"{text}\n")  # In one piece, so that two ranks' lines cannot mix.
        sys.stdout.flush()


def warn(control: Ranks, text: str) -> None:
    if control.rank == 0:
        warn_alone(text)


def warn_alone(text: str) -> None:
    """For what only this rank knows."""
    sys.stderr.write(f"megafp8: warning: {text}\n")
    sys.stderr.flush()


def size_text(count: float) -> str:
    unit = next((index for index in (3, 2, 1) if count >= 1000**index), 0)
    return f"{count / 1000**unit:.{1 if unit else 0}f} {('B', 'kB', 'MB', 'GB')[unit]}"

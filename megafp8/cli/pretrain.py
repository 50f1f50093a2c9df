"""`megafp8 pretrain`, `pretrain_gpt.py` and `python -m megafp8.pretrain`."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from megafp8.config import Config
from megafp8.errors import UserError
from megafp8.training.guards.signals import Signals

START_SKEW_SECONDS = 1.5  # Between the first and the last of a node's workers reaching `main`.


def main(argv: Sequence[str], parse: Callable[[Sequence[str]], Config] = Config.from_args) -> None:
    # When one worker exits, torchrun sends SIGTERM to the rest, and one of those may have the message to print.
    with Signals() as signals:
        launched = "TORCHELASTIC_RUN_ID" in os.environ
        if launched:  # torchrun restarts its workers after a failure or a join, and the scheduler's clock goes on.
            signals.started -= seconds_after_parent()
        try:
            _pretrain(lambda: parse(argv), signals, launched)
        finally:
            if launched:
                signals.ignore_afterwards()


def _pretrain(parse: Callable[[], Config], signals: Signals, launched: bool) -> None:
    try:
        config = parse()
    except UserError:
        if launched:
            time.sleep(START_SKEW_SECONDS)  # So that no worker is ended before it listens for signals.
        raise
    # After the flags, so that a mistake in them does not wait for torch.
    from megafp8.training.job import run_job

    run_job(config, signals)


def seconds_after_parent() -> float:
    """How much later than its parent this process started, or 0 where /proc does not say."""
    try:
        stats = [Path(f"/proc/{pid}/stat").read_bytes() for pid in (os.getpid(), os.getppid())]
    except OSError:
        return 0.0
    own, parents = (int(stat.rpartition(b")")[2].split()[19]) for stat in stats)
    return (own - parents) / os.sysconf("SC_CLK_TCK")

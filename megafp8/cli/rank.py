"""One rank of `megafp8 train`. It finds its flags in the launcher's folder, and leaves there what ended it."""

import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from megafp8.cli import exit_after_error, run
from megafp8.cli.failures import Failure, explained, report_failure
from megafp8.cli.pretrain import seconds_after_parent
from megafp8.config import Config
from megafp8.training.guards.signals import ALWAYS, Signals

_ORDERS = "orders.json"
_ORPHAN_POLL_SECONDS = 0.2


def write_orders(config: Config, folder: Path) -> None:
    """The ranks get the flags as the launcher checked them, though their file may be a pipe, or change meanwhile."""
    values = config.values() | {"idle": config.idle}
    (folder / _ORDERS).write_text(json.dumps({"values": values, "notes": config.notes, "launcher": os.getpid()}))


def failures_left(folder: Path) -> dict[int, Failure]:
    """By rank, the earliest first. One with the status 0 is a fault in the program, and its message is a traceback."""
    paths = sorted(folder.glob("*.failure"), key=lambda path: path.stat().st_mtime_ns)
    return {int(path.stem): Failure(*json.loads(path.read_text())) for path in paths}


def main(argv: Sequence[str]) -> None:
    folder = Path(argv[0])
    orders = json.loads((folder / _ORDERS).read_text())
    threading.Thread(target=_end_with, args=[orders["launcher"]], daemon=True).start()
    with Signals() as signals:
        signals.started -= seconds_after_parent()
        signals.listen(exit_signal := orders["values"].get("exit_signal", "SIGTERM"))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.Signals[name] for name in (*ALWAYS, exit_signal)])
        try:
            from megafp8.training.job import run_job

            run_job(Config.from_values(orders["values"]).replace(notes=tuple(orders["notes"])), signals)
        except Exception as error:
            failure = explained(error, trains=True) or Failure(traceback.format_exc(), status=0)
            _leave(failure, folder)
            sys.stdout.flush()
            exit_after_error(failure.status or 1)
        finally:
            signals.ignore_afterwards()


def _leave(failure: Failure, folder: Path) -> None:
    draft = folder / f"{os.environ['RANK']}.draft"
    try:
        draft.write_text(json.dumps(failure))
        draft.rename(draft.with_suffix(".failure"))
    except OSError:  # The disk may be what failed.
        report_failure(failure)


def _end_with(launcher: int) -> None:
    """A launcher that is killed can pass nothing on, and its ranks would keep their GPUs and the folder's lock."""
    while os.getppid() == launcher:
        time.sleep(_ORPHAN_POLL_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)  # The agent gives each rank a process group of its own.


if __name__ == "__main__":
    run(main)

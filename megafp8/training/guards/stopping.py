"""Requests to a run: signals, the time limit, callbacks, and the files `STOP`, `SAVE` and `DONE` in `--save`."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from megafp8.config import Config
from megafp8.errors import UserError
from megafp8.files import write_synced
from megafp8.parallel.grid import Control
from megafp8.training.guards.signals import Signals


class Asked(NamedTuple):
    stop: bool = False
    save: bool = False


class Requests:
    """Each rank sees only its own, so the trainer sums them before it acts. Rank 0 alone looks at the files."""

    def __init__(self, config: Config, signals: Signals, control: Control) -> None:
        self._signals, self._control, self._minutes = signals, control, config.control.exit_duration_in_mins
        save = None if config.eval.skip_train else config.checkpoint.save  # The files speak to the job that trains.
        self._folder = Path(save) if save else None
        self._reason: str | None = None  # Kept, so that a vote is never taken back.
        self._asked = Asked()  # By this rank's callbacks.

    def ask_to_stop(self) -> None:
        self._asked = self._asked._replace(stop=True)

    def ask_to_save(self) -> None:
        self._asked = self._asked._replace(save=True)

    def wants_stop(self) -> bool:
        if self._reason is None and self._signals.received:
            self._reason = f"signal {self._signals.received}"
        if self._reason is None and self._minutes and time.monotonic() - self._signals.started > 60 * self._minutes:
            self._reason = "--exit-duration-in-mins"
        if self._reason is None and self._has("STOP"):
            self._reason = "the STOP file"
        return self._reason is not None

    def wants_save(self) -> bool:
        return self._has("SAVE")

    def all_stop(self) -> bool:
        """Whether any rank wants to stop. This and the methods below are for all ranks to call together."""
        return self._control.any(self.wants_stop())

    def from_callbacks(self) -> Asked:
        """What the callbacks on any rank have asked for. A request to save is reported once."""
        own, self._asked = self._asked, self._asked._replace(save=False)
        if not self._control.any(any(own)):
            return Asked()
        everyone = self._control.gather(own)
        return Asked(stop=any(each.stop for each in everyone), save=any(each.save for each in everyone))

    def stop_reason(self) -> str:
        return next(reason for reason in self._control.gather(self._reason) if reason)

    def present(self, name: str) -> bool:
        return self._control.any(self._has(name))

    def remove(self, name: str) -> None:
        with self._changing(name) as path:
            if path:
                path.unlink(missing_ok=True)

    def write_done(self, iteration: int) -> None:
        with self._changing("DONE") as path:
            if path:
                write_synced(path, f"{iteration}\n".encode())

    def _has(self, name: str) -> bool:
        return self._control.rank == 0 and self._folder is not None and os.path.lexists(f"{self._folder}/{name}")

    @contextlib.contextmanager
    def _changing(self, name: str) -> Iterator[Path | None]:
        path = self._folder / name if self._folder and self._control.rank == 0 else None
        with self._control.agreed():
            try:
                yield path
            except OSError as error:
                raise UserError(f"Cannot change {path}: {error.strerror}. Mend that, then launch again.") from None

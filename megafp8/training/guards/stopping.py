"""Requests to a run: signals, the time limit, callbacks, and the files `STOP`, `SAVE` and `DONE` in `--save`.

The files `exit` and `save` in `--trigger-path` stand for the first two.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from megafp8.config import Config
from megafp8.errors import UserError
from megafp8.files import write_synced
from megafp8.parallel.control import Control
from megafp8.training.guards.signals import Signals


class Asked(NamedTuple):
    stop: bool = False
    save: bool = False


class Requests:
    """Each rank sees only its own, so the trainer sums them before it acts. Rank 0 alone looks at the files."""

    def __init__(self, config: Config, signals: Signals, control: Control) -> None:
        self._signals, self._control, self._minutes = signals, control, config.control.exit_duration_in_mins
        self._paths: dict[str, list[Path]] = {"STOP": [], "SAVE": [], "DONE": []}
        if control.rank == 0 and not config.eval.skip_train:  # The files speak to the job that trains.
            if save := config.checkpoint.save:
                self._paths = {name: [Path(save, name)] for name in self._paths}
            if triggers := config.control.trigger_path:
                self._paths["STOP"].append(Path(triggers, "exit"))
                self._paths["SAVE"].append(Path(triggers, "save"))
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
        if self._reason is None and (path := self.found("STOP")):
            self._reason = f"the {path.name} file"
        return self._reason is not None

    def wants_save(self) -> bool:
        return self.found("SAVE") is not None

    def found(self, name: str) -> Path | None:
        """The file that stands for `name`, if it exists. On rank 0 only."""
        return next((path for path in self._paths[name] if os.path.lexists(path)), None)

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
        return self._control.any(self.found(name) is not None)

    def remove(self, name: str) -> None:
        self._change(name, lambda path: path.unlink(missing_ok=True))

    def write_done(self, iteration: int) -> None:
        self._change("DONE", lambda path: write_synced(path, f"{iteration}\n".encode()))

    def _change(self, name: str, change: Callable[[Path], None]) -> None:
        with self._control.agreed():
            for path in self._paths[name]:
                try:
                    change(path)
                except OSError as error:
                    raise UserError(f"Cannot change {path}: {error.strerror}. Mend that, then launch again.") from None

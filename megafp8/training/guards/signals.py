"""Note the signals that ask a run to stop. This module loads without torch, so it can listen from the start."""

import os
import signal
import threading
import time
from types import FrameType
from typing import Any, Self

from megafp8.stdio import write_unbuffered

ALWAYS = ("SIGTERM", "SIGINT", "SIGUSR1")
SAME_PRESS_SECONDS = 2.0  # One Ctrl-C can arrive twice: from the terminal, and forwarded by a launcher.


class Signals:
    """Within its block, a signal only sets `received`. Off the main thread Python allows no handler, so none does."""

    def __init__(self) -> None:
        self.started = time.monotonic()
        self.received: str | None = None
        self._interrupted: float | None = None
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        for name in ALWAYS:
            self.listen(name)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def listen(self, name: str) -> None:
        number = signal.Signals[name]
        if threading.current_thread() is threading.main_thread() and number not in self._previous:
            self._previous[number] = signal.signal(number, self._note)

    def ignore_afterwards(self) -> None:
        """For a process that is about to exit, and should do so with its own status."""
        self._previous = dict.fromkeys(self._previous, signal.SIG_IGN)

    def _note(self, number: int, _: FrameType | None) -> None:
        self.received = self.received or signal.Signals(number).name
        if number == signal.SIGINT and self._interrupted is None:
            self._interrupted = time.monotonic()
            if os.isatty(2) and os.environ.get("LOCAL_RANK", "0") == "0":
                write_unbuffered("\nmegafp8: stopping after this step. Press Ctrl-C again to quit without saving.\n")
        elif number == signal.SIGINT and time.monotonic() - (self._interrupted or 0) > SAME_PRESS_SECONDS:
            raise KeyboardInterrupt

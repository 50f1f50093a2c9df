"""How fast a run goes and when it will end, as a log line and, on a terminal, as a bar."""

import sys
from collections import deque
from datetime import timedelta
from typing import Any, TextIO, cast

import torch

from megafp8.hardware import peak_bf16_tflops
from megafp8.model.outline import flops_per_token
from megafp8.stdio import Log
from megafp8.training.run import Run

RECENT_STEPS = 200  # Enough to spread the cost of evaluating and saving.


class Pace:
    def __init__(self, run: Run, shows_bar: bool) -> None:
        self._run, device = run, run.engine.runtime.device
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
        self._peak = run.config.log.peak_tflops or peak_bf16_tflops(name)
        self._marks: deque[tuple[float, int]] = deque(maxlen=RECENT_STEPS)  # The clock, and the samples run by then.
        self._bar = _bar(run.batches.iterations) if shows_bar and sys.stdout and sys.stdout.isatty() else None

    def step(self, now: float, seconds: float, samples: int, loss: float) -> None:
        if not self._marks:
            self._marks.append((now - seconds, 0))
        self._marks.append((now, self._marks[-1][1] + samples))
        if self._bar:
            text = f"loss {loss:.4f} | {duration_text(self._seconds_left())} left"
            self._bar.update(self._bar.task_ids[0], completed=self._run.progress.iteration, description=text)

    def tflops(self, tokens_per_second: float) -> float:
        """Of each device."""
        return flops_per_token(self._run.config) * tokens_per_second / self._run.control.size / 1e12

    def mfu(self, tokens_per_second: float) -> float | None:
        return self.tflops(tokens_per_second) / self._peak if self._peak else None

    def line(self, tokens_per_second: float) -> str:
        fields = [f" progress: {self._run.progress.iteration / self._run.batches.iterations:.1%}"]
        fields.append(f"tokens/s: {tokens_per_second:.0f}")
        if (mfu := self.mfu(tokens_per_second)) is not None:
            fields.append(f"MFU: {mfu:.1%}")
        return " | ".join([*fields, f"time remaining: {duration_text(self._seconds_left())} |"])

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

    def _seconds_left(self) -> float:
        """By samples, since a growing batch makes later steps longer."""
        (start, before), (now, after), batches = self._marks[0], self._marks[-1], self._run.batches
        step, consumed = self._run.progress.iteration, self._run.progress.consumed_samples
        left = batches.samples_after(batches.iterations - step, consumed) - consumed
        return left * (now - start) / (after - before)


def duration_text(seconds: float) -> str:
    duration = timedelta(seconds=round(seconds))
    clock = str(timedelta(seconds=duration.seconds))
    return f"{duration.days}d {clock}" if duration.days else clock


def _bar(steps: int) -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress

    # Log lines pass through the console, above the bar, and must not be broken at the terminal's width.
    console = Console(file=cast(TextIO, Log(sys.stdout)), soft_wrap=True)
    columns = BarColumn(), MofNCompleteColumn(), "{task.description}"
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=2, redirect_stderr=sys.stderr.isatty())
    bar.add_task("starting", total=steps)
    bar.start()
    return bar

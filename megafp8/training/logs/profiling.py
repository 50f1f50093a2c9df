"""`--profile`: a Chrome trace of a few steps, and their range marked for Nsight Systems."""

import contextlib
import os
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from megafp8.config import Config
from megafp8.console import warn_alone
from megafp8.extension.callback import Callback, RunView


class Profiler(Callback):
    def __init__(self, config: Config, rank: int, device: torch.device) -> None:
        self._config = log = config.log
        self._rank, self._on_gpu = rank, device.type == "cuda"
        self._wanted = log.profile and rank in (log.profile_ranks or (0,))
        self._folder = Path(log.profile_dir or log.tensorboard_dir or config.checkpoint.save or ".").expanduser()
        self._open: contextlib.ExitStack | None = None
        self._step = contextlib.ExitStack()

    def before_step(self, run: RunView) -> None:
        config = self._config
        if self._wanted and config.profile_step_start < run.iteration <= config.profile_step_end:
            self._open = self._open or self._start(run.iteration)
            self._step.enter_context(record_function(f"step {run.iteration}"))
        else:
            self.close()  # The last step of the range may have been passed over.

    def after_step(self, run: RunView) -> None:
        self._step.close()
        if run.iteration == self._config.profile_step_end:
            self.close()

    def close(self) -> None:
        self._step.close()
        if self._open:
            self._open.close()
            self._open, self._wanted = None, False

    def _start(self, iteration: int) -> contextlib.ExitStack:
        stack, config = contextlib.ExitStack(), self._config
        if self._on_gpu:
            stack.enter_context(torch.cuda.profiler.profile())
        # Only one profiler at a time can listen to the GPU.
        if config.use_pytorch_profiler or "NSYS_PROFILING_SESSION_ID" not in os.environ:
            trace = profile(
                activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA] if self._on_gpu else [ProfilerActivity.CPU],
                record_shapes=config.pytorch_profiler_collect_shapes,
                with_stack=config.pytorch_profiler_collect_callstack,
                acc_events=True,
            )
            stack.callback(self._write, trace, self._folder / f"trace_step{iteration}_rank{self._rank}.json")
            stack.enter_context(trace)
        return stack

    def _write(self, trace: profile, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()  # The profiler itself does not raise.
            trace.export_chrome_trace(str(path))
        except OSError as error:
            warn_alone(f"Cannot write the trace {path}: {error.strerror}. Give another --profile-dir.")

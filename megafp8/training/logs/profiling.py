"""`--profile`: a Chrome trace of a few steps, and their range marked for Nsight Systems."""

import contextlib
import errno
import os
import shutil
import tempfile
from pathlib import Path
from typing import BinaryIO

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from megafp8.config import Config
from megafp8.console import warn_alone
from megafp8.errors import UserError
from megafp8.extension.callback import Callback, RunView
from megafp8.files import SCRATCH, staged


class Profiler(Callback):
    def __init__(self, config: Config, rank: int, device: torch.device) -> None:
        self._config = log = config.log
        self._rank, self._on_gpu = rank, device.type == "cuda"
        self._wanted = log.profile and rank in (log.profile_ranks or (0,))
        self._folder = Path(log.profile_dir or log.tensorboard_dir or config.checkpoint.save or ".")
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
        """The profiler does not raise when its disk is full, so its file is checked before it takes the name."""
        try:
            with staged(path) as file, tempfile.TemporaryDirectory(prefix=SCRATCH, dir=path.parent) as scratch:
                draft = Path(scratch, path.name)
                trace.export_chrome_trace(str(draft))
                with open(draft, "rb") as written:
                    if not _ending(written).rstrip().endswith(b"}"):
                        raise OSError(errno.EIO, "the profiler wrote only a part of it")
                    shutil.copyfileobj(written, file)
        except (UserError, RuntimeError) as error:
            warn_alone(f"There is no trace. {error} --profile-dir names another folder.")


def _ending(file: BinaryIO) -> bytes:
    """Leaves the file at its start."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - 64))
    ending = file.read()
    file.seek(0)
    return ending

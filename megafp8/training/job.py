"""One launch: join the other ranks, claim the folder, build the run, and hand it to the trainer."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megafp8.checkpoint.folder import saved_steps, step_folder
from megafp8.checkpoint.lock import claimed
from megafp8.config import Config
from megafp8.config.saved import SavedFlags
from megafp8.console import say
from megafp8.errors import UserError
from megafp8.extension.definition import Extension
from megafp8.parallel.control import Control
from megafp8.parallel.launch import connected, pick_device, restore_connections
from megafp8.parallel.mpi import take_mpi_ranks, warn_if_alone_under_mpirun
from megafp8.planner.fit import explained_if_out_of_memory
from megafp8.planner.named_model import model_values, with_model_read
from megafp8.training.downloads import fetched_tokenizer
from megafp8.training.guards.signals import Signals
from megafp8.training.guards.stopping import Requests
from megafp8.training.guards.watchdog import stall_seconds, watched
from megafp8.training.logs.reporter import Reporter
from megafp8.training.logs.summary import summary
from megafp8.training.run import Run, build_run
from megafp8.training.start import find_origin
from megafp8.training.trainer import Trainer


@dataclass(frozen=True)
class Result:
    """What a call of `train` came to."""

    iteration: int  # The last step taken, in this launch or an earlier one.
    metrics: list[dict[str, Any]] = field(repr=False)  # This launch's rows, as `--metrics-file` gets them.
    checkpoint: Path | None  # The newest one in `--save`.


def train(config: Config, extension: Extension | None = None) -> Result:
    """Run the training that `config` describes, in one process or as one rank of a torchrun job."""
    if extension is not None:
        if not isinstance(extension, Extension):
            raise UserError(f"train takes a megafp8.Extension after the Config, not a {type(extension).__name__}.")
        if config.extension.extension:
            raise UserError("train was given an extension, and --extension names one too. Keep one of them.")
        config = config.replace(user_code=extension)
    with Signals() as signals:
        return run_job(config, signals, keep_rows=True)


def run_job(config: Config, signals: Signals, keep_rows: bool = False) -> Result:
    """Without `keep_rows` the result has no metrics, and the process's memory does not grow with the steps."""
    signals.listen(config.control.exit_signal)
    if not config.parallel.use_mpi:
        warn_if_alone_under_mpirun()
    elif not take_mpi_ranks():
        config = config.replace(idle=(*config.idle, ("--use-mpi", "mpirun did not start this process")))
    connections = None if config.compute.device == "cpu" else restore_connections()
    device = pick_device(config.compute.device)
    if connections and device.type == "cuda":
        config = config.replace(notes=(*config.notes, connections))
    save = Path(config.checkpoint.save) if config.checkpoint.save else None
    with connected(config.parallel, device) as control, contextlib.ExitStack() as stack:
        requests = Requests(config, signals, control)
        if requests.all_stop():
            stop_file = requests.found("STOP")
            advice = f" Remove it from {stop_file.parent} to go on." if stop_file else ""
            say(control, f"megafp8: not starting, because of {requests.stop_reason()}.{advice}")
            return _result(save, iteration=None, rows=[])
        if save and not config.eval.skip_train:
            stack.enter_context(claimed(save, control))
        config = _with_named_model(config, control)
        origin = find_origin(config, control)
        with fetched_tokenizer(config, control):
            run = build_run(config, origin, device, control)
        stack.callback(lambda: run.streams.close())  # A rollback replaces the streams.
        stack.enter_context(explained_if_out_of_memory(run.config))
        say(control, summary(run))
        reporter = stack.enter_context(Reporter(run, keep_rows))
        after_save = _save_flags(config, run)
        if seconds := stall_seconds(run.config):
            stack.enter_context(watched(run.engine.grid, seconds, lambda: run.progress.iteration, reporter.stalled))
        Trainer(run, reporter, requests, after_save).run_to_end()
        run.engine.optimizer.drain()
        return _result(save, run.progress.iteration, reporter.metrics.rows)


def _save_flags(config: Config, run: Run) -> Callable[[], None]:
    """On rank 0, if the launch has steps to take. Returns what to call after each checkpoint."""
    trains = not config.eval.skip_train and run.progress.iteration < run.batches.iterations
    if not (config.checkpoint.save and trains and run.control.rank == 0):
        return lambda: None
    flags = SavedFlags(config, Path(config.checkpoint.save))
    flags.write()
    if run.origin.own:
        flags.after_save()
    return flags.after_save


def _with_named_model(config: Config, control: Control) -> Config:
    """Rank 0 alone reads it, since it may be on the Hub."""
    if config.unread_model is None:
        return config
    with control.agreed():
        described = model_values(config.unread_model.name) if control.rank == 0 else {}
    return with_model_read(config, control.from_first(described))


def _result(save: Path | None, iteration: int | None, rows: list[dict[str, Any]]) -> Result:
    """A launch that did not start has no `iteration` but that of its folder."""
    newest = max(saved_steps(save), default=None) if save else None
    checkpoint = step_folder(save, newest) if save and newest is not None else None
    return Result((newest or 0) if iteration is None else iteration, rows, checkpoint)

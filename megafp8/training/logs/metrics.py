"""Where a run's numbers go: the metrics file, TensorBoard and Weights & Biases."""

import dataclasses
import errno
import importlib.util
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megafp8.config import Config
from megafp8.config.config import sections
from megafp8.console import warn_alone
from megafp8.errors import UserError, needs_extra
from megafp8.training.logs.event_file import EventFile
from megafp8.training.logs.metrics_file import MetricsFile


class Metrics:
    """One rank has an `active` one. Rows are written at once, so a killed run loses none.

    An output that cannot be opened is the user's mistake, unless the disk is full. That, and any later failure, costs
    a warning and not the run.
    """

    def __init__(self, config: Config, active: bool, wandb_id: str | None = None, keep_rows: bool = False) -> None:
        self.rows: list[dict[str, Any]] = []  # Only with `keep_rows`, and then on every rank.
        self._keeps_rows = keep_rows
        self._file: MetricsFile | None = None
        self._board: EventFile | None = None
        self._wandb: Any = None
        self._failing: set[str] = set()
        self.wandb_id, log = wandb_id, config.log
        if active and log.metrics_file:
            self._file = MetricsFile(Path(log.metrics_file))
            self._open("--metrics-file", self._file.open)
        if active and log.tensorboard_dir and _has_tensorboard():
            self._board = EventFile(Path(log.tensorboard_dir))
            self._open("TensorBoard", self._board.open)
        if active and log.wandb_project:
            self._wandb = self._open("W&B", lambda: _wandb(config, wandb_id))
        if self._wandb:
            self.wandb_id = self._wandb.id

    @property
    def draws(self) -> bool:
        return bool(self._board or self._wandb)

    def row(self, /, kind: str, iteration: int, **fields: Any) -> None:
        """JSON has no NaN or infinity, so those become null."""
        row = _finite({"kind": kind, "iteration": iteration, **fields})
        if self._keeps_rows:
            self.rows.append(row)
        if file := self._file:
            line = json.dumps(row).encode()
            self._attempt("--metrics-file", lambda: file.write(line))

    def scalars(self, values: dict[str, float], iteration: int, samples: int | None = None) -> None:
        """With `samples`, each is also drawn against those, as in Megatron."""
        if board := self._board:
            self._attempt("TensorBoard", lambda: board.write(values, iteration))
            if samples is not None:
                by_samples = {f"{tag} vs samples": value for tag, value in values.items()}
                self._attempt("TensorBoard", lambda: board.write(by_samples, samples))
        if self._wandb:
            self._attempt("W&B", lambda: self._wandb.log({**values, "iteration": iteration}))

    def close(self, failed: bool = False) -> None:
        if self._file:
            self._attempt("--metrics-file", self._file.close)
        if self._board:
            self._attempt("TensorBoard", self._board.close)
        if self._wandb:
            self._attempt("W&B", lambda: self._wandb.finish(exit_code=int(failed)))

    def _open(self, name: str, opening: Callable[[], Any]) -> Any:
        try:
            return opening()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._failed(name, error)
                return None
            self.close()
            raise UserError(f"Cannot write to {error.filename}: {error.strerror}. Choose another path.") from None

    def _attempt(self, name: str, write: Callable[[], object]) -> None:
        try:
            write()
            self._failing.discard(name)
        except Exception as error:  # Each library has its own kinds.
            self._failed(name, error)

    def _failed(self, name: str, error: Exception) -> None:
        if name not in self._failing:
            warn_alone(f"Cannot write to {name}: {error}. Training goes on without it until it works again.")
        self._failing.add(name)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _finite(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _has_tensorboard() -> bool:
    if importlib.util.find_spec("tensorboard") is None:  # Most Megatron scripts give the flag, and it only warns too.
        warn_alone(needs_extra("--tensorboard-dir has no effect. It", "TensorBoard", "tensorboard"))
        return False
    return True


def _wandb(config: Config, run_id: str | None) -> Any:
    try:
        import wandb
    except ImportError:
        raise UserError(needs_extra("--wandb-project", "Weights & Biases", "wandb")) from None
    log = config.log
    folder = Path(log.wandb_save_dir or config.checkpoint.save or ".")
    folder.mkdir(parents=True, exist_ok=True)
    flags = {k: v for name in sections() for k, v in dataclasses.asdict(getattr(config, name)).items()}
    try:
        run = wandb.init(
            project=log.wandb_project,
            name=log.wandb_exp_name,
            entity=log.wandb_entity,
            dir=str(folder),
            config=flags,
            id=run_id,
            resume="allow",
            allow_val_change=True,
        )
    except wandb.Error as error:
        if run_id:  # It has worked for this run before, and an outage must not end a chain of jobs.
            warn_alone(f"W&B did not start: {error} This launch goes on without it.")
            return None
        raise UserError(f"W&B did not start: {error} Run `wandb login`, or set WANDB_MODE=offline.") from None
    # W&B drops a point whose own step goes back, which ours do after a kill or a rollback.
    run.define_metric("*", step_metric="iteration")
    return run

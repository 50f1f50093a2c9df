"""Where a run's numbers go: the metrics file, TensorBoard and Weights & Biases."""

import dataclasses
import importlib.util
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from megafp8.config import Config
from megafp8.config.config import sections
from megafp8.console import warn_alone
from megafp8.errors import UserError


class Metrics:
    """One rank has an `active` one. Rows are written at once, so a killed run loses none.

    An output that cannot be opened is the user's mistake. One that fails later costs a warning, not the run.
    """

    def __init__(self, config: Config, active: bool, wandb_id: str | None = None, keep_rows: bool = False) -> None:
        self.rows: list[dict[str, Any]] = []  # Only with `keep_rows`, and then on every rank.
        self._keeps_rows = keep_rows
        self._file: IO[bytes] | None = None
        self._board: Any = None
        self._wandb: Any = None
        self._failing: set[str] = set()
        self.wandb_id, log = wandb_id, config.log
        try:
            if active and log.metrics_file:
                self._file = _opened_for_rows(Path(log.metrics_file).expanduser())
            if active and log.tensorboard_dir:
                self._board = _tensorboard(Path(log.tensorboard_dir).expanduser())
            if active and log.wandb_project:
                self._wandb = _wandb(config, wandb_id)
                self.wandb_id = self._wandb.id
        except OSError as error:
            self.close()
            raise UserError(f"Cannot write to {error.filename}: {error.strerror}. Choose another path.") from None

    @property
    def draws(self) -> bool:
        return bool(self._board or self._wandb)

    def row(self, /, kind: str, iteration: int, **fields: Any) -> None:
        """JSON has no NaN or infinity, so those become null."""
        row = {"kind": kind, "iteration": iteration}
        for name, value in fields.items():
            row[name] = None if isinstance(value, float) and not math.isfinite(value) else value
        if self._keeps_rows:
            self.rows.append(row)
        if file := self._file:
            line = json.dumps(row).encode() + b"\n"
            if "--metrics-file" in self._failing:  # The last row may have been cut short.
                line = b"\n" + line
            self._attempt("--metrics-file", lambda: _write_all(file, line))

    def scalars(self, values: dict[str, float], iteration: int, samples: int | None = None) -> None:
        """With `samples`, each is also drawn against those, as in Megatron."""

        def to_board() -> None:
            for tag, value in values.items():
                self._board.add_scalar(tag, value, iteration)
                if samples is not None:
                    self._board.add_scalar(f"{tag} vs samples", value, samples)

        if self._board:
            self._attempt("TensorBoard", to_board)
        if self._wandb:
            self._attempt("W&B", lambda: self._wandb.log({**values, "iteration": iteration}))

    def close(self, failed: bool = False) -> None:
        if self._file:
            self._attempt("--metrics-file", self._file.close)
        if self._board:
            self._attempt("TensorBoard", self._board.close)
        if self._wandb:
            self._attempt("W&B", lambda: self._wandb.finish(exit_code=int(failed)))

    def _attempt(self, name: str, write: Callable[[], object]) -> None:
        try:
            write()
            self._failing.discard(name)
        except Exception as error:  # Each library has its own kinds.
            if name not in self._failing:
                warn_alone(f"Cannot write to {name}: {error}. Training goes on without it until it works again.")
            self._failing.add(name)


def _opened_for_rows(path: Path) -> IO[bytes]:
    path.parent.mkdir(parents=True, exist_ok=True)
    torn = False
    if path.is_file() and path.stat().st_size:
        with open(path, "rb") as old:
            old.seek(-1, 2)
            torn = old.read(1) != b"\n"  # The last run died within a row.
    file = open(path, "ab", buffering=0)  # noqa: SIM115
    if torn:
        file.write(b"\n")
    return file


def _write_all(file: IO[bytes], data: bytes) -> None:
    while data:
        data = data[file.write(data) :]


def _tensorboard(folder: Path) -> Any:
    if importlib.util.find_spec("tensorboard") is None:  # Most Megatron scripts give the flag, and it only warns too.
        warn_alone("--tensorboard-dir has no effect, since TensorBoard is missing. Run: pip install tensorboard")
        return None
    from torch.utils.tensorboard import SummaryWriter

    folder.mkdir(parents=True, exist_ok=True)
    return SummaryWriter(str(folder), flush_secs=30)


def _wandb(config: Config, run_id: str | None) -> Any:
    try:
        import wandb
    except ImportError:
        raise UserError("--wandb-project needs Weights & Biases. Run: pip install wandb") from None
    log = config.log
    folder = Path(log.wandb_save_dir or config.checkpoint.save or ".").expanduser()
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
        raise UserError(f"W&B did not start: {error} Run `wandb login`, or set WANDB_MODE=offline.") from None
    # W&B drops a point whose own step goes back, which ours do after a kill or a rollback.
    run.define_metric("*", step_metric="iteration")
    return run

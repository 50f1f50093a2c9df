"""A run's flags as a file that `--config` takes."""

from pathlib import Path

import yaml

from megafp8.config.config import Config
from megafp8.config.flags import spelling
from megafp8.console import warn_alone
from megafp8.files import replace_synced

NAME = "flags.yaml"
_FIRST_LAUNCH_ONLY = "ckpt_step", "finetune", "no_load_optim"
_HEADING = b"# The flags of this run's latest launch, for --config. Each launch writes this file anew.\n"


def flags_text(config: Config) -> str:
    """Only the flags that are set: a run tells a flag that was given from one that has its default."""
    values = {spelling(name)[2:]: value for name, value in config.values().items()}
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=float("inf"))


class SavedFlags:
    """The file that goes on with a run.

    Flags that say where to start must be in it until the run has a checkpoint. After that they are dropped, or a
    launch from the file that changed any other flag would go back to that start, or clear the optimizer's state again.
    """

    def __init__(self, config: Config, folder: Path) -> None:
        self._config, self._path = config, folder / NAME
        self._has_spent_flags = not config.given.isdisjoint(_FIRST_LAUNCH_ONLY)

    def write(self) -> None:
        self._write(self._config)

    def after_save(self) -> None:
        if self._has_spent_flags:
            values = {name: value for name, value in self._config.values().items() if name not in _FIRST_LAUNCH_ONLY}
            self._write(Config.from_values(values | {"load": self._config.checkpoint.save}))
            self._has_spent_flags = False

    def _write(self, config: Config) -> None:
        """The run is worth more than this file, so a failure is a warning."""
        path = self._path
        try:
            if path.exists() and not _is_ours(path):
                warn_alone(f"{path} was not written by a run, so it stays, and the flags are not saved. Rename it.")
            else:
                replace_synced(path, _HEADING + flags_text(config).encode())
        except OSError as error:
            warn_alone(f"Cannot save the flags as {path}: {error.strerror}. The checkpoints still record them.")


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return _HEADING.strip() in file.readline(2 * len(_HEADING))

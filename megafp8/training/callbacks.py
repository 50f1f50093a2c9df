"""Call a run's callbacks, keep their state, and give them their view of the run."""

import json
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from megafp8.console import warn
from megafp8.errors import OwnError, UserError
from megafp8.extension.callback import Callback, Hook
from megafp8.training.guards.stopping import Asked, Requests
from megafp8.training.logs.metrics import Metrics
from megafp8.training.run import Run


class Callbacks:
    """All ranks call each method together."""

    def __init__(
        self, own: Sequence[Callback], users: Sequence[Callback], run: Run, requests: Requests, metrics: Metrics
    ) -> None:
        self._all = [*own, *users]
        self._control = run.control
        self._requests = requests
        self._view = _View(run, requests, metrics)
        # A checkpoint knows each by its class, so that adding one to the list does not shift the others' state.
        self._users: dict[str, Callback] = {}
        for callback in users:
            name = type(callback).__name__
            while name in self._users:
                name += "+"
            self._users[name] = callback
        with self._control.agreed():
            for name in self._users:
                self._state_of(name)

    def call(self, hook: Hook, metrics: Mapping[str, Any] | None = None) -> None:
        """`metrics` replaces the row that the callbacks see."""
        if metrics is not None:
            self._view.metrics = dict(metrics)
        try:
            for callback in self._all:
                getattr(callback, hook)(self._view)
        except UserError as error:
            raise OwnError(str(error)) from error

    def requests(self) -> Asked:
        """What they have asked for. Only a run with users' callbacks pays for this exchange."""
        return self._requests.from_callbacks() if self._users else Asked()

    def state_dict(self) -> dict[str, Any]:
        """A state that cannot be stored costs a warning, not the checkpoint."""
        states = {}
        for name in self._users:
            try:
                states[name] = self._state_of(name)
            except UserError as error:
                warn(self._control, f"{error} The checkpoint is saved without it.")
        return states

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for name, callback in self._users.items():
            if name in states:
                callback.load_state_dict(json.loads(json.dumps(states[name])))

    def _state_of(self, name: str) -> Any:
        """A copy, since a save in the background writes it later."""
        return _as_json(self._users[name].state_dict(), f"The state_dict of the callback {name}")


class _View:
    """See `RunView`."""

    def __init__(self, run: Run, requests: Requests, metrics: Metrics) -> None:
        self._run = run
        self._requests = requests
        self._outputs = metrics
        self.metrics: Mapping[str, Any] = {}
        self.rank = run.control.rank
        self.world_size = run.control.size

    @property
    def iteration(self) -> int:
        return self._run.progress.iteration

    def save(self) -> None:
        if not self._run.config.checkpoint.save:
            raise UserError("A callback called run.save(), but the run has no folder to save in. Give --save.")
        self._requests.ask_to_save()

    def stop(self) -> None:
        self._requests.ask_to_stop()

    def log(self, **values: Any) -> None:
        if taken := sorted({"kind", "iteration"} & values.keys()):
            raise UserError(f"A callback gave run.log() the name {taken[0]!r}, which every row has. Choose another.")
        values = _as_json(values, "What a callback gave run.log()")
        self._outputs.row("callback", self.iteration, **values)
        numbers = {name: float(value) for name, value in values.items() if isinstance(value, Real)}
        self._outputs.scalars(numbers, self.iteration)


def _as_json(value: Any, what: str) -> Any:
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError) as error:
        raise UserError(f"{what} is not JSON: {error}. Turn tensors and arrays into lists with .tolist().") from None

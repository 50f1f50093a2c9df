"""An extension: the doors through which a user's code enters a run, and the values that pass through them."""

import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from megafp8.errors import UserError
from megafp8.extension.callback import Callback, Hook
from megafp8.extension.site import LayerSpec, Site

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from torch import Tensor

DOORS = ("block", "losses", "optimizer", "dataset", "callbacks")
# The other fields of a metrics row, which a loss's name would overwrite.
ROW_FIELDS = (
    *("kind", "iteration", "lm_loss", "grad_norm", "learning_rate", "consumed_samples", "consumed_tokens", "sources"),
    *("step_seconds", "tokens_per_second"),
)


class TokenLogits(NamedTuple):
    """What an added loss sees of each token's logits, as FP32 `[tokens]`. The language loss is their difference."""

    logsumexp: "Tensor"
    target: "Tensor"


class ParameterInfo(NamedTuple):
    """What the optimizer door is told of a parameter. It is the same under every layout."""

    name: str  # Q, K and V are one parameter, `layers.N.qkv.weight`, and so are gate and up, in `mlp_in`.
    shape: tuple[int, ...]
    kind: str  # "matrix", "vector", "words", "positions", or "extension" for one of a user's module.


class Rule:
    """An element-wise `torch.optim` class, with the keywords to build it with.

    The run's schedule gives it `lr`, times `lr_scale`. The run also applies its decoupled weight decay, unless the
    keywords have a `weight_decay` of their own.
    """

    def __init__(self, optimizer: type, *, lr_scale: float = 1.0, **options: Any) -> None:
        if not isinstance(optimizer, type):
            raise UserError(f"A Rule takes an optimizer's class, as in Rule(torch.optim.SGD), not {optimizer!r}.")
        if "lr" in options:
            raise UserError(f"The Rule for {optimizer.__name__} sets lr, which follows --lr. Give lr_scale instead.")
        for option in "fused", "capturable":
            if options.get(option):
                raise UserError(
                    f"The Rule for {optimizer.__name__} sets {option}, which the planner cannot run. Drop it."
                )
        self.optimizer = optimizer
        self.lr_scale = lr_scale
        self.options = options
        self._identity = optimizer, lr_scale, repr(sorted(options.items()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rule) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)


@dataclass(frozen=True)
class Sample:
    """Up to `--seq-length` + 1 token ids. Each but the first is predicted from those before it."""

    tokens: "ArrayLike"
    loss_mask: "ArrayLike | None" = None  # For each token, whether predicting it counts. All count if None.
    document_starts: "ArrayLike | None" = None  # The offsets at which attention and positions start anew.


class Extension:
    """Plain PyTorch that a run takes in. Every door is optional; docs/extending.md describes them."""

    def __init__(
        self,
        *,
        block: Callable[[Site], list[LayerSpec]] | None = None,
        losses: Mapping[str, Callable[[TokenLogits], "Tensor"]] | None = None,
        optimizer: Callable[[ParameterInfo], Rule | None] | None = None,
        dataset: Callable[[str], Sequence[Sample] | None] | None = None,
        callbacks: Sequence[Callback] = (),
        name: str | None = None,
    ) -> None:
        """Checkpoints record its `name`. Without one it goes by that of `--extension`, or else by its code's."""
        if not isinstance(losses, Mapping | None) or not isinstance(callbacks, list | tuple):
            raise UserError("An Extension takes its losses as a dictionary by name, and its callbacks as a list.")
        self.block = block
        self.losses = dict(losses or {})
        self.optimizer = optimizer
        self.dataset = dataset
        self.callbacks = tuple(callbacks)
        self.own_name = name
        for door, function in {"block": block, "optimizer": optimizer, "dataset": dataset, **self.losses}.items():
            if function is not None and not callable(function):
                raise UserError(f"An Extension's {door} must be a function, not a {type(function).__name__}.")
        for loss in self.losses:
            check_loss_name(loss)
        for callback in self.callbacks:
            _check_callback(callback)

    @property
    def name(self) -> str:
        """Empty only for the extension that a run has when it is given none."""
        code = [self.block, *self.losses.values(), self.optimizer, self.dataset, *self.callbacks]
        first = next((each for each in code if each is not None), None)
        if self.own_name or first is None:
            return self.own_name or ""
        named = first if hasattr(first, "__qualname__") else type(first)
        module = Path(sys.argv[0]).stem if named.__module__ == "__main__" else named.__module__
        return f"{module}.{named.__qualname__}"

    @property
    def doors(self) -> list[str]:
        """Those that it uses."""
        return [door for door in DOORS if getattr(self, door)]

    def replace(self, **changes: Any) -> "Extension":
        current: dict[str, Any] = {door: getattr(self, door) for door in DOORS}
        return Extension(**{**current, "name": self.own_name, **changes})


NO_EXTENSION = Extension()


def check_loss_name(name: object) -> None:
    if not (isinstance(name, str) and name.isidentifier()):
        raise UserError(f"A loss is called {name!r}. Use letters, digits and underscores, as in gate_loss.")
    if name in ROW_FIELDS:
        raise UserError(f"A loss is called {name}, which is a field of the metrics already. Choose another name.")


def _check_callback(callback: object) -> None:
    if not isinstance(callback, Callback):
        raise UserError(f"{callback!r} is among the callbacks. Give instances of subclasses of megafp8.Callback.")
    hooks = typing.get_args(Hook)
    for name in dir(type(callback)):
        if name.startswith(("on_", "before_", "after_")) and name not in hooks and callable(getattr(callback, name)):
            raise UserError(
                f"{type(callback).__name__}.{name} would never be called. A callback has {', '.join(hooks)}. Rename it."
            )

"""A user's element-wise `torch.optim` class as an update rule, on flat FP32 shards.

The state lives in the buckets, so that it is sharded and saved like AdamW's. For each chunk of a parameter the class is
built anew, handed that chunk's state, and stepped once. In the first step it is handed none, and makes its own.

That is right only for an optimizer that treats every element alike, and keeps nothing but tensors of the weights' shape
and a count of its steps. A trial on a small matrix finds the names of those, and holds the result to ordinary use.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from megafp8.errors import UserError
from megafp8.extension.definition import Extension, ParameterInfo, Rule
from megafp8.kernels.definitions.state import join_master, split_master
from megafp8.model import Parameter
from megafp8.model.user.blame import blamed
from megafp8.optim.rule import Segment, Slot, Update

CHUNK = 1 << 24  # Elements. It bounds the optimizer's temporaries.
TRIAL_SHAPE, TRIAL_STEPS, TRIAL_CUT = (4, 6), 8, 7


def users_rule(
    extension: Extension, parameter: ParameterInfo, around: Callable[[], AbstractContextManager[object]] = nullcontext
) -> "TorchRule | None":
    """The rule that the extension picks for a parameter, if any. `around` surrounds each of its updates."""
    rule = extension.optimizer(parameter) if extension.optimizer else None
    if rule is None:
        return None
    if not isinstance(rule, Rule):
        raise UserError(
            f"For {parameter.name}, the extension's optimizer returned {rule!r}. "
            "Return megafp8.Rule(OptimizerClass, ...), or None for that of --optimizer."
        )
    return TorchRule(_tried(rule), around)


class TorchRule:
    def __init__(self, optimizer: "_Optimizer", around: Callable[[], AbstractContextManager[object]]) -> None:
        self._optimizer = optimizer
        self._around = around
        self.name = f"{optimizer.name}({', '.join(optimizer.slots)})"

    def slots(self, parameter: Parameter) -> tuple[Slot, ...]:
        return tuple(Slot(name, torch.float32) for name in self._optimizer.slots)

    def update(self, segment: Segment, update: Update) -> None:
        """The padding is left out, since a rule may turn its zeros into anything."""
        count = min(len(segment.weights), segment.parameter.pieces[-1].span.stop - segment.offset)
        with self._around(), blamed(self._optimizer.title, segment.weights.device):
            for start in range(0, count, CHUNK):
                span = slice(start, min(count, start + CHUNK))
                weights, extra = segment.weights[span], None if segment.extra is None else segment.extra[span]
                state = {name: moment.values[span] for name, moment in segment.state.items()}
                grad = segment.grads[span].float() * update.grad_scale
                split_master(self._optimizer.step(join_master(weights, extra), grad, state, update), weights, extra)


class _Optimizer:
    """A class with its keywords, and what it was seen to keep."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self.name = rule.optimizer.__name__
        self.title = f"the extension's optimizer {self.name}"
        self._options = dict(rule.options)
        self._decays_itself = "weight_decay" in rule.options
        self.slots: list[str] = []
        self._counters: dict[str, Any] = {}  # Each as it is after one step: a 1 of its own type.

    def built(self, weight: nn.Parameter, lr: float) -> Any:
        return self._rule.optimizer([weight], lr=lr * self._rule.lr_scale, **self._options)

    def step(self, master: Tensor, grad: Tensor, state: dict[str, Tensor], update: Update) -> Tensor:
        """Returns the new weights. It may overwrite `master` and `grad`, and it updates `state` in place."""
        if update.weight_decay and not self._decays_itself:
            master.mul_(1 - update.lr * self._rule.lr_scale * update.weight_decay)
        weight = nn.Parameter(master)
        weight.grad = grad
        optimizer = self.built(weight, update.lr)
        if update.step > 1:
            optimizer.state[weight] = state | {name: one * (update.step - 1) for name, one in self._counters.items()}
        with torch.no_grad():
            optimizer.step()
            for name, slot in state.items():
                if optimizer.state[weight][name] is not slot:
                    slot.copy_(optimizer.state[weight][name])
        return weight.detach()

    def ordinary_use(self, start: Tensor, grads: Tensor, rates: list[float]) -> Tensor:
        """Step one instance through all the gradients, and note what it keeps. Returns the last weights."""
        weight = nn.Parameter(start.clone())
        if not self._decays_itself and self.built(weight, rates[0]).defaults.get("weight_decay"):
            self._options["weight_decay"] = 0.0
        optimizer = self.built(weight, rates[0])
        for step, (grad, lr) in enumerate(zip(grads, rates, strict=True), 1):
            weight.grad = grad.clone()
            optimizer.param_groups[0]["lr"] = lr * self._rule.lr_scale
            with torch.no_grad():
                optimizer.step()
            for name, value in optimizer.state[weight].items():
                self._note(name, value, step, weight.shape)
        return weight.detach()

    def _note(self, name: str, value: Any, step: int, shape: torch.Size) -> None:
        if value is None:
            return
        if isinstance(value, Tensor) and value.shape == shape and value.dtype == torch.float32:
            if step == 1:
                self.slots.append(name)
            if name in self.slots and str(name).isidentifier():
                return
        is_scalar = isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)
        if is_scalar and value == step:
            if step == 1:
                self._counters[name] = value * 1
            if name in self._counters:
                return
        raise UserError(
            f"The extension's optimizer {self.name} keeps {name!r}, which cannot be sharded or saved. From its first "
            "step on it may keep FP32 tensors of the weights' shape and a count of its steps, under plain names."
        )


@functools.cache
def _tried(rule: Rule) -> _Optimizer:
    cpu, meta = torch.device("cpu"), torch.device("meta")
    optimizer, generator = _Optimizer(rule), torch.Generator().manual_seed(0)
    start, *steps = torch.randn(1 + TRIAL_STEPS, *TRIAL_SHAPE, generator=generator, device=cpu)
    grads, rates = torch.stack(steps), [0.1 / step for step in range(1, TRIAL_STEPS + 1)]
    with blamed(optimizer.title, cpu, trial=True, advice="It must step flat tensors, without a closure."):
        expected = optimizer.ordinary_use(start, grads, rates).flatten()
        parts = [slice(0, TRIAL_CUT), slice(TRIAL_CUT, None)]
        found = torch.cat([_as_a_shard(optimizer, start.flatten()[at], grads.flatten(1)[:, at], rates) for at in parts])
    if not (found - expected).norm() <= 1e-4 * (expected - start.flatten()).norm() + 1e-6:
        raise UserError(
            f"The extension's optimizer {optimizer.name} gives other weights on flat shards than on a whole matrix. "
            "A Rule must work element by element, with no norms, means or random draws, and keep all of its state in "
            "self.state."
        )
    with blamed(optimizer.title, meta):
        _as_a_shard(optimizer, start.flatten().to(meta), grads.flatten(1).to(meta), rates)
    return optimizer


def _as_a_shard(optimizer: _Optimizer, start: Tensor, grads: Tensor, rates: list[float]) -> Tensor:
    weights = start.clone()
    state = {name: torch.zeros_like(weights) for name in optimizer.slots}
    for step, (grad, lr) in enumerate(zip(grads, rates, strict=True), 1):
        weights = optimizer.step(weights, grad.clone(), state, Update(step, lr, weight_decay=0.0, grad_scale=1.0))
    return weights

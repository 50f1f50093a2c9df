"""Take the same microbatches through a checkpoint's weights in BF16, and then in any FP8 that is asked for.

The weights exist once, and no whole gradient is kept. Each rank takes a share of the microbatches, and their sums are
added in the microbatches' order, so the figures do not depend on the number of ranks.
"""

import dataclasses
import functools
import math
import shlex
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megafp8.config import Config
from megafp8.console import remark
from megafp8.fp8 import Fp8State
from megafp8.fp8.gemm import Matrix
from megafp8.inference.audit.blame import Blame, blames, own_squares
from megafp8.inference.audit.samples import as_inputs
from megafp8.inference.flags import Casting
from megafp8.model import Gradient, Parameter, Runtime, Tape, unwind
from megafp8.model.experts.choices import given_choices, noted_choices
from megafp8.model.experts.router import Choice
from megafp8.model.experts.runs import Runs
from megafp8.model.inputs import LM_LOSS
from megafp8.model.outline import bf16_linears, loss_names
from megafp8.model.sketch import Sketches, relative_error
from megafp8.model.twin import Twin
from megafp8.parallel import Totals
from megafp8.parallel.control import Control


class Trial(NamedTuple):
    """What one way of casting does, from end to end."""

    casting: Casting
    loss_gap: float  # Its loss less BF16's.
    errors: dict[str, float]  # Of each linear layer's weight gradient, relative to that in BF16.

    @property
    def error(self) -> float:
        """Their root mean square. Every layer counts alike, as it does under Adam, however small its gradient."""
        return math.hypot(*self.errors.values()) / math.sqrt(len(self.errors))

    @property
    def worst_error(self) -> float:
        return max(self.errors.values())


class Trials:
    """All ranks call each method together, and get the same results."""

    def __init__(
        self,
        config: Config,
        runtime: Runtime,
        weights: Sequence[Tensor],
        microbatches: Sequence[np.ndarray],
        control: Control,
    ) -> None:
        """`config` has no FP8. `weights` are in the order of its parameters."""
        self._config, self._runtime, self._weights = config, runtime, weights
        self._microbatches, self._control = microbatches, control
        self._own = range(control.rank, len(microbatches), control.size)
        self._exact = self._twin(config)
        self._in_bf16: dict[int, tuple[Tensor, Sketches]] = {}
        self._choices: dict[int, dict[str, Choice]] = {}  # The routers' in BF16, which each trial repeats.
        self._tried: dict[Casting, Trial] = {}

    def take_in_bf16(self) -> float:
        """Call this first. Returns the mean loss."""
        for number in self._own:
            with noted_choices(self._exact) as self._choices[number]:
                self._in_bf16[number] = self._sketched(self._exact, number)
        self._bf16_loss = self._mean_loss({number: loss for number, (loss, _) in self._in_bf16.items()})
        return self._bf16_loss

    def in_fp8(self, casting: Casting) -> list[str]:
        """The linear layers that it does not name."""
        named = bf16_linears(self._with(casting))
        return [name for name in self._exact.linears if name not in named]

    def of(self, casting: Casting) -> Trial:
        if casting not in self._tried:
            self._say(f"Trying {shlex.join(casting.words())}")
            self._tried[casting] = self._trial(casting)
        return self._tried[casting]

    def blames(self, castings: Sequence[Casting]) -> list[dict[str, Blame]]:
        """For each casting's recipe, in every linear layer. Delayed scaling has no past here, and so is tensorwise."""
        self._say("Measuring each layer's GEMMs in isolation")
        runtime, twin = self._runtime, self._twin(self._config)
        linears = twin.linears
        places = {name: (int(name.split(".")[1]), name.split(".", 2)[2]) for name in linears}
        by_block = {block: [name for name in linears if places[name][0] == block] for block, _ in places.values()}
        states = [Fp8State(self._with(each), by_block, runtime.kernels, runtime.device) for each in castings]
        found: dict[str, Tensor] = {}

        def examine(
            name: str, weight: Parameter, grad_columns: Matrix, x_columns: Matrix, runs: Runs | None = None
        ) -> None:
            assert isinstance(grad_columns, Tensor) and isinstance(x_columns, Tensor)
            recipes = [state.recipe(*places[name]) for state in states]
            found[name] = own_squares(recipes, x_columns.t(), weight.read(), grad_columns.t(), runtime.kernels, runs)

        squares = {}
        for name, linear in linears.items():
            assert isinstance(linear.weight, Parameter)
            linear.weight.on_product = functools.partial(examine, name, linear.weight)
        for number in self._own:
            self._loss(twin, number)
            squares[number] = torch.stack([found[name] for name in linears], dim=1)
        return [dict(zip(linears, blames(by_layer), strict=True)) for by_layer in self._sum(squares)]

    def _trial(self, casting: Casting) -> Trial:
        losses, squares = {}, {}
        for number in self._own:
            twin = self._twin(self._with(casting))
            if history := twin.fp8.history:  # The microbatch before stands for the step before.
                self._loss(twin, number - 1)
                history.commit(primed=bool((history.current > 0).all()))
            with given_choices(twin, self._choices[number]):
                losses[number], sketches = self._sketched(twin, number)
            squares[number] = sketches.squares_against(self._in_bf16[number][1])
        errors = [relative_error(*pair) for pair in self._sum(squares).tolist()]
        errors = [math.inf if math.isnan(error) else error for error in errors]  # So that any other compares as less.
        by_name = dict(zip(self._exact.linears, errors, strict=True))
        return Trial(casting, self._mean_loss(losses) - self._bf16_loss, by_name)

    def _say(self, text: str) -> None:
        if self._control.rank == 0:
            remark(text)

    def _with(self, casting: Casting) -> Config:
        return self._config.replace(**casting.training_fields())

    def _twin(self, config: Config) -> Twin:
        twin = Twin(config, self._runtime)
        for parameter, weight in zip(twin.parameters, self._weights, strict=True):
            parameter.data = weight
        return twin

    def _sketched(self, twin: Twin, number: int) -> tuple[Tensor, Sketches]:
        sketches = Sketches(twin.linears, self._runtime.device)
        with sketches.taken():
            return self._loss(twin, number), sketches

    def _loss(self, twin: Twin, number: int) -> Tensor:
        """Take a microbatch forwards and backwards. Returns its mean language loss, FP64 `[1]`."""
        device = self._runtime.device
        totals = Totals(loss_names(self._config), device)
        inputs = dataclasses.replace(as_inputs(self._microbatches[number], device), totals=totals)
        (stage,) = twin.stages
        tape: Tape = []
        with twin.one_microbatch():
            unwind(tape, Gradient(stage.loss_gradient(stage.forward(None, inputs, tape), inputs)))
        return totals[LM_LOSS] / len(inputs.tokens)

    def _mean_loss(self, losses: dict[int, Tensor]) -> float:
        return float(self._sum(losses).item()) / len(self._microbatches)

    def _sum(self, own: dict[int, Tensor]) -> np.ndarray:
        """Over all ranks' microbatches, from this rank's by their numbers."""
        shares = self._control.gather({number: tensor.cpu().numpy() for number, tensor in own.items()})
        by_number = {number: array for share in shares for number, array in share.items()}
        return np.sum([by_number[number] for number in sorted(by_number)], axis=0)

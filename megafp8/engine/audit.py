"""Audit a training step: hold what FP8 made of its first microbatch against the same microbatch without FP8.

The FP8 side is the step itself, which is only watched. The other side runs after it, in a twin of the model, with the
same dropout and the same weight on the loss. Every data-parallel replica takes part, since they may share the weights,
but only the first one's figures count. So they are those of the global batch's first microbatch, whatever the layout.
Only routed experts differ: their figures are of every replica's first microbatch together.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import cast

from torch import Tensor

from megafp8.engine.observer import Observer
from megafp8.engine.step import Engine
from megafp8.model import Inputs, Parameter, Stage, Tape
from megafp8.model.experts.choices import given_choices, noted_choices
from megafp8.model.inputs import LM_LOSS
from megafp8.model.outline import linear_layers
from megafp8.model.patterns import matches
from megafp8.model.sketch import Sketches, relative_error
from megafp8.model.twin import Twin, reference_config
from megafp8.optim.bucket import Bucket
from megafp8.parallel import Totals


@dataclass
class Findings:
    """They are the same on every rank."""

    fp8_loss: float = math.nan  # The language loss, as a mean over the microbatch's unmasked tokens.
    bf16_loss: float = math.nan
    errors: dict[str, float] = field(default_factory=dict)  # Of each linear layer's weight gradient, relative.


class StepAudit:
    """All ranks use it together. Between audits it holds no weight and no gradient."""

    def __init__(self, engine: Engine) -> None:
        config = engine.config
        self._engine = engine
        self._twin = Twin(reference_config(config), engine.runtime)
        self._lender = _Lender(engine, self._twin)
        self._names = [  # Of the whole model's linear layers that train.
            name
            for name, weights in linear_layers(config).items()
            if not all(matches(weight, config.optimizer.freeze) for weight in weights)
        ]

    @contextmanager
    def taken(self) -> Iterator[Findings]:
        """Surrounds one `Engine.compute_gradients`. The result is complete when the block ends."""
        engine, findings, first = self._engine, Findings(), _FirstMicrobatch()
        in_fp8 = Sketches(engine.model.linears, engine.runtime.device)
        with engine.observed_by(first), in_fp8.taken(), noted_choices(engine.model) as choices:
            yield findings
        ledger = first.inputs.ledger.blank() if first.inputs.ledger else None
        inputs = replace(first.inputs, totals=Totals(engine.loss_names, engine.runtime.device), ledger=ledger)
        in_bf16 = Sketches(self._twin.linears, engine.runtime.device)
        with self._lender.lending(), self._twin.one_microbatch(), in_bf16.taken(), given_choices(self._twin, choices):
            engine.pipeline.execute(self._twin.stages, 1, lambda _: inputs, training=True, after_forward=lambda: None)
        sums = self._sums(in_fp8, in_bf16, first.loss, inputs)
        if sums["tokens"]:
            findings.fp8_loss, findings.bf16_loss = (
                sums["fp8 loss"] / sums["tokens"],
                sums["bf16 loss"] / sums["tokens"],
            )
        findings.errors = {name: relative_error(sums[f"{name} error"], sums[name]) for name in self._names}

    def _sums(self, in_fp8: Sketches, in_bf16: Sketches, fp8_loss: Tensor | None, inputs: Inputs) -> dict[str, float]:
        """Over the first replica's ranks. This reads the device, once."""
        grid = self._engine.grid
        for sketches in in_fp8, in_bf16:
            sketches.sum_over_ranks(grid)
        squares = [each for name in self._names for each in (f"{name} error", name)]
        totals = Totals(["fp8 loss", "bf16 loss", "tokens", *squares], self._engine.runtime.device)
        speaks = grid.dp.rank == 0 and grid.tp.rank == 0
        if speaks and fp8_loss is not None:
            assert inputs.totals
            totals["fp8 loss"].add_(fp8_loss)
            totals["bf16 loss"].add_(inputs.totals[LM_LOSS])
            totals["tokens"].add_(inputs.loss_mask.sum())
        if speaks and grid.cp.rank == 0:
            for name, pair in zip(in_fp8.by_name, in_fp8.squares_against(in_bf16), strict=True):
                totals.stretch(f"{name} error", 2).add_(pair)
        return totals.read(grid.world, {})


class _FirstMicrobatch(Observer):
    """Keeps its inputs, and on the last stage the sum of its tokens' losses."""

    inputs: Inputs
    loss: Tensor | None = None

    def stage(self, stage: Stage) -> Stage:
        return cast(Stage, _WatchedStage(stage, self))


class _WatchedStage:
    """Stands in a pipeline for a `Stage`. Every stage takes the microbatches in their order."""

    def __init__(self, stage: Stage, first: _FirstMicrobatch) -> None:
        self.head = stage.head
        self._stage, self._first = stage, first

    def forward(self, x: Tensor | None, inputs: Inputs, tape: Tape | None) -> Tensor:
        if not hasattr(self._first, "inputs"):
            self._first.inputs = inputs
        return self._stage.forward(x, inputs, tape)

    def loss_gradient(self, x: Tensor, inputs: Inputs) -> Tensor:
        grad = self._stage.loss_gradient(x, inputs)
        if self._first.loss is None:
            assert inputs.totals
            self._first.loss = inputs.totals[LM_LOSS].clone()
        return grad


class _Lender:
    """Gives the twin the model's weights as they are before any cast to FP8.

    Most are on the device, whole. Those that are sharded, offloaded or held in FP8 are fetched when the twin reads
    them, a bucket at a time. The ranks that share a bucket read in the same order, so their gathers match.
    """

    def __init__(self, engine: Engine, twin: Twin) -> None:
        self._optimizer = engine.optimizer
        self._twins = dict(zip(engine.model.parameters, twin.parameters, strict=True))
        self._fetched: Bucket | None = None
        for parameter, borrower in self._twins.items():
            borrower.wait = functools.partial(self._lend, parameter)

    @contextmanager
    def lending(self) -> Iterator[None]:
        self._optimizer.drain()
        try:
            yield
        finally:
            self._release()

    def _lend(self, parameter: Parameter) -> None:
        bucket = self._optimizer.bucket_of[parameter]
        if not (bucket.storage.fp8_weights or bucket.storage.streams_weights):
            self._twins[parameter].data = parameter.read()
        elif bucket is not self._fetched:
            self._release()
            shard = self._optimizer.link.borrow(bucket.weights.held, "weights").wait()
            for each, view in bucket.offsets.views(bucket.storage.sharing.shards.all_gather(shard).wait()):
                self._twins[each].data = view
            self._fetched = bucket

    def _release(self) -> None:
        for parameter in self._fetched.parameters if self._fetched else ():
            del self._twins[parameter].data
        self._fetched = None

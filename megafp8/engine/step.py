"""One rank's model, optimizer and pipeline, and the step that they take together."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from megafp8.config import Config
from megafp8.data.loader import Microbatch
from megafp8.engine.observer import Observer
from megafp8.engine.routers import Routers
from megafp8.engine.streaming import StreamingGuide
from megafp8.kernels.attention.definition import Mask
from megafp8.model import GPT, Inputs, Runtime
from megafp8.model.experts.ledger import Balance, Ledger
from megafp8.model.inputs import LM_LOSS
from megafp8.model.outline import loss_names
from megafp8.optim import Optimizer, Rates
from megafp8.optim.rule import SegmentUpdate
from megafp8.parallel import Totals
from megafp8.parallel.copies import to_device
from megafp8.pipeline import Pipeline

# The totals besides the losses. A space keeps each of these, and each vote, apart from any name that a loss may have.
SQUARES, TOKENS = "squared gradient norm", "unmasked tokens"
BAD_AMAXES, UNSEEN_AMAXES = "non-finite amaxes", "unseen amaxes"


@dataclass(frozen=True)
class Outcome:
    """What a step's gradients came to. It is the same on every rank."""

    losses: dict[str, float]  # Each one's mean over the unmasked tokens; NaN if there were none.
    tokens: int  # Unmasked ones.
    grad_norm: float  # Before clipping.
    grad_scale: float  # Turns the stored gradients into the true ones.
    finite: bool
    primed: bool  # Whether delayed scaling has now seen every tensor.
    votes: dict[str, bool]  # True where any rank said so.
    balance: Balance | None = None  # Of the experts, if there are any.

    @property
    def loss(self) -> float:
        return self.losses[LM_LOSS]

    @property
    def logged_losses(self) -> dict[str, float]:
        """With the routers', which follow the language loss."""
        return {LM_LOSS: self.loss, **(self.balance.mean_losses if self.balance else {}), **self.losses}


class LossSums(NamedTuple):
    """Of a global batch's unmasked tokens."""

    losses: dict[str, float]
    tokens: int
    by_sample: list[list[float]]  # The language loss, for each sample of each of this rank's microbatches.


class Engine:
    """The trainer and the planner both drive this, so a dry run takes the real step."""

    def __init__(self, config: Config, runtime: Runtime) -> None:
        self.config = config
        self.runtime = runtime
        self.grid = runtime.grid
        self.model = GPT(config, runtime)
        self.optimizer = Optimizer(self.model, config, runtime)
        if config.parallel.streams:
            guides = [StreamingGuide(stage, self.optimizer, config, runtime.link) for stage in self.model.stages]
            self.model.stages = [replace(stage, guide=g) for stage, g in zip(self.model.stages, guides, strict=True)]
        self.loss_names = loss_names(config)
        self.routers = Routers(self.model, config, runtime, self.loss_names)
        own_tokens = config.batch.micro_batch_size * config.data.seq_length // (self.grid.cp.size * self.grid.sp.size)
        self.pipeline = Pipeline((own_tokens, config.model.hidden_size), self.model.stream_dtype, runtime)
        self._observers: list[Observer] = []

    def compute_gradients(
        self,
        microbatches: Sequence[Microbatch],
        iteration: int,
        loss_scale: float = 1.0,
        votes: Callable[[], Mapping[str, bool]] = dict,
    ) -> Outcome:
        """Run this rank's share of a global batch forwards and backwards. The weights stay as they are.

        `votes` is called while the device is still busy. Its answers ride along with the step's one reduction.
        """
        count = len(microbatches) * self.grid.dp.size  # Microbatches, on all ranks together.
        per_token = self.config.optimizer.calculate_per_token_loss
        history = self.model.fp8.history
        totals = Totals([*self.loss_names, SQUARES, BAD_AMAXES, UNSEEN_AMAXES], self.runtime.device)
        ledger = self.routers.new_ledger(microbatches, loss_scale)

        def inputs(index: int) -> Inputs:
            # The global count of unmasked tokens is known only later. Until then all tokens stand in for it.
            mask = microbatches[index].loss_mask
            tokens = mask.size if per_token else max(1, int(mask.sum()))
            return self.inputs(microbatches[index], loss_scale / (count * tokens), True, totals, ledger)

        unseen = sum(observer.unseen_microbatches for observer in self._observers)
        self.optimizer.begin_step(len(microbatches), iteration, already_done=unseen)
        if history:
            history.begin()
        self._through_pipeline(len(microbatches), inputs, training=True)
        self.optimizer.finish_gradients(totals[SQUARES])
        if history:
            history.reduce(self.grid.stage, non_finite=totals[BAD_AMAXES], unseen=totals[UNSEEN_AMAXES])
        own_votes = votes()
        from_host = {TOKENS: self._counted_tokens(microbatches)}
        from_host |= {f"{name} vote": vote for name, vote in own_votes.items()}
        sums, booked = totals.read_with(ledger.table if ledger else None, self.grid.world, from_host)

        tokens = round(sums[TOKENS])
        correction = count * microbatches[0].loss_mask.size / max(1, tokens) if per_token else 1
        grad_scale = correction / loss_scale
        for observer in self._observers:
            observer.after_gradients(grad_scale)
        return Outcome(
            losses={name: sums[name] / tokens if tokens else math.nan for name in self.loss_names},
            tokens=tokens,
            grad_norm=math.sqrt(sums[SQUARES]) * grad_scale,
            grad_scale=grad_scale,
            finite=all(math.isfinite(sums[name]) for name in (*self.loss_names, SQUARES)) and not sums[BAD_AMAXES],
            primed=not sums[UNSEEN_AMAXES],
            votes={name: sums[f"{name} vote"] > 0 for name in own_votes},
            balance=ledger.balance(booked) if ledger else None,
        )

    def apply(self, outcome: Outcome, optimizer_step: int, rates: Rates) -> None:
        self.optimizer.update(optimizer_step, rates, outcome.grad_scale, outcome.grad_norm, self._observed_update)
        if outcome.balance:
            self.routers.move_biases(outcome.balance)
        if self.model.fp8.history:
            self.model.fp8.history.commit(outcome.primed)

    def evaluate(self, microbatches: Sequence[Microbatch]) -> LossSums:
        """Run this rank's share of a global batch forwards. No state changes."""
        self.optimizer.drain()
        count, batch, dp = len(microbatches), len(microbatches[0].tokens), self.grid.dp
        samples = [f"sample {index}" for index in range(dp.size * count * batch)]
        own = [samples[start : start + batch] for start in range(0, len(samples), batch)][dp.share(dp.size * count)]
        totals = Totals([*self.loss_names, *samples], self.runtime.device)

        def inputs(index: int) -> Inputs:
            return self.inputs(microbatches[index], loss_weight=0.0, training=False, totals=totals)

        for index, losses in self._through_pipeline(count, inputs, training=False).items():
            if self.grid.tp.rank == 0:  # Every tensor-parallel rank has the whole loss.
                totals.stretch(own[index][0], batch).add_(losses)
        sums = totals.read(self.grid.world, {TOKENS: self._counted_tokens(microbatches)})
        by_sample = [[sums[name] for name in names] for names in own]
        return LossSums({name: sums[name] for name in self.loss_names}, round(sums[TOKENS]), by_sample)

    def inputs(
        self,
        microbatch: Microbatch,
        loss_weight: float,
        training: bool,
        totals: Totals | None = None,
        ledger: Ledger | None = None,
    ) -> Inputs:
        """This rank's stretch of a microbatch, sent to the device in one copy."""
        cp, sp, device = self.grid.cp, self.grid.sp, self.runtime.device
        batch, length = microbatch.tokens.shape
        identities = microbatch.sample_ids[:, None] * length + np.arange(length)
        columns = microbatch.tokens, microbatch.labels, microbatch.loss_mask, microbatch.position_ids, identities
        stretch = cp.share(length)
        packed = np.stack([column[:, stretch] for column in columns]).reshape(len(columns), -1)
        tokens, labels, loss_mask, positions, identity = to_device(packed, device).unbind()
        own = sp.share(len(tokens))
        mask = Mask()
        if (starts := microbatch.document_starts) is not None:
            mask = mask._replace(starts=to_device(starts, device), longest=int(np.diff(starts).max()))
        return Inputs(
            batch=batch,
            tokens=tokens,
            positions=positions[own],
            identities=identity[own],
            mask=mask,
            labels=labels,
            loss_mask=loss_mask.float(),
            loss_weight=loss_weight,
            first_sample=int(microbatch.sample_ids[0]),
            training=training,
            totals=totals,
            ledger=ledger,
        )

    @contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        """Within the block, steps go through the observer."""
        runtime = self.runtime
        table, attention = dict(vars(runtime.kernels)), runtime.attention
        vars(runtime.kernels).update(vars(runtime.kernels.wrapped(observer.kernel)))  # Every layer holds this table.
        runtime.attention = observer.attention(attention)
        runtime.link.on_resize.append(observer.resized)
        self._observers.append(observer)
        try:
            yield
        finally:
            self._observers.pop()
            runtime.link.on_resize.pop()
            vars(runtime.kernels).update(table)
            runtime.attention = attention

    def _through_pipeline(
        self, microbatches: int, inputs: Callable[[int], Inputs], training: bool
    ) -> dict[int, Tensor]:
        stages = self.model.stages
        for observer in self._observers:
            stages = [observer.stage(stage) for stage in stages]
        return self.pipeline.execute(stages, microbatches, inputs, training, self._after_forward)

    def _observed_update(self, update: SegmentUpdate) -> SegmentUpdate:
        for observer in self._observers:
            update = observer.update(update)
        return update

    def _after_forward(self) -> None:
        for observer in self._observers:
            observer.after_forward()

    def _counted_tokens(self, microbatches: Sequence[Microbatch]) -> int:
        """One rank of each data-parallel replica counts its unmasked tokens."""
        if self.grid.tp.rank or self.grid.cp.rank or self.grid.pp.rank:
            return 0
        return sum(int(microbatch.loss_mask.sum()) for microbatch in microbatches)

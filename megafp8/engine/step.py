"""One rank's model, optimizer and pipeline, and the step that they take together."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megafp8.config import Config
from megafp8.data.loader import Microbatch
from megafp8.kernels.attention.definition import Mask
from megafp8.model import GPT, Inputs, Runtime
from megafp8.optim import Optimizer, Rates
from megafp8.pipeline import Pipeline


@dataclass(frozen=True)
class Outcome:
    """What a step's gradients came to. It is the same on every rank."""

    loss: float  # Mean over the unmasked tokens; NaN if there were none.
    tokens: int  # Unmasked ones.
    grad_norm: float  # Before clipping.
    grad_scale: float  # Turns the stored gradients into the true ones.
    finite: bool
    primed: bool  # Whether delayed scaling has now seen every tensor.
    votes: tuple[float, ...]  # Summed over the ranks.


class Engine:
    """The training loop and the planner both drive this, so a dry run takes the real step."""

    def __init__(self, config: Config, runtime: Runtime) -> None:
        self.config, self.runtime, self.grid = config, runtime, runtime.grid
        self.model = GPT(config, runtime)
        self.optimizer = Optimizer(self.model, config, runtime)
        own_tokens = config.batch.micro_batch_size * config.data.seq_length // (self.grid.cp.size * self.grid.sp.size)
        self.pipeline = Pipeline(self.model.stages, (own_tokens, config.model.hidden_size), runtime)
        self.read: Callable[[Tensor], list[float]] = Tensor.tolist  # A step's one wait for the device.

    def compute_gradients(
        self,
        microbatches: Sequence[Microbatch],
        iteration: int,
        loss_scale: float = 1.0,
        votes: Callable[[], Sequence[float]] = tuple,
    ) -> Outcome:
        """Run this rank's share of a global batch forwards and backwards. The weights stay as they are.

        `votes` is called while the device is still busy. Its numbers ride along with the step's one reduction.
        """
        count, history = len(microbatches) * self.grid.dp.size, self.model.fp8.history
        per_token = self.config.optimizer.calculate_per_token_loss

        def inputs(index: int) -> Inputs:
            # The global count of unmasked tokens is known only later. Until then all tokens stand in for it.
            mask = microbatches[index].loss_mask
            weight = loss_scale / (count * (mask.size if per_token else max(1, int(mask.sum()))))
            return self._inputs(microbatches[index], weight, training=True)

        sums = torch.zeros(4, dtype=torch.float64, device=self.runtime.device)
        self.optimizer.begin_step(len(microbatches), iteration)
        if history:
            history.begin()
        self.pipeline.execute(len(microbatches), inputs, sums[:1], training=True)
        self.optimizer.finish_gradients(sums[1:2])
        if history:
            sums[2:] = history.reduce(self.grid.stage)
        loss, squares, bad_maxima, unseen, tokens, *agreed = self._total(sums, microbatches, votes())
        scale = (count * microbatches[0].loss_mask.size / max(1, tokens) if per_token else 1) / loss_scale
        finite = math.isfinite(loss) and math.isfinite(squares) and not bad_maxima
        mean = loss / tokens if tokens else math.nan
        return Outcome(mean, round(tokens), math.sqrt(squares) * scale, scale, finite, not unseen, tuple(agreed))

    def apply(self, outcome: Outcome, adam_step: int, rates: Rates) -> None:
        self.optimizer.update(adam_step, rates, outcome.grad_scale, outcome.grad_norm)
        if self.model.fp8.history:
            self.model.fp8.history.commit(outcome.primed)

    def evaluate(self, microbatches: Sequence[Microbatch]) -> tuple[float, int]:
        """The summed loss and the count of unmasked tokens in a global batch. No state changes."""
        self.optimizer.drain()
        sums = torch.zeros(1, dtype=torch.float64, device=self.runtime.device)
        self.pipeline.execute(
            len(microbatches), lambda index: self._inputs(microbatches[index], 0.0, False), sums, False
        )
        loss, tokens = self._total(sums, microbatches, ())
        return loss, round(tokens)

    def _total(self, sums: Tensor, microbatches: Sequence[Microbatch], votes: Sequence[float]) -> list[float]:
        """Sum over all ranks: `sums`, which starts with the loss, then the unmasked tokens, then `votes`."""
        grid = self.grid
        if grid.tp.rank:  # Every tensor-parallel rank has the whole loss.
            sums[:1].zero_()
        counts_tokens = grid.tp.rank == grid.cp.rank == grid.pp.rank == 0
        tokens = sum(int(microbatch.loss_mask.sum()) for microbatch in microbatches) if counts_tokens else 0
        host = self._to_device(np.array([tokens, *votes], dtype=np.float64))
        return self.read(grid.world.all_reduce(torch.cat([sums, host])).wait())

    def _inputs(self, microbatch: Microbatch, loss_weight: float, training: bool) -> Inputs:
        cp, sp = self.grid.cp, self.grid.sp
        batch, length = microbatch.tokens.shape
        identities = microbatch.sample_ids[:, None] * length + np.arange(length)
        columns = microbatch.tokens, microbatch.labels, microbatch.loss_mask, microbatch.position_ids, identities
        stretch = slice(cp.rank * length // cp.size, (cp.rank + 1) * length // cp.size)
        packed = np.stack([column[:, stretch] for column in columns]).reshape(len(columns), -1)
        tokens, labels, loss_mask, positions, identity = self._to_device(packed).unbind()
        own = slice(sp.rank * len(tokens) // sp.size, (sp.rank + 1) * len(tokens) // sp.size)
        mask = Mask(self.config.model.window)
        if (starts := microbatch.document_starts) is not None:
            mask = mask._replace(starts=self._to_device(starts), longest=int(np.diff(starts).max()))
        first = int(microbatch.sample_ids[0])
        return Inputs(
            batch, tokens, positions[own], identity[own], mask, labels, loss_mask.float(), loss_weight, first, training
        )

    def _to_device(self, array: np.ndarray) -> Tensor:
        host, device = torch.from_numpy(array), self.runtime.device
        # From pinned memory the copy joins the stream; from any other it would wait for the stream to empty.
        return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True, copy=True)

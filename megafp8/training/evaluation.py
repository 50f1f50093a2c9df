"""The losses on held-out samples, together and by the dataset that they came from."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from megafp8.data.loader import Microbatch, Stream
from megafp8.parallel import Grid
from megafp8.training.batches import agreed_reading
from megafp8.training.run import Run


class Evaluation(NamedTuple):
    """Means over the unmasked tokens. It is the same on every rank."""

    losses: dict[str, float]
    sources: dict[str, float]  # The language loss of each dataset that had any such tokens.


def evaluate(run: Run, stream: Stream, interrupted: Callable[[], bool]) -> Evaluation | None:
    """The validation stream goes on from where it last stopped, unless it is fixed. The test stream starts at 0.

    Returns None if `interrupted` said so before some batch. Nothing has then changed, and it can be done again.
    """
    config = run.config.eval
    size = config.eval_global_batch_size or run.batches.final_size
    whole_pass = stream is run.streams.valid and config.full_validation
    goes_on = stream is run.streams.valid and not (whole_pass or config.fixed_validation)
    start = run.progress.consumed_valid if goes_on else 0
    stop = stream.pass_length if whole_pass else start + stream.sets * config.eval_iters * size
    sums, tokens, by_source = dict.fromkeys(run.engine.loss_names, 0.0), 0, _SourceSums()
    for position in range(start, stop, size):
        if interrupted():
            return None
        with agreed_reading(run.control):
            microbatches = stream.microbatches(position, size, run.engine.grid.dp.rank, stop if whole_pass else None)
        batch = run.engine.evaluate(microbatches)
        tokens += batch.tokens
        for name, total in batch.losses.items():
            sums[name] += total
        by_source.add(microbatches, batch.by_sample)
    if goes_on:
        run.progress.consumed_valid = stop
    losses = {name: total / tokens if tokens else math.nan for name, total in sums.items()}
    return Evaluation(losses, by_source.means(run.engine.grid))


class _SourceSums:
    """Of one data-parallel replica's samples, since only its ranks know where those came from."""

    def __init__(self) -> None:
        self._losses: dict[str, float] = defaultdict(float)
        self._tokens: dict[str, int] = defaultdict(int)

    def add(self, microbatches: Sequence[Microbatch], by_sample: Sequence[Sequence[float]]) -> None:
        for microbatch, losses in zip(microbatches, by_sample, strict=True):
            for source, loss, mask in zip(microbatch.sources, losses, microbatch.loss_mask, strict=True):
                if source and mask.any():
                    self._losses[source] += loss
                    self._tokens[source] += int(mask.sum())

    def means(self, grid: Grid) -> dict[str, float]:
        """Over all replicas, in the order of the names."""
        speaks = not (grid.tp.rank or grid.cp.rank or grid.pp.rank)
        own = [(source, loss, self._tokens[source]) for source, loss in self._losses.items() if speaks]
        joined = _SourceSums()
        for theirs in grid.control.gather_on_first(own):
            for source, loss, tokens in theirs:
                joined._losses[source] += loss
                joined._tokens[source] += tokens
        return grid.control.from_first(
            {name: loss / joined._tokens[name] for name, loss in sorted(joined._losses.items())}
        )

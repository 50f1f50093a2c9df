"""The losses on held-out samples."""

import math
from collections.abc import Callable

from megafp8.data.loader import Stream
from megafp8.training.run import Run


def mean_losses(run: Run, stream: Stream, interrupted: Callable[[], bool]) -> dict[str, float] | None:
    """Evaluate on the validation stream, which goes on from where it last stopped, or on the test stream from 0.

    Returns None if `interrupted` said so before some batch. Nothing has then changed, and it can be done again.
    """
    config = run.config.eval
    size = config.eval_global_batch_size or run.batches.final_size
    whole_pass = stream is run.streams.valid and config.full_validation
    goes_on = stream is run.streams.valid and not whole_pass
    start = run.progress.consumed_valid if goes_on else 0
    stop = stream.pass_length if whole_pass else start + config.eval_iters * size
    sums, tokens = dict.fromkeys(run.engine.loss_names, 0.0), 0
    for position in range(start, stop, size):
        if interrupted():
            return None
        with run.control.agreed():
            microbatches = stream.microbatches(position, size, run.engine.grid.dp.rank, stop if whole_pass else None)
        batch = run.engine.evaluate(microbatches)
        tokens += batch.tokens
        for name, total in batch.losses.items():
            sums[name] += total
    if goes_on:
        run.progress.consumed_valid = stop
    return {name: total / tokens if tokens else math.nan for name, total in sums.items()}

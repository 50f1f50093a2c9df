"""The loss on held-out samples."""

import math
from collections.abc import Callable

from megafp8.training.logs.reporter import Reporter
from megafp8.training.run import Run


def evaluate(run: Run, reporter: Reporter, kind: str, final: bool, interrupted: Callable[[], bool]) -> bool:
    """Evaluate on "valid", which goes on from where it last stopped, or on "test", which starts at 0.

    Returns False if `interrupted` said so before some batch. Nothing has then changed, and it can be done again.
    """
    config, stream = run.config.eval, run.streams.valid if kind == "valid" else run.streams.test
    if stream is None:
        return True
    size = config.eval_global_batch_size or run.batches.final_size
    whole_pass = kind == "valid" and config.full_validation
    start = run.progress.consumed_valid if kind == "valid" and not whole_pass else 0
    stop = stream.pass_length if whole_pass else start + config.eval_iters * size
    loss, tokens = 0.0, 0
    for position in range(start, stop, size):
        if interrupted():
            return False
        with run.control.agreed():
            microbatches = stream.microbatches(position, size, run.engine.grid.dp.rank, stop if whole_pass else None)
        batch_loss, batch_tokens = run.engine.evaluate(microbatches)
        loss, tokens = loss + batch_loss, tokens + batch_tokens
    if kind == "valid" and not whole_pass:
        run.progress.consumed_valid = stop
    reporter.evaluation(kind, loss / tokens if tokens else math.nan, final)
    return True

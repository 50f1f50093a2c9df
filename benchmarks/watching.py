"""What it costs to watch a run at an interval of 100 steps, as a share of the time of the same run unwatched.

python -m benchmarks.watching [--device cuda] [--interval N] [--rounds N] [FLAGS]    # FLAGS override those below

A round is `--interval` steps, of which the last is watched. What it takes beyond a round of the unwatched run is the
cost of watching once, and that is spread over 100 steps. `--interval 100` measures the same directly, with more noise.
"""

import argparse
import contextlib
import io
import itertools
import statistics
import sys
import tempfile
import time

import torch

import megafp8
from benchmarks.turns import spread
from megafp8.extension.callback import RunView

WATCHERS = ["--layer-stats-interval", "--fp8-audit-interval"]
GOAL, GOAL_INTERVAL = 0.02, 100
FLAGS = """--num-layers 4 --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --hidden-dropout 0 --attention-dropout 0 --bf16 --fp8-format hybrid --micro-batch-size 1 --global-batch-size 4
    --lr 1e-4 --tokenizer-type NullTokenizer --mock-data --eval-iters 0"""
SIZES = {  # On a GPU, the blocks of Llama-2-7B.
    "cpu": "--hidden-size 256 --ffn-hidden-size 768 --num-attention-heads 4 --seq-length 256 --vocab-size 512",
    "cuda": "--hidden-size 4096 --ffn-hidden-size 11008 --num-attention-heads 32 --seq-length 4096 --vocab-size 8192",
}


class Clock(megafp8.Callback):
    """Notes when each round ends. A user's callback comes after the run's own, so their work is in that round."""

    def __init__(self, interval: int) -> None:
        self.interval = interval
        self.ends: list[float] = []

    def after_step(self, run: RunView) -> None:
        if run.iteration % self.interval == 0:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            self.ends.append(time.perf_counter())


def round_seconds(flags: list[str], interval: int, rounds: int) -> list[float]:
    """Of a run's rounds after the first, which warms up."""
    clock = Clock(interval)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        own = ["--train-iters", str(interval * (1 + rounds)), "--metrics-file", f"{folder}/metrics"]
        megafp8.train(megafp8.Config.from_args([*flags, *own]), megafp8.Extension(callbacks=[clock]))
    return [end - start for start, end in itertools.pairwise(clock.ends)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--device", choices=SIZES, default="cpu")
    parser.add_argument("--interval", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=5)
    options, given = parser.parse_known_args()
    flags = [*FLAGS.split(), *SIZES[options.device].split(), "--device", options.device, *given]
    interval, missed = options.interval, []
    unwatched = round_seconds(flags, interval, options.rounds)
    step = statistics.median(unwatched) / interval
    print(f"unwatched: {spread([1000 * seconds / interval for seconds in unwatched], 1)} ms a step")
    for flag in WATCHERS:
        watched = round_seconds([*flags, flag, str(interval)], interval, options.rounds)
        extra_steps = [seconds / step - interval for seconds in watched]
        shares = [100 * extra / GOAL_INTERVAL for extra in extra_steps]
        print(f"{flag} {GOAL_INTERVAL}: {spread(shares)} % more time")
        if statistics.median(extra_steps) / GOAL_INTERVAL >= GOAL:
            missed.append(flag)
    sys.exit(f"Over the goal of {GOAL:.0%}: {', '.join(missed)}." if missed else 0)


if __name__ == "__main__":
    main()

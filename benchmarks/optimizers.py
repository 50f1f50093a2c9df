"""How many tokens Muon needs for AdamW's final loss, on real text, in BF16 and in FP8.

python -m benchmarks.optimizers --prepare                       # only make the dataset, which needs the network
python -m benchmarks.optimizers --device cuda --jobs 16         # the workers share the card
python -m benchmarks.optimizers --device cpu --size small

Each optimizer's rate is the best of a grid, in BF16 at the full length, with a seed that is not used again. A loss from
the middle of a run says little, since the rate has yet to decay. So Muon is also trained for shorter lengths, each with
a whole schedule of its own, and the length that gives AdamW's loss is interpolated between those, seed by seed.
"""

import argparse
import contextlib
import io
import itertools
import math
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed
from typing import NamedTuple

import megafp8
from benchmarks.corpus import python_docs
from megafp8.errors import RunFailed

# With a tied embedding, no QK norm and the default initial weights, a small model keeps AdamW on an early plateau.
COMMON = """--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear --hidden-dropout 0
    --attention-dropout 0 --num-attention-heads 4 --lr-decay-style linear --lr-warmup-fraction 0.1 --adam-beta2 0.95
    --weight-decay 0.1 --qk-layernorm --untie-embeddings-and-output-weights --full-validation --eval-interval 1000000
    --log-interval 1000000"""
OPTIMIZERS = {
    "AdamW": "",
    "Muon": "--optimizer muon --muon-nesterov --muon-momentum 0.95 --muon-extra-scale-factor 0.2",
}
PRECISIONS = {"BF16": "--bf16", "FP8": "--bf16 --fp8-format hybrid"}
TUNING_SEED = 100


class Size(NamedTuple):
    layers: int
    hidden: int
    length: int
    batch: int
    steps: int  # AdamW's. No run reads the training text twice.


SIZES = {"card": Size(4, 256, 256, 20, 512), "small": Size(2, 64, 64, 16, 400)}


class Trial(NamedTuple):
    optimizer: str
    precision: str
    rate: float
    steps: int
    seed: int


def final_loss(trial: Trial, shared: list[str]) -> float:
    """On all of the validation text. It is infinite if the run diverges."""
    own = f"{OPTIMIZERS[trial.optimizer]} {PRECISIONS[trial.precision]} --lr {trial.rate} --train-iters {trial.steps}"
    with tempfile.TemporaryDirectory() as cache, contextlib.redirect_stdout(io.StringIO()):
        flags = [*own.split(), *shared, "--seed", str(trial.seed), "--data-cache-path", cache]
        try:
            rows = megafp8.train(megafp8.Config.from_args(flags)).metrics
        except RunFailed as error:
            if "not finite" not in str(error):
                raise
            return math.inf
    loss = [row["lm_loss"] for row in rows if row["kind"] == "valid"][-1]
    return loss if loss is not None and math.isfinite(loss) else math.inf


def losses_of(trials: Sequence[Trial], shared: list[str], pool: Executor, began: float) -> dict[Trial, float]:
    """The longest start first, and each is printed as it ends."""
    running = {pool.submit(final_loss, each, shared): each for each in sorted(trials, key=lambda each: -each.steps)}
    losses = {}
    for future in as_completed(running):
        trial = running[future]
        losses[trial] = future.result()
        print(
            f"{time.monotonic() - began:4.0f} s  {trial.optimizer:5} {trial.precision:4} rate {trial.rate:<7g} "
            f"{trial.steps:5} steps  seed {trial.seed:<3}  loss {losses[trial]:.4f}",
            flush=True,
        )
    return losses


def steps_for(target: float, losses: dict[int, float]) -> float | None:
    """Linear in the logarithm of the steps. None unless two neighbouring lengths have the target between them."""
    for (fewer, higher), (more, lower) in itertools.pairwise(sorted(losses.items())):
        if math.inf > higher >= target > lower:
            return fewer * (more / fewer) ** ((higher - target) / (higher - lower))
    return None


def best_rate(optimizer: str, losses: dict[Trial, float]) -> float:
    by_rate = {trial.rate: loss for trial, loss in losses.items() if trial.optimizer == optimizer}
    best = min(by_rate, key=by_rate.__getitem__)
    warning = ", WHICH IS AT THE GRID'S EDGE" if best in (min(by_rate), max(by_rate)) else ""
    print(f"{optimizer}'s best rate is {best:g}{warning}", flush=True)
    return best


def report(precision: str, losses: dict[Trial, float], size: Size) -> None:
    own = {trial: loss for trial, loss in losses.items() if trial.precision == precision}
    targets = {trial.seed: loss for trial, loss in own.items() if trial.optimizer == "AdamW"}
    tokens, shares = size.steps * size.batch * size.length, []
    for seed, target in sorted(targets.items()):
        muon = {trial.steps: loss for trial, loss in own.items() if trial.optimizer == "Muon" and trial.seed == seed}
        if steps := steps_for(target, muon):
            shares.append(steps / size.steps)
            needs = f"{shares[-1] * tokens:,.0f} ({shares[-1]:.1%})"
        elif muon[min(muon)] < target:
            needs = f"under {min(muon) / size.steps:.0%}, its shortest run"
        else:
            needs = f"over {max(muon) / size.steps:.0%}, its longest run"
        print(f"{precision}, seed {seed}: AdamW ends at {target:.4f} after {tokens:,} tokens, and Muon needs {needs}")
    if len(shares) == len(targets):
        mean = statistics.mean(shares)
        print(f"{precision}: Muon needs {mean:.1%} of the tokens ({min(shares):.1%} to {max(shares):.1%})")


def parsed() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--jobs", type=int, default=1, help="worker processes, each of which takes runs in turn")
    parser.add_argument("--data", default="build/corpus", metavar="FOLDER", help="made unless it is there")
    parser.add_argument("--prepare", action="store_true", help="stop once the dataset is made")
    parser.add_argument("--size", choices=SIZES, default="card")
    for name in Size._fields:
        parser.add_argument(f"--{name}", type=int, help="replaces that of --size")
    parser.add_argument("--rates", type=float, nargs="+", default=[0.0005 * 2**power for power in range(8)])
    parser.add_argument(
        "--shares", type=float, nargs="+", default=[0.25, 0.4, 0.55, 0.75, 1.0], help="Muon's lengths, over AdamW's"
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    return parser.parse_args()


def main() -> None:
    options, began = parsed(), time.monotonic()
    data = python_docs(options.data)
    if options.prepare:
        return
    size = SIZES[options.size]._replace(**{name: n for name in Size._fields if (n := getattr(options, name))})
    sizes = f"""--num-layers {size.layers} --hidden-size {size.hidden} --ffn-hidden-size {3 * size.hidden}
        --seq-length {size.length} --micro-batch-size {size.batch} --init-method-std {(0.4 / size.hidden) ** 0.5}
        --device {options.device}"""
    shared = [*COMMON.split(), *sizes.split(), *data]
    print(size, flush=True)
    if options.jobs > 1:
        os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        grid = [Trial(name, "BF16", rate, size.steps, TUNING_SEED) for name in OPTIMIZERS for rate in options.rates]
        tuned = losses_of(grid, shared, pool, began)
        rates = {name: best_rate(name, tuned) for name in OPTIMIZERS}
        lengths = {"AdamW": [size.steps], "Muon": [round(share * size.steps) for share in options.shares]}
        trials = [
            Trial(name, precision, rates[name], steps, seed)
            for name, precision, seed in itertools.product(OPTIMIZERS, PRECISIONS, options.seeds)
            for steps in lengths[name]
        ]
        losses = losses_of(trials, shared, pool, began)
    for precision in PRECISIONS:
        report(precision, losses, size)


if __name__ == "__main__":
    main()

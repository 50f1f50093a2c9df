"""Train on real text, clean and with injected faults, and compare `--spike-action rollback` with no guard.

python benchmarks/spikes.py [--steps N] [--seeds N] [--folder DIR] [--plot FILE]
"""

import argparse
import contextlib
import dataclasses
import io
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from corpus import python_docs

import megafp8
from megafp8.data.stream import Microbatch
from megafp8.engine import Engine, Outcome
from megafp8.optim import Rates

MODEL = """--num-layers 2 --hidden-size 64 --num-attention-heads 2 --seq-length 64 --swiglu --normalization RMSNorm
    --position-embedding-type rope --disable-bias-linear --hidden-dropout 0 --attention-dropout 0 --device cpu
    --micro-batch-size 8 --lr 3e-3 --min-lr 3e-4 --lr-decay-style cosine --lr-warmup-fraction 0.02 --adam-beta2 0.95
    --full-validation --eval-iters 0 --eval-interval 1000000 --save-interval 100 --keep-checkpoints 1"""
NOISY_STEPS, BAD_UPDATE_FACTOR = 30, 1000
Rows = list[dict[str, Any]]


@contextlib.contextmanager
def injected(fault: str, step: int) -> Iterator[None]:
    """From `step` on, "noise" makes some batches random. At `step`, "update" makes the update far too long."""
    compute, apply, current = Engine.compute_gradients, Engine.apply, [0]

    def noisy(engine: Engine, microbatches: list[Microbatch], iteration: int, *rest: Any) -> Outcome:
        current[0] = iteration
        if fault == "noise" and step <= iteration < step + NOISY_STEPS:
            rows, length = microbatches[0].tokens.shape
            text = np.random.default_rng(iteration).integers(2048, size=(rows, length + 1))
            microbatches = [dataclasses.replace(microbatches[0], tokens=text[:, :-1], labels=text[:, 1:])]
        return compute(engine, microbatches, iteration, *rest)

    def overshooting(engine: Engine, outcome: Outcome, adam_step: int, rates: Rates) -> None:
        if fault == "update" and current[0] == step:
            rates = Rates(rates.lr * BAD_UPDATE_FACTOR, rates.embedding_lr * BAD_UPDATE_FACTOR, rates.weight_decay)
        apply(engine, outcome, adam_step, rates)

    with mock.patch.object(Engine, "compute_gradients", noisy), mock.patch.object(Engine, "apply", overshooting):
        yield


def run(flags: list[str], metrics: Path, fault: str, step: int) -> Rows:
    metrics.unlink(missing_ok=True)
    with (
        tempfile.TemporaryDirectory() as save,
        injected(fault, step),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        megafp8.train(megafp8.Config.from_args([*flags, "--save", save, "--metrics-file", str(metrics)]))
    return [json.loads(line) for line in metrics.read_text().splitlines()]


def held_out(rows: Rows) -> float:
    return float([row["lm_loss"] for row in rows if row["kind"] == "valid"][-1])


def count(rows: Rows, event: str) -> int:
    return len({row["iteration"] for row in rows if row.get("event") == event})


def plot(runs: dict[tuple[str, str], Rows], clean: Rows, path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, 2, figsize=(11, 3.6), sharey=True, layout="constrained")
    titles = {
        "noise": f"{NOISY_STEPS} steps of random tokens",
        "update": f"one update {BAD_UPDATE_FACTOR:,} times too long",
    }
    for axis, (fault, title) in zip(axes, titles.items(), strict=True):
        curves = {"clean": clean, "unguarded": runs[fault, "warn"], "rollback": runs[fault, "rollback"]}
        for (name, rows), colour in zip(curves.items(), ("0.6", "tab:red", "tab:blue"), strict=True):
            skipped = {row["iteration"] for row in rows if row.get("event") == "skip"}
            losses = {row["iteration"]: row["lm_loss"] for row in rows if row["kind"] == "train"}
            kept = {step: loss for step, loss in losses.items() if step not in skipped}
            steps, values = (np.convolve([*each], np.ones(10) / 10, "valid") for each in (kept, kept.values()))
            axis.plot(steps, values, color=colour, linewidth=1, label=f"{name}: held-out {held_out(rows):.3f}")
        axis.set(title=title, xlabel="step", ylim=(3, 9))
        axis.legend(frameon=False, loc="upper left", bbox_to_anchor=(0.08, 1))
    axes[0].set_ylabel("training loss, mean of 10 steps")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path("build/spikes"), help="for the metrics files")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    flags = [*MODEL.split(), *python_docs("build/corpus"), "--train-iters", str(args.steps)]

    def measure(fault: str, action: str, seed: int, reference: Rows | None = None) -> Rows:
        own = [*flags, "--spike-action", action, "--seed", str(seed)]
        rows = run(own, args.folder / f"{fault}-{action}-{seed}.jsonl", fault, args.steps * 3 // 5 + 30)
        excess = f" ({held_out(rows) / held_out(reference) - 1:+.2%})" if reference else ""
        events = f"{count(rows, 'rollback')} rollbacks, {count(rows, 'skip')} steps skipped"
        print(f"{fault:6} {action:8} seed {seed}: held-out loss {held_out(rows):.4f}{excess}; {events}", flush=True)
        return rows

    clean, *_ = [measure("clean", "rollback", seed) for seed in range(1, args.seeds + 1)]
    cases = [(fault, action) for fault in ("noise", "update") for action in ("warn", "rollback")]
    runs = {case: measure(*case, 1, clean) for case in cases}
    if args.plot:
        plot(runs, clean, args.plot)


if __name__ == "__main__":
    main()

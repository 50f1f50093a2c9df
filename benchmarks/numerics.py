"""What FP8 costs in accuracy, on real text. The exit status is 1 if a figure passes its limit.

python -m benchmarks.numerics training [--plot FILE]    # held-out loss against BF16, three seeds
python -m benchmarks.numerics experts                   # the same for a mixture of experts
python -m benchmarks.numerics gradients                 # of the model that `training` made, against FP32
python -m benchmarks.numerics pretrained                # of SmolLM2-135M, against FP32
"""

import argparse
import contextlib
import io
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import megafp8
from benchmarks.corpus import python_docs, sources
from megafp8.data.loader import Microbatch
from megafp8.parallel.control import Control
from megafp8.training.run import Run, build_run
from megafp8.training.start import find_origin

FOLDER = Path("build/numerics")
# With --lr 3e-3 after 40 steps, early spikes decide the result: 1% more or less moves even BF16's loss by 0.1.
MODEL = """--num-layers 4 --hidden-size 128 --ffn-hidden-size 384 --num-attention-heads 4 --seq-length 128 --swiglu
    --normalization RMSNorm --position-embedding-type rope --disable-bias-linear --hidden-dropout 0
    --attention-dropout 0 --micro-batch-size 8 --train-iters 800 --lr 2e-3 --min-lr 2e-4 --lr-decay-style cosine
    --lr-warmup-iters 100 --adam-beta2 0.95 --weight-decay 0.1 --eval-interval 200 --eval-iters 64"""
FP8 = "--bf16 --fp8-format hybrid"
RECIPES = {
    "BF16": "--bf16",
    "tensorwise": FP8,
    "delayed": f"{FP8} --fp8-amax-history-len 16 --fp8-amax-compute-algo max",
    "blockwise": f"{FP8} --fp8-recipe blockwise",
    "tensorwise, FP8 moments": f"{FP8} --use-precision-aware-optimizer --exp-avg-dtype fp8 --exp-avg-sq-dtype fp8",
}
MIXTURE = """--num-layers 2 --num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 192 --moe-aux-loss-coeff 0.01
    --micro-batch-size 4 --train-iters 600 --eval-interval 600"""
MIXTURES = {
    "experts, BF16": f"{MIXTURE} --bf16",
    "experts, hybrid": f"{MIXTURE} {FP8}",
    "experts, e4m3": f"{MIXTURE} --bf16 --fp8-format e4m3",  # What a Hopper card multiplies in one launch.
}
SEEDS = (1, 2, 3)
Checks = Iterator[tuple[str, float, float]]  # What was measured, the figure, and its upper limit.


def trained(recipe: str, seed: int) -> Path:
    """The folder of a finished run. One that is there already is kept."""
    folder = FOLDER / f"{recipe}-{seed}".replace(", ", "-").replace(" ", "-")
    if not (folder / "DONE").exists():
        precision = (RECIPES | MIXTURES)[recipe]
        flags = f"{MODEL} {precision} --seed {seed} --save {folder} --metrics-file {folder}/metrics.jsonl"
        with contextlib.redirect_stdout(io.StringIO()):
            megafp8.train(megafp8.Config.from_args([*flags.split(), *python_docs("build/corpus")]))
    return folder


def losses(recipe: str, kind: str) -> np.ndarray:
    """`[seeds, measurements]`."""
    files = [(trained(recipe, seed) / "metrics.jsonl").read_text().splitlines() for seed in SEEDS]
    return np.array([[row["lm_loss"] for row in map(json.loads, rows) if row["kind"] == kind] for rows in files])


def training(plot: str | None) -> Checks:
    baseline = losses("BF16", "test")[:, -1]
    print("BF16's held-out loss:", baseline.round(3))
    for recipe in list(RECIPES)[1:]:
        gaps = losses(recipe, "test")[:, -1] - baseline
        yield f"{recipe}: greatest gap of {gaps.round(3)}", gaps.max(), 0.04
        yield f"{recipe}: mean gap", gaps.mean(), 0.025
    if plot:
        draw(plot)


def experts(plot: str | None) -> Checks:
    exact, *recipes = MIXTURES
    baseline = losses(exact, "test")[:, -1]
    print("BF16's held-out loss:", baseline.round(3))
    for recipe in recipes:
        gaps = losses(recipe, "test")[:, -1] - baseline
        yield f"{recipe}: mean of the gaps {gaps.round(3)}", gaps.mean(), 0.025


def draw(path: str, window: int = 25) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    curves, gaps = figure.subplots(1, 2)
    smooth = {name: losses(name, "train").mean(axis=0).reshape(-1, window).mean(axis=1) for name in RECIPES}
    for name, curve in smooth.items():
        steps = (np.arange(len(curve)) + 0.5) * window
        curves.plot(steps, curve, label=name)
        gaps.plot(steps, curve - smooth["BF16"])
    curves.set(xlabel="step", ylabel="training loss, mean of three seeds")
    gaps.set(xlabel="step", ylabel="minus BF16's")
    curves.legend()
    figure.savefig(path, dpi=90)


def started(*flags: str) -> Run:
    config, control = megafp8.Config.from_args(" ".join(flags).split()), Control()
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    return build_run(config, find_origin(config, control), device, control)


def gradient(run: Run, batch: list[Microbatch]) -> torch.Tensor:
    run.engine.compute_gradients(batch, 1)
    return torch.cat([parameter.grad.flatten() for parameter in run.engine.model.parameters]).double()


def gradients(plot: str | None) -> Checks:
    flags = MODEL, *python_docs("build/corpus"), f"--pretrained-checkpoint {trained('BF16', SEEDS[0])}"
    exact = started(*flags)
    batches = [exact.streams.train.microbatches(8 * index, 8, 0) for index in range(5)]
    expected = [gradient(exact, batch) for batch in batches]
    options = {"BF16": ("--bf16", 0.012), "FP8 activations": ("--bf16 --fp8-activations", 0.03)}
    for name, (option, limit) in (
        options | {name: (RECIPES[name], 0.085) for name in ("tensorwise", "blockwise")}
    ).items():
        run = started(*flags, option)
        errors = [
            (gradient(run, batch) - true).norm() / true.norm() for batch, true in zip(batches, expected, strict=True)
        ]
        yield f"{name}: the gradient's relative error, worst of five batches", float(max(errors)), limit


def pretrained(plot: str | None, name: str = "HuggingFaceTB/SmolLM2-135M") -> Checks:
    flags = f"""--pretrained-checkpoint {name} --use-checkpoint-args --tokenizer-type HuggingFaceTokenizer
        --tokenizer-model {name} --mock-data --seq-length 256 --micro-batch-size 2 --train-iters 1 --lr 0
        --hidden-dropout 0 --attention-dropout 0"""
    exact = started(flags)
    text = "".join(path.read_text() for path in sorted(sources(Path("build/corpus")).glob("tutorial/*.txt")))
    ids = np.array(exact.tokenizer.encode(text)[: 32 * 257]).reshape(16, 2, 257)
    positions, mask = np.tile(np.arange(256), (2, 1)), np.ones((2, 256), bool)
    batches = [Microbatch(x[:, :-1].copy(), x[:, 1:].copy(), positions, mask, np.arange(2), None) for x in ids]
    expected, true_loss = (
        [gradient(exact, [batch]).float() for batch in batches[:5]],
        exact.engine.evaluate(batches).losses["lm_loss"],
    )
    for recipe, limits in ("BF16", (0.05, 0.03)), ("blockwise", (0.05, 0.03)), ("tensorwise", (np.inf, np.inf)):
        run = started(flags, RECIPES[recipe])
        pairs = zip(batches, expected, strict=False)
        cosine = min(torch.cosine_similarity(gradient(run, [batch]), true.double(), dim=0) for batch, true in pairs)
        yield f"{recipe}: 1 less the gradient's cosine, worst of five batches", 1 - float(cosine), limits[0]
        yield (
            f"{recipe}: the loss's rise",
            (run.engine.evaluate(batches).losses["lm_loss"] - true_loss) / (32 * 256),
            limits[1],
        )


def main() -> None:
    cases = {case.__name__: case for case in (training, experts, gradients, pretrained)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--plot", metavar="FILE")
    options, failed = parser.parse_args(), False
    for name, figure, limit in cases[options.case](options.plot):
        print(f"{name}: {figure:.4f} (limit {limit}){'' if figure <= limit else ' FAILED'}", flush=True)
        failed |= not figure <= limit
    sys.exit(failed)


if __name__ == "__main__":
    main()

"""Time a save and a resume against safetensors' own writing and reading of the same bytes.

python benchmarks/checkpoints.py [--folder DIR] [--layers N] [--rounds N] [TRAINING FLAGS]
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch

from megafp8 import Config
from megafp8.checkpoint.restore import restore
from megafp8.checkpoint.save import Saver
from megafp8.formats.detect import open_checkpoint
from megafp8.parallel.control import Control
from megafp8.training.origin import Origin
from megafp8.training.run import Run, build_run

FLAGS = """--hidden-size 1024 --num-attention-heads 16 --swiglu --normalization RMSNorm --position-embedding-type rope
    --disable-bias-linear --tokenizer-type NullTokenizer --vocab-size 32000 --mock-data --seq-length 16
    --micro-batch-size 1 --train-iters 1 --lr 1e-4 --eval-iters 0 --bf16"""


def forget(folder: Path) -> None:
    """Sync the folder's files and drop them from the page cache, so that reading them reaches the disk."""
    for path in folder.rglob("*.safetensors"):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def one_round(run: Run, folder: Path, tensors: dict[str, torch.Tensor]) -> dict[str, tuple[float, float]]:
    """Our seconds and safetensors', for each task. The first round fills `tensors` with what we saved."""
    engine, plain = run.engine, folder / "plain.safetensors"

    def save() -> None:
        saver = Saver(folder, run.config, engine.grid, {}, run.flags)
        saver.begin(engine.model, engine.optimizer, run.snapshot(), run.line.extend(0), background=False)
        saver.finish()

    def save_plainly() -> None:
        safetensors.torch.save_file(tensors, plain)
        with open(plain, "rb") as file:
            os.fsync(file.fileno())

    def load() -> None:
        restore(engine, open_checkpoint(str(folder)), resumes=True)

    def load_plainly() -> None:  # Into existing tensors, as we do. Without the copy it would only map the file.
        for key, tensor in safetensors.torch.load_file(plain).items():
            tensors[key].copy_(tensor)

    folder.mkdir()
    ours = seconds(save)
    if not tensors:
        stored = safetensors.torch.load_file(next(folder.glob("iter_*/rank_*")))
        tensors |= {key: tensor.to(engine.runtime.device, copy=True) for key, tensor in stored.items()}
        del stored
    times = {"save, with fsync": (ours, seconds(save_plainly))}
    forget(folder)
    times["load, from the disk"] = seconds(load), seconds(load_plainly)
    times["load, from the page cache"] = seconds(load), seconds(load_plainly)
    shutil.rmtree(folder)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    parser.add_argument("--layers", default="6")
    parser.add_argument("--rounds", type=int, default=5)
    args, flags = parser.parse_known_args()
    config = Config.from_args([*FLAGS.split(), "--num-layers", args.layers, *flags])
    run = build_run(config, Origin(), torch.device("cuda" if torch.cuda.is_available() else "cpu"), Control())
    for bucket in run.engine.optimizer.buckets:  # Some disks write zeros faster than anything else.
        for moment in bucket.held.state.values():
            moment.values.view(torch.uint8).random_(64)
    tensors: dict[str, torch.Tensor] = {}
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        _, *rounds = (one_round(run, Path(folder, "round"), tensors) for _ in range(1 + args.rounds))
    print(f"{sum(tensor.nbytes for tensor in tensors.values()) / 1e9:.2f} GB; medians of {args.rounds} rounds")
    for task in rounds[0]:
        pairs = [times[task] for times in rounds]
        ours, theirs = (statistics.median(times) for times in zip(*pairs, strict=True))
        ratio = statistics.median(first / second for first, second in pairs)
        print(f"{task:26} {ours:6.2f} s; safetensors {theirs:6.2f} s; ratio {ratio:.2f} (goal: 1.3 or less)")


if __name__ == "__main__":
    main()

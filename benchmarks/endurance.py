"""Run many small steps with every guard and output on, and watch the process for leaks. Needs Linux and glibc.

python benchmarks/endurance.py [--steps N] [--experts [--ranks 2]]
"""

import argparse
import contextlib
import ctypes
import gc
import os
import re
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

import megafp8.cli
from megafp8.engine import Engine

FLAGS = """--num-layers 1 --hidden-size 32 --num-attention-heads 2 --seq-length 16 --micro-batch-size 2 --lr 1e-3
    --bf16 --fp8-format hybrid --fp8-recipe delayed --fp8-amax-history-len 16 --fp8-stats-interval 25 --device cpu
    --tokenizer-type NullTokenizer --vocab-size 64 --mock-data --eval-interval 25 --eval-iters 1 --log-interval 10
    --save-interval 25 --keep-checkpoints 2 --spike-action rollback --stall-timeout-seconds 600
    --check-weight-hash-across-dp-replicas-interval 25"""
# The experts' loads, and so the shapes of their products and of the ranks' transfers, change at every step. This
# model learns the mock data by heart, after which any hard sample is a spike. A rollback would count as growth.
EXPERTS = """--num-experts 8 --moe-router-topk 2 --moe-aux-loss-coeff 0.01 --hidden-size 64 --seq-length 128
    --spike-action skip"""
SETTLED = 100  # The step that the later ones are compared with.
ALLOWED_GROWTH = 0.01


class Held(NamedTuple):
    heap_kb: int  # Resident, without the pages of mapped files.
    in_use_kb: int  # What malloc has handed out, which includes all tensors.
    objects: int
    files: int
    threads: int


class MallocInfo(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped_bytes", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("used_bytes", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def in_use_kb() -> int:
    """0 before glibc 2.33."""
    if not (read := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        return 0
    read.restype = MallocInfo
    info = read()
    return (info.mapped_bytes + info.used_bytes) // 1024


def held() -> Held:
    gc.collect()
    (heap_kb,) = re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())
    objects, files = len(gc.get_objects()), len(os.listdir("/proc/self/fd"))
    return Held(int(heap_kb), in_use_kb(), objects, files, threading.active_count())


def watch(steps: int, folder: Path, *extra_flags: str) -> dict[int, Held]:
    """What the process holds at step 100, at every thousandth, and at the last."""
    samples, compute = {}, Engine.compute_gradients

    def sampled(engine: Engine, microbatches: Any, iteration: int, *rest: Any) -> Any:
        if iteration in (SETTLED, steps) or iteration % 1000 == 0:
            samples[iteration] = held()
        return compute(engine, microbatches, iteration, *rest)

    outputs = ["--save", str(folder), "--metrics-file", str(folder / "metrics"), *extra_flags]
    with mock.patch.object(Engine, "compute_gradients", sampled), open(folder / "log", "w") as log:  # noqa: SIM117
        with contextlib.redirect_stdout(log):
            megafp8.cli.main(["pretrain", *FLAGS.split(), "--train-iters", str(steps), *outputs])
    return samples


def judge(rank: int, ranks: int, steps: int, folder: str, flags: list[str]) -> None:
    """Print what one rank held, and exit with an error if any of it grew."""
    if ranks > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    saves = Path(folder, "run")
    saves.mkdir(exist_ok=True)
    samples = watch(steps, saves, "--async-save", "--tensorboard-dir", str(saves), *flags)
    lines = [[f"{'step':>6}", *(f"{name:>9}" for name in Held._fields), f"on rank {rank}"]]
    lines += [[f"{step:6}", *(f"{value:9,}" for value in sample)] for step, sample in samples.items()]
    print("\n".join(map(" ".join, lines)), flush=True)
    first, *_, last = samples.values()
    if grown := [name for name, a, b in zip(Held._fields, first, last, strict=True) if b > a * (1 + ALLOWED_GROWTH)]:
        sys.exit(f"These grew by more than {ALLOWED_GROWTH:.0%}: {', '.join(grown)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--experts", action="store_true", help="train a mixture of experts")
    parser.add_argument("--ranks", type=int, default=1, help="data-parallel ranks, which also share out the experts")
    options = parser.parse_args()
    flags = f"{EXPERTS} --expert-model-parallel-size {options.ranks}".split() if options.experts else []
    with tempfile.TemporaryDirectory() as folder:
        arguments = options.ranks, options.steps, folder, flags
        if options.ranks == 1:
            judge(0, *arguments)
        else:
            torch.multiprocessing.spawn(judge, arguments, nprocs=options.ranks)


if __name__ == "__main__":
    main()

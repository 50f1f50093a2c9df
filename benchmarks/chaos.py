"""Break a four-rank run again and again, and compare its end with an unbroken run's, bit for bit.

python benchmarks/chaos.py [--faults N] [--seed N]

The run has three commands: a few first steps; a branch from those with a fresh optimizer; and from half-way a harder
blend. Each is launched, unchanged, until it has reached its end. The unbroken run needs one launch for each.
"""

import argparse
import errno
import itertools
import json
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

import megafp8.cli
from megafp8.checkpoint.folder import read_tracker
from megafp8.data.indexed import writing
from megafp8.engine import Engine
from megafp8.training.logs.reporter import Reporter

RANKS, RANKS_OF_A_NODE = 4, 2
FIRST_STEPS, STEPS_PER_FAULT = 2, 8
FLAGS = """--num-layers 2 --hidden-size 32 --num-attention-heads 2 --seq-length 16 --micro-batch-size 1 --lr 3e-3
    --global-batch-size 4 --pipeline-model-parallel-size 2 --use-distributed-optimizer --overlap-grad-reduce
    --overlap-param-gather --bf16 --fp8-format hybrid --fp8-recipe delayed --fp8-amax-history-len 4 --device cpu
    --tokenizer-type NullTokenizer --vocab-size 64 --eval-interval 4 --eval-iters 2 --spike-action rollback
    --save-interval 3 --keep-checkpoints 2 --async-save"""
KINDS = ("kill one", "kill all", "terminate", "freeze", "fail a write", "requeue", "join")
# Where a fault strikes, and at most how many calls into a launch.
PHASES = {
    "a step": (Engine, "compute_gradients", 7),
    "a save": (os, "fsync", 2),
    "an evaluation": (Engine, "evaluate", 3),
    "start-up": (Reporter, "launch", 1),
}
CONTEXT = multiprocessing.get_context("forkserver")


class Fault(NamedTuple):
    kind: str
    phase: str
    rank: int
    call: int


class Job(NamedTuple):
    """What the launcher tells its workers."""

    ranks: int
    port: int


def plan(count: int, seed: int) -> list[Fault]:
    """Every kind and phase comes up in turn. A write can fail only in a save.

    Before a join, one node runs alone. Its steps would round otherwise, so the join comes once it has loaded the run.
    """
    chance, faults = random.Random(seed), []
    for index in range(count):
        kind = KINDS[index % len(KINDS)]
        rank = chance.randrange(RANKS_OF_A_NODE if kind == "join" else RANKS)
        phase = {"fail a write": "a save", "join": "start-up"}.get(kind) or [*PHASES][index % 3]
        calls = 6 if (phase, rank) == ("a save", 0) else PHASES[phase][2]  # Rank 0 also syncs what it publishes.
        faults.append(Fault(kind, phase, rank, chance.randint(1, calls)))
    return faults


def worker(rank: int, job: Job, flags: list[str], log: Path, fault: Fault | None, pids: Any, struck: Any) -> None:
    """A rank as torchrun would start it."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(job.ranks), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(job.port), TORCHELASTIC_USE_AGENT_STORE="True")
    torch.set_num_threads(1)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
    pids[rank] = os.getpid()
    if fault and fault.rank == rank:
        owner, name, _ = PHASES[fault.phase]
        original, calls = getattr(owner, name), itertools.count(1)

        def faulty(*args: Any) -> Any:
            if next(calls) == fault.call:
                struck.value = True
                strike(fault.kind, [pid for pid in pids if pid != os.getpid()])
            return original(*args)

        setattr(owner, name, faulty)
    impatient = ["--stall-timeout-seconds", "3"] if fault and fault.kind == "freeze" else []
    megafp8.cli.main(["pretrain", *flags, *impatient])


def strike(kind: str, peers: list[int]) -> None:
    if kind == "fail a write":
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    signals = {"kill one": signal.SIGKILL, "kill all": signal.SIGKILL, "freeze": signal.SIGSTOP}
    for pid in [*(peers if kind in ("kill all", "requeue", "join") else ()), os.getpid()]:
        os.kill(pid, signals.get(kind, signal.SIGTERM))


def launch(port: int, flags: list[str], log: Path, fault: Fault | None) -> bool:
    """Run until all ranks end or one fails, as torchrun does. Returns whether the fault struck."""
    job = Job(RANKS_OF_A_NODE if fault and fault.kind == "join" else RANKS, port)
    pids, struck = CONTEXT.RawArray("i", job.ranks), CONTEXT.RawValue("b")
    ranks = [CONTEXT.Process(target=worker, args=(r, job, flags, log, fault, pids, struck)) for r in range(job.ranks)]
    for process in ranks:
        process.start()
    try:
        while (running := [p.sentinel for p in ranks if p.exitcode is None]) and not any(p.exitcode for p in ranks):
            written = log.stat().st_size
            if not wait(running, timeout=200) and log.stat().st_size == written:
                raise TimeoutError(f"The job hung after {fault}:\n{log.read_text()[-3000:]}")
    finally:
        for process in ranks:
            process.kill()
            process.join()
    return bool(struck.value)


def new_store() -> dist.TCPStore:
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def repeat_until(ended: Callable[[], bool], flags: list[object], log: Path, faults: Sequence[Fault]) -> None:
    """A job's launches share one store, like torchrun's, so each finds what the dead ones left in it."""
    store, left = new_store(), list(faults)
    while not ended():
        log.write_text("")
        if launch(store.port, [*FLAGS.split(), *map(str, flags)], log, left[0] if left else None):
            if left.pop(0).kind == "requeue":
                store = new_store()
        elif not ended() and "Stalled" not in log.read_text():  # An overloaded machine does stall.
            raise RuntimeError(f"A launch failed without a fault:\n{log.read_text()[-3000:]}")
    assert not left, f"the command ended before {len(left)} faults had struck"


def write_corpora(folder: Path) -> tuple[Path, Path]:
    """One of counting, and one of noise."""
    easy, hard = folder / "counting", folder / "noise"
    for prefix, ids in (easy, np.arange(20_000) % 63), (hard, np.random.default_rng(0).integers(63, size=20_000)):
        with writing(str(prefix), np.dtype("<u2")) as writer:
            writer.add(ids, np.full(200, 100), np.arange(1, 201))
    return easy, hard


def train(folder: Path, steps: int, faults: Sequence[Fault]) -> dict[str, Any]:
    """Returns the last checkpoint's bytes and every loss. Half of the faults come before the change of blend."""
    folder.mkdir()
    save, metrics, log = folder / "save", folder / "metrics.jsonl", folder / "log"
    easy, hard = write_corpora(folder)
    run = ["--train-iters", steps, "--save", save, "--load", save, "--metrics-file", metrics, "--valid-data-path", easy]
    half, middle = len(faults) // 2, steps // 2

    first = [*run, "--train-data-path", easy, "--exit-interval", FIRST_STEPS]
    repeat_until(lambda: read_tracker(save) == str(FIRST_STEPS), first, log, [])
    branch = [*run, "--train-data-path", easy, "--ckpt-step", FIRST_STEPS, "--no-load-optim", "--exit-interval", middle]
    repeat_until(lambda: read_tracker(save) == str(middle), branch, log, faults[:half])
    blend = [*run, "--train-data-path", 1, easy, 3, hard, "--ckpt-step", middle]
    repeat_until((save / "DONE").exists, blend, log, faults[half:])

    rows = [json.loads(line) for line in metrics.read_text().splitlines()]
    return {
        "checkpoint": {path.name: path.read_bytes() for path in (save / f"iter_{steps:07d}").glob("*.safetensors")},
        "losses": {(row["kind"], row["iteration"], row["lm_loss"]) for row in rows if "lm_loss" in row},
    }


def differences(folder: Path, faults: Sequence[Fault], steps: int) -> list[str]:
    unbroken, broken = train(folder / "unbroken", steps, []), train(folder / "broken", steps, faults)
    assert len(unbroken["checkpoint"]) == RANKS and len(unbroken["losses"]) > steps
    return [name for name in unbroken if unbroken[name] != broken[name]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    CONTEXT.set_forkserver_preload(["torch", "megafp8.training.job"])
    faults = plan(args.faults, args.seed)
    for (kind, phase), count in sorted(Counter(fault[:2] for fault in faults).items()):
        print(f"{count:3} x {kind} during {phase}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        if different := differences(Path(folder), faults, STEPS_PER_FAULT * (len(faults) + 2)):
            sys.exit(f"The broken run differs in its {' and '.join(different)}.")
    print(f"After {len(faults)} faults, weights, moments, FP8 history and every loss are identical.")


if __name__ == "__main__":
    main()

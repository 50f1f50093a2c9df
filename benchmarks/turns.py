"""Run contestants in turns, each in its own processes, with the same threads and the same allocator settings."""

import ctypes
import gc
import logging
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist

# By default glibc maps large tensors afresh at every step, and page faults then take a third of a peer's time.
ALLOCATOR = dict(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(16 << 30), THP_MEM_ALLOC_ENABLE="1")
Step = Callable[[], float]


@dataclass(frozen=True)
class Contestant:
    make: Callable[[torch.device], Step]  # It is pickled, and called on every rank.
    imports: tuple[str, ...] = ()  # Their memory is not counted.
    ranks: int = 1
    checkout: Path | None = None  # Another built copy of this repository, from which it imports everything.


@dataclass
class Result:
    seconds: list[float] = field(default_factory=list)  # Of each round.
    peak_bytes: int = 0  # Of the largest rank: the process's above its imports, or on a GPU the allocator's.
    loss: float = 0.0

    def speed_over(self, other: "Result") -> list[float]:
        return [theirs / ours for ours, theirs in zip(self.seconds, other.seconds, strict=True)]


def spread(values: list[float], digits: int = 2) -> str:
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def take_turns(
    contestants: dict[str, Contestant], rounds: int, threads: int, tuned: bool = True, warmups: int = 2
) -> dict[str, Result]:
    """One step of each contestant a round. Without `tuned`, freed memory goes back to the system at once."""
    environment = dict(OMP_NUM_THREADS=str(threads), GLOO_SOCKET_IFNAME="lo", TORCHINDUCTOR_COMPILE_THREADS="1")
    environment |= ALLOCATOR if tuned else dict(MALLOC_MMAP_THRESHOLD_="65536")
    results = {name: Result() for name in contestants}
    with ExitStack() as stack:
        teams = {}
        for name, contestant in contestants.items():
            teams[name] = _start(contestant, warmups, environment, stack)
            for pipe in teams[name]:
                pipe.recv()
        for _ in range(rounds):
            for name, team in teams.items():
                for pipe in team:
                    pipe.send("step")
                seconds, peaks, losses = zip(*(pipe.recv() for pipe in team), strict=True)
                results[name].seconds.append(max(seconds))
                results[name].peak_bytes, results[name].loss = max(peaks), losses[0]
    return results


def _start(contestant: Contestant, warmups: int, environment: dict[str, str], stack: ExitStack) -> list[Connection]:
    context, folder = multiprocessing.get_context("spawn"), stack.enter_context(tempfile.TemporaryDirectory())
    pipes, before, search_path = [], dict(os.environ), list(sys.path)
    if contestant.checkout:
        sys.path.insert(0, str(contestant.checkout.resolve()))  # A spawned process starts with its parent's.
    for rank in range(contestant.ranks):
        os.environ.update(environment, RANK=str(rank), WORLD_SIZE=str(contestant.ranks))
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(contestant, warmups, folder, theirs))
        process.start()
        theirs.close()
        stack.callback(process.kill)
        stack.callback(process.join, 10)
        pipes.append(ours)
    for pipe in pipes:
        stack.callback(pipe.close)  # Which ends its rank.
    os.environ.clear()
    os.environ.update(before)
    sys.path[:] = search_path
    return pipes


def _serve(contestant: Contestant, warmups: int, folder: str, pipe: Connection) -> None:
    warnings.simplefilter("ignore")  # The peers have much to say about the libraries that they lack.
    logging.disable(logging.WARNING)
    rank, on_gpu = int(os.environ["RANK"]), torch.cuda.is_available()
    device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    backend = "nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=contestant.ranks)
    for module in contestant.imports:
        import_module(module)
    imports = resident("VmRSS")
    step = contestant.make(device)
    for _ in range(warmups):
        step()
    forget_peak()  # A compiler's scratch memory is not the step's.
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    pipe.send("ready")
    with suppress(EOFError):
        while pipe.recv():
            dist.barrier()
            start = time.perf_counter()
            loss = step()
            if on_gpu:
                torch.cuda.synchronize()
            seconds = time.perf_counter() - start
            pipe.send((seconds, torch.cuda.max_memory_allocated() if on_gpu else resident("VmHWM") - imports, loss))
    dist.destroy_process_group()


def resident(name: str) -> int:
    """Bytes of this process: `VmRSS` now, or `VmHWM` at their peak."""
    return 1024 * int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def forget_peak() -> None:
    gc.collect()
    with suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")

"""Join the job that torchrun started, and pick this rank's device."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from megafp8.config import ParallelConfig
from megafp8.errors import UserError
from megafp8.parallel.control import Control
from megafp8.parallel.environment import raise_file_limit, set_defaults

CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
DEFAULT_CONNECTIONS = 8


def restore_connections() -> str | None:
    """Undo a lowered number of the GPU's work queues, before CUDA reads it. Returns what the user should be told.

    Megatron's scripts set it to 1, so that a collective starts before the product issued after it. Here the streams'
    priorities see to that. And with one queue, a product would wait for every transfer issued before it, such as all
    the weights' gathers.
    """
    value = os.environ.get(CONNECTIONS, "").strip()
    if not value.isdecimal() or int(value) >= DEFAULT_CONNECTIONS:
        return None
    if torch.cuda.is_initialized():
        return f"{CONNECTIONS}={value} makes products wait for transfers. Unset it before CUDA starts"
    del os.environ[CONNECTIONS]
    return f"{CONNECTIONS}={value} was unset, since it would make products wait for transfers"


def pick_device(choice: str) -> torch.device:
    if choice == "cpu" or (choice == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError(f"--device cuda was asked for, but torch {torch.__version__} sees no GPU. Try --device cpu.")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


@contextmanager
def connected(config: ParallelConfig, device: torch.device) -> Iterator[Control]:
    """Connect to the other ranks, if there are any. A process group that the caller made is used and left open."""
    timeout = timedelta(minutes=config.distributed_timeout_minutes)
    size = int(os.environ.get("WORLD_SIZE", "1"))
    ours = size > 1 and not dist.is_initialized()
    raise_file_limit(int(os.environ.get("RANK", "0")), size)
    if ours or dist.is_initialized():
        set_defaults()
    if ours:
        store, rank, _ = next(dist.rendezvous("env://", timeout=timeout))
        backend = _backend(config.distributed_backend, device)
        store = _this_attempt(store, rank, size, timeout)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    if not dist.is_initialized() or dist.get_world_size() == 1:
        yield Control()
        return
    control = Control(dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo", timeout=timeout))
    control.any(False)  # It makes all of its connections now, while a rank that has died is still noticed soon.
    yield control
    if ours:  # Not after an error: peers may be gone, and NCCL would wait for them.
        control.any(False)  # Only as a barrier.
        dist.destroy_process_group()


def _backend(choice: str | None, device: torch.device) -> str:
    if device.type == "cpu" or choice == "gloo":
        return "gloo"
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    count = torch.cuda.device_count()
    if local_ranks > count:
        raise UserError(
            f"This node runs {local_ranks} ranks on {count} GPUs, and NCCL needs a GPU for each. "
            f"Use --nproc-per-node {count}, or --distributed-backend gloo to share them."
        )
    return "nccl"


def _this_attempt(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.Store:
    """A corner of the store that no earlier attempt has used.

    After a restart torchrun's store still holds the dead ranks' addresses. Its restart count cannot name the
    corner, since nodes count differently, so each rank asks under a fresh token and rank 0 answers it.
    """
    token = os.urandom(8).hex()
    if rank != 0:
        store.set(f"megafp8/asks/{rank}", token)
        corner = store.get(f"megafp8/answer/{token}").decode()
        store.add(f"megafp8/{corner}/arrived", 1)
        return dist.PrefixStore(f"megafp8/{corner}", store)
    deadline = time.monotonic() + timeout.total_seconds()
    answered: set[bytes] = set()
    while store.add(f"megafp8/{token}/arrived", 0) < size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError("Some ranks did not join before --distributed-timeout-minutes ran out.")
        for asker in set(store.multi_get([f"megafp8/asks/{other}" for other in range(1, size)])) - answered:
            store.set(f"megafp8/answer/{asker.decode()}", token)
            answered.add(asker)
        time.sleep(0.02)
    return dist.PrefixStore(f"megafp8/{token}", store)

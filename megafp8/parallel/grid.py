"""The grid of ranks: which groups a rank belongs to, and how all ranks agree on a decision."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from megafp8.config import ParallelConfig
from megafp8.errors import UserError
from megafp8.parallel.group import RECEIVE, SEND, SOLO, Group, Traffic

T = TypeVar("T")
RING_ELEMENTS = 1 << 18  # For each rank. A smaller collective might not connect the ring.


@dataclass(frozen=True)
class Control:
    """Small host-side messages among all ranks. They go over gloo, so they never wait for the device."""

    rank: int = 0
    size: int = 1
    handle: Any = None

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.handle is None:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.handle)
        return values

    def gather_on_first(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and nothing elsewhere."""
        if self.handle is None:
            return [value]
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        dist.gather_object(value, values or None, dst=0, group=self.handle)
        return values

    def from_first(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        values = [value]
        if self.handle is not None:
            dist.broadcast_object_list(values, src=0, group=self.handle)
        return values[0]

    def any(self, flag: bool) -> bool:
        if self.handle is None:
            return flag
        count = torch.tensor([int(flag)])
        dist.all_reduce(count, group=self.handle)
        return bool(count)

    @contextmanager
    def agreed(self) -> Iterator[None]:
        """If any rank meets a `UserError` in the block, all raise it at the end. The block holds no collective."""
        error = None
        try:
            yield
        except UserError as caught:
            error = caught
        if self.any(error is not None):
            own = None if error is None else (type(error), str(error))
            kind, message = next(found for found in self.gather(own) if found)  # The lowest rank's.
            raise kind(message) from error


@dataclass(frozen=True)
class Grid:
    """One rank's groups. Ranks count through TP first, then CP, DP and PP, as Megatron's do."""

    world: Group = SOLO
    tp: Group = SOLO
    cp: Group = SOLO
    dp: Group = SOLO
    pp: Group = SOLO
    sp: Group = SOLO  # `tp` under sequence parallelism, else a group of one.
    data: Group = SOLO  # DP and CP: the ranks that hold the same weights, and sum their gradients.
    stage: Group = SOLO  # TP, CP and DP: the ranks that hold the same layers.
    ends: Group = SOLO  # The first and last pipeline ranks, which both hold a tied embedding.
    kv: Group = SOLO  # The TP ranks that hold the same K and V head, when there are more ranks than heads.
    control: Control = Control()

    @classmethod
    def build(cls, config: ParallelConfig, kv_heads: int, rank: int, control: Control | None = None) -> "Grid":
        """Make `rank`'s groups. Every rank calls this together, except that without `control` it is a dry run.

        The ranks form an array `[pp, dp, cp, tp]`. Each kind of group is that array rearranged so that a row is one
        group. PyTorch needs every rank to create every group, in the same order, even those that it is no member of.
        """
        ranks = np.arange(config.world_size).reshape(config.pp, config.dp, config.cp, config.tp)
        pipelines = ranks.reshape(config.pp, -1).T
        partitions = {
            "world": ranks.reshape(1, -1),
            "tp": ranks.reshape(-1, config.tp),
            "cp": ranks.swapaxes(2, 3).reshape(-1, config.cp),
            "dp": np.moveaxis(ranks, 1, -1).reshape(-1, config.dp),
            "pp": pipelines,
            "data": ranks.transpose(0, 3, 1, 2).reshape(-1, config.dp * config.cp),
            "stage": ranks.reshape(config.pp, -1),
            "ends": pipelines[:, sorted({0, config.pp - 1})],
            "kv": ranks.reshape(-1, max(1, config.tp // kv_heads)),
        }
        connect = _connector(timedelta(minutes=config.distributed_timeout_minutes))
        traffic = Traffic()
        groups = {}
        for name, partition in partitions.items():
            for members in partition.tolist():
                handle = connect(tuple(members)) if control and len(members) > 1 else None
                if rank in members:
                    groups[name] = Group(name, members, rank, handle, traffic)
        sp = groups["tp"] if config.splits_tokens else SOLO
        return cls(**groups, sp=sp, control=control or Control())

    def connect(self, device: torch.device, exchanges_gradients: bool, overlaps_tp: bool) -> None:
        """Use every group once, on all ranks together.

        NCCL allocates its buffers at a collective's first use. In mid-step PyTorch's cache would hold the whole card.
        It also needs every rank of a group in the first call, which a pipeline transfer does not have.
        """
        if device.type != "cuda":
            return
        for group in self.world, self.tp, self.cp, self.pp, self.data, self.stage, self.ends, self.kv:
            x = torch.zeros(group.size * RING_ELEMENTS, device=device)
            summed = group.all_reduce(x).wait()
            shard = group.reduce_scatter(summed).wait()
            group.all_gather(shard).wait()
            in_pairs = (group is self.data and exchanges_gradients) or (group is self.tp and overlaps_tp)
            if group is self.cp or in_pairs:
                group.all_to_all(x).wait()
        if self.pp.size > 1:
            for step in 1, -1:
                sent, received = torch.zeros(2, RING_ELEMENTS, device=device)
                receiver = (self.pp.rank + step) % self.pp.size
                sender = (self.pp.rank - step) % self.pp.size
                self.pp.exchange([(SEND, receiver, sent), (RECEIVE, sender, received)]).wait()
        self.world.traffic.sent_bytes.clear()
        self.world.traffic.calls.clear()


def _connector(timeout: timedelta) -> Callable[[tuple[int, ...]], Any]:
    """Make process groups. Equal sets of ranks share one, since each costs device memory on NCCL."""
    made: dict[tuple[int, ...], Any] = {}

    def connect(ranks: tuple[int, ...]) -> Any:
        if ranks not in made:
            # At normal priority a GEMM that fills every multiprocessor may start first, and nothing would overlap.
            options = None
            if dist.get_backend() == "nccl":
                options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
                options._timeout = timeout  # Or PyTorch warns that the two differ.
            made[ranks] = dist.new_group(list(ranks), timeout, pg_options=options)  # The timeout is not inherited.
        return made[ranks]

    return connect

"""What every pipeline rank would hold, the margin for what is not a tensor, and the verdict."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from megafp8.arithmetic import ceil_div
from megafp8.config import Config, ParallelConfig
from megafp8.engine.memory import MemoryUse
from megafp8.hardware import Gpu
from megafp8.kernels.backends.discovery import WORKSPACE_BYTES
from megafp8.model.outline import bf16_linears, frozen_names
from megafp8.model.runtime import DTYPES
from megafp8.parallel.grid import Grid, Uses
from megafp8.parallel.rounds import MOST_AHEAD
from megafp8.planner.dry_run.step import DryRun, dry_run, microbatch_count

CONTEXT_BYTES = 1_200_000_000  # The driver's reserve, the CUDA context, and the libraries' code and handles.
COMMUNICATOR_BYTES = 500_000_000
MOST_MULTIPROCESSORS = 148  # A B200's. The other cards that the planner knows have 84 to 142.
FRAGMENTATION = 0.1  # Of what a step allocates and frees. Resident buffers are few and large, and waste next to none.


class Margin(NamedTuple):
    """Bytes allowed for what a dry run cannot see. These are allowances, not measurements."""

    context: int
    nccl: int
    kernels: int
    allocator: int


@dataclass(frozen=True)
class Plan:
    config: Config
    gpu: Gpu
    ranks: tuple[DryRun, ...]  # By pipeline rank, unless only some were planned.

    @property
    def largest_rank(self) -> DryRun:
        """The pipeline rank that uses most memory."""
        return max(self.ranks, key=lambda rank: rank.memory.peak_bytes)

    @property
    def needed_bytes(self) -> int:
        return max(needed_bytes(self.config, rank.memory) for rank in self.ranks)

    @property
    def host_bytes(self) -> list[int]:
        """What each pipeline rank's GPUs keep on their hosts, each. A save in the background copies the state there."""
        copies = self.config.checkpoint.async_save and bool(self.config.checkpoint.save)
        return [rank.memory.host_bytes + (rank.saved_bytes if copies else 0) for rank in self.ranks]

    @property
    def fits(self) -> bool:
        return self.needed_bytes <= self.gpu.memory_bytes


def make_plan(config: Config, gpu: Gpu, give_up: bool = False, only: Sequence[int] = ()) -> Plan:
    """Dry-run a settled configuration, on all pipeline ranks or `only` some. `give_up` stops at one that is over."""
    frozen_names(config)  # A mistake in --freeze is refused here as it is in a run.
    bf16_linears(config)
    microbatches = microbatch_count(config)
    ranks = []
    for rank in only or range(config.parallel.pp):
        ranks.append(dry_run(config, gpu, rank, microbatches))
        if give_up and needed_bytes(config, ranks[-1].memory) > gpu.memory_bytes:
            break
    return Plan(config, gpu, tuple(ranks))


def plan_with_cache_fitted(config: Config, gpu: Gpu, only: Sequence[int] = ()) -> Plan:
    """As `make_plan`. Unless the flags give a number, the plan's configuration caches as many layers as fit.

    Each rank that is over says how many layers it could keep, at its cache's mean bytes a layer. The least of those
    counts is planned again, until the plan fits or no rank that is over has a cache left to give up.
    """
    plan = make_plan(config, gpu, only=only)
    while not plan.fits and config.precision.fp8_weight_cache_layers is None:
        counts = []
        for rank in plan.ranks:
            excess = needed_bytes(config, rank.memory) - gpu.memory_bytes
            if excess > 0 and rank.cached_layers:
                dropped = math.ceil(excess * rank.cached_layers / rank.cache_bytes)
                counts.append(rank.cached_layers - dropped)
        if not counts:
            break
        plan = make_plan(config.replace(fp8_weight_cache_layers=max(0, min(counts))), gpu, only=only)
    return plan


def needed_bytes(config: Config, memory: MemoryUse) -> int:
    return memory.peak_bytes + sum(margin(config, memory))


def margin(config: Config, memory: MemoryUse) -> Margin:
    model, parallel = config.model, config.parallel
    heads = ceil_div(config.batch.micro_batch_size * model.num_attention_heads, parallel.tp * parallel.cp)
    # Flash attention's backward pass sums dQ in FP32, and forms dK and dV for every query head. To add in a fixed
    # order it gives each of the multiprocessors that share a head its own copy of dQ.
    copies = ceil_div(MOST_MULTIPROCESSORS, heads) if config.compute.deterministic_mode else 1
    scratch = (4 * copies + 2 * 2) * heads * config.data.seq_length * model.head_size
    # Its forward pass keeps 4 bytes beside each head's query and output, which are at least 4 a channel.
    log_sums = memory.activation_bytes // model.head_size
    compute, offloaded = config.compute, len(parallel.offloaded_layers(model.num_layers))
    if "core_attn" not in compute.recomputed and (
        compute.recompute_method == "block" or compute.recompute_granularity != "full"
    ):
        # They stay when the rest is offloaded. An interleaved pipeline has up to twice the model's depth in flight.
        log_sums += 4 * heads * config.data.seq_length * min(offloaded, model.num_layers) * min(parallel.pp, 2)
    # The GPU may not have finished with the rounds that the host has left behind. At most half of them are scatters,
    # which hold the stream twice, and a gather holds it once.
    unfinished = 0
    if parallel.overlaps_tp:
        stream = config.batch.micro_batch_size * config.data.seq_length // parallel.cp * model.hidden_size
        stream_bytes = stream * DTYPES[config.precision.dtype_name].itemsize
        unfinished = MOST_AHEAD * 3 * stream_bytes // 2
    return Margin(
        context=CONTEXT_BYTES,
        nccl=COMMUNICATOR_BYTES * _communicators(parallel, model.kv_heads, Uses.of(config)),
        kernels=WORKSPACE_BYTES + scratch + log_sums,
        allocator=round(FRAGMENTATION * (memory.peak_bytes - memory.resident_bytes)) + unfinished,
    )


@functools.lru_cache(maxsize=1024)
def _communicators(parallel: ParallelConfig, kv_heads: int, uses: Uses) -> int:
    """Rank 0's. No rank has more."""
    return Grid.build(parallel, kv_heads, rank=0).communicators(uses)

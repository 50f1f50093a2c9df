"""How long a rank takes to orthogonalise Muon's matrices.

A block's dry run cannot tell, since the matrices of all of a rank's blocks are dealt out together.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable

from megafp8.config import Config, ParallelConfig
from megafp8.config.muon import MuonConfig
from megafp8.hardware import Gpu
from megafp8.optim.muon.matrices import Task, deal
from megafp8.optim.muon.newton_schulz import NewtonSchulz, step_flops
from megafp8.parallel.group import BROADCAST, UNEVEN
from megafp8.planner.dry_run.meter import BANDWIDTH_SHARE, GEMM_SHARE, KERNEL_SECONDS
from megafp8.planner.links import wire_seconds

KINDS = UNEVEN, BROADCAST  # Of the collectives that are priced here. Nothing hides them.


def muon_seconds(matrices: Iterable[Task], config: Config, gpu: Gpu) -> float:
    by_ranks = defaultdict(list)
    for task in matrices:
        by_ranks[task.tp, task.of_experts].append(task)
    return sum(_seconds(tuple(tasks), config.muon, config.parallel, gpu) for tasks in by_ranks.values())


@functools.lru_cache(maxsize=1024)
def _seconds(tasks: tuple[Task, ...], muon: MuonConfig, parallel: ParallelConfig, gpu: Gpu) -> float:
    """A wave takes as long as its busiest owner, and then as long as the replicas need to tell each other."""
    tp, shards, copies = tasks[0].tp, parallel.shard_ranks, parallel.dp * parallel.cp
    tp_group, shards_group, replicas_group = "tp", "shards", "replicas"
    if tasks[0].of_experts:
        shards, copies = parallel.expert_shard_ranks, parallel.edp
        tp_group, shards_group, replicas_group = "etp", "expert_shards", "expert_replicas"
    replicas = copies // shards
    iteration = NewtonSchulz(muon)
    itemsize, total = iteration.dtype.itemsize, 0.0
    for wave in deal([task.shape for task in tasks], tp * copies, [task.batch for task in tasks]):
        loads = {tuple(tasks[index] for index in own) for own in wave.values()}
        total += max(_computing_seconds(load, iteration, gpu) for load in loads)
        most_bytes = itemsize * max(sum(task.size for task in load) for load in loads)
        for group, size in (shards_group, shards), (tp_group, tp):
            if size > 1:
                total += 2 * wire_seconds(group, UNEVEN, most_bytes * (size - 1) // size, 1, parallel, gpu)
        held = sum(tasks[index].size for own in wave.values() for index in own) // (tp * shards)
        if replicas > 1:
            total += wire_seconds(replicas_group, BROADCAST, itemsize * held, min(replicas, len(wave)), parallel, gpu)
        # The held elements come out of the gradients' buffer and go back, by way of copies that Adam's kernel needs.
        total += _moving_seconds(held * (2 * itemsize + 28), gpu)
    return total


def _computing_seconds(tasks: tuple[Task, ...], iteration: NewtonSchulz, gpu: Gpu) -> float:
    """Equal shapes are one batch. A step is three products, two of which first copy the term that they add to."""
    itemsize, steps = iteration.dtype.itemsize, len(iteration.polynomials)
    rate = 1e12 * (gpu.bf16_tflops if itemsize == 2 else gpu.fp32_tflops) * GEMM_SHARE
    total = 0.0
    for shape, alike in itertools.groupby(tasks, key=lambda task: task.shape):
        count = sum(task.batch for task in alike)
        copied_bytes = 2 * count * itemsize * (math.prod(shape) + min(shape) ** 2)
        total += steps * (count * step_flops(shape) / rate + _moving_seconds(copied_bytes, gpu) + 5 * KERNEL_SECONDS)
    return total


def _moving_seconds(moved_bytes: int, gpu: Gpu) -> float:
    return moved_bytes / (gpu.memory_gb_per_second * 1e9 * BANDWIDTH_SHARE)

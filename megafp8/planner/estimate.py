"""Estimate a step's time from its parts' counted work, the links between the ranks, and the pipeline's bubble."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from megafp8.config import Config, ParallelConfig
from megafp8.engine.memory import MemoryUse
from megafp8.fp8.state import cached_layers, fp8_layers
from megafp8.hardware import Gpu
from megafp8.model.outline import outline
from megafp8.pipeline.schedules import rank_order
from megafp8.planner.dry_run.meter import BANDWIDTH_SHARE, Work
from megafp8.planner.dry_run.step import ROUNDS, boundary_like, microbatch_count
from megafp8.planner.dry_run.waits import Route, exposed_seconds
from megafp8.planner.parts import NO_RECOMPUTATION, Part, Parts
from megafp8.planner.plan import needed_bytes

COLLECTIVE_SECONDS = 10e-6


@dataclass(frozen=True)
class Estimate:
    """Seconds of a step on the busiest rank, by what they are spent on."""

    compute: float
    traffic: float  # Of activations, as far as it is not hidden.
    bubble: float
    update: float  # Adam, and as much of the gradients' and weights' traffic as is not hidden.
    tokens: int  # In the step.
    rough_bytes: int  # Only to choose what is worth a dry run. It is never shown, and decides no verdict.

    @property
    def step_seconds(self) -> float:
        return self.compute + self.traffic + self.bubble + self.update

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.step_seconds


class _Cost(NamedTuple):
    """Of a part, a stage or a rank. Sums of these are costs too."""

    compute: float  # Seconds for each microbatch.
    traffic: float
    update: float  # Seconds for each step.
    exchange: float
    resident_bytes: float
    kept_bytes: float  # Between a microbatch's two passes.


def estimate(config: Config, parts: Parts) -> Estimate:
    parallel, count = config.parallel, microbatch_count(config)
    stages = _stages(config, parts, count)
    used = {id(part): part for stage in stages for part in stage}
    costs = {key: _cost(part, parallel, parts.gpu) for key, part in used.items()}
    send = _wire_seconds("pp", "send", boundary_like(config).nbytes, 1, parallel, parts.gpu)
    by_stage = [_sum([_Cost(0, 2 * send, 0, 0, 0, 0), *(costs[id(part)] for part in stage)]) for stage in stages]
    ranks = [_sum(by_stage[rank :: parallel.pp]) for rank in range(parallel.pp)]
    busiest, virtual = max(ranks, key=lambda rank: rank.compute + rank.traffic), len(stages) // parallel.pp
    turns = [rank.compute + rank.traffic for rank in ranks]
    # Gradients leave during a rank's last backward pass, and weights arrive during its first forward pass.
    update = max(rank.update + max(0.0, rank.exchange - turn) for rank, turn in zip(ranks, turns, strict=True))
    tokens = count * parallel.dp * config.batch.micro_batch_size * config.data.seq_length
    rough = max(_rough_bytes(config, rank, stages, by_stage, count) for rank in {0, 1 % parallel.pp, parallel.pp - 1})
    idle = bubble_seconds(turns, virtual, count)
    return Estimate(count * busiest.compute, count * busiest.traffic, idle, update, tokens, rough)


def bubble_seconds(turns: Sequence[float], virtual: int, microbatches: int) -> float:
    """How long the busiest rank idles, if each takes its turn's seconds for a microbatch's two passes."""
    longest = max(turns)
    while_full = (sum(turns) - longest) / virtual
    if_never_full = sum(turns) + (microbatches - 1) * longest / virtual - microbatches * longest
    return max(while_full, if_never_full)


def _stages(config: Config, parts: Parts, microbatches: int) -> list[list[Part]]:
    compute, in_fp8 = config.compute, fp8_layers(config)
    spares_some = compute.recompute_granularity == "full" and compute.recompute_method == "block"

    by_stage, ranks = config.parallel.stage_layers(config.model.num_layers), config.parallel.pp
    by_rank = [[layer for layers in by_stage[rank::ranks] for layer in layers] for rank in range(ranks)]
    cached = {layer for own in by_rank for layer in cached_layers(config, own)}
    alike = [0] * config.model.num_layers  # For each block, the one whose dry run stands for it.
    if config.user_code.block:
        alike = outline(config.model, config.user_code).first_alike

    @functools.cache
    def block(fp8: bool, caches: bool, spared: bool, like: int) -> Part:
        changes: dict[str, Any] = dict(fp8_weight_cache=caches)
        if not fp8:
            changes.update(fp8_format=None, fp8_activations=config.precision.saves_fp8)
        if spared:
            changes.update(NO_RECOMPUTATION)
        return parts.of(config.replace(**changes), "block", microbatches, like)

    recomputed = compute.recompute_num_layers if spares_some else config.model.num_layers
    stages = [
        [block(layer in in_fp8, layer in cached, at >= recomputed, alike[layer]) for at, layer in enumerate(layers)]
        for layers in by_stage
    ]
    head = parts.of(config, "head", microbatches)
    if config.model.tied and config.parallel.pp == 1:  # Its matrix is the embedding's.
        head = Part(head.forward, head.backward, MemoryUse(), head.once - head.once)
    stages[0].insert(0, parts.of(config, "embedding", microbatches))
    stages[-1].append(head)
    return stages


def exposed_traffic(part: Part, parallel: ParallelConfig, gpu: Gpu) -> float:
    """The seconds of a microbatch's two passes in which the device waits for activations and their gradients."""

    @functools.cache
    def on_wire(route: Route, sent_bytes: int) -> float:
        return _wire_seconds(*route, sent_bytes, 1, parallel, gpu)

    return exposed_seconds(part.forward.events, on_wire) + exposed_seconds(part.backward.events, on_wire)


def _cost(part: Part, parallel: ParallelConfig, gpu: Gpu) -> _Cost:
    def on_wires(work: Work) -> float:
        # The part's own pipeline and the step's one small sum are not the layout's.
        routes = [route for route in work.collectives if route[0] not in ("pp", "world")]
        return sum(_wire_seconds(*key, work.sent_bytes[key], work.collectives[key], parallel, gpu) for key in routes)

    forward, backward = part.forward.work, part.backward.work
    return _Cost(
        compute=forward.seconds + backward.seconds,
        traffic=exposed_traffic(part, parallel, gpu),
        update=max(0.0, part.once.device_seconds),
        exchange=on_wires(part.once),
        resident_bytes=part.state.resident_bytes,
        kept_bytes=part.forward.kept_bytes,
    )


def _wire_seconds(group: str, kind: str, sent_bytes: int, calls: int, parallel: ParallelConfig, gpu: Gpu) -> float:
    """A group's ranks lie `stride` apart within a run of `span` neighbours, in the order that `Grid` gives them."""
    tp, stage, world = parallel.tp, parallel.world_size // parallel.pp, parallel.world_size
    places = {"tp": (1, tp), "kv": (1, tp), "cp": (tp, tp * parallel.cp), "data": (tp, stage), "stage": (1, stage)}
    stride, span = places.get(group, (stage, world))
    if span == stride:
        return 0.0
    rate = gpu.link_gb_per_second
    if world > gpu.per_node and gpu.per_node % span:
        # A ring leaves each node once, so it may use the network shares of all its ranks there.
        sharers = 1 if kind in ("all_to_all", "send") else max(1, gpu.per_node // stride)
        rate = min(rate, sharers * gpu.network_gb_per_second)
    return calls * COLLECTIVE_SECONDS + sent_bytes / (rate * 1e9 * BANDWIDTH_SHARE)


def _rough_bytes(config: Config, rank: int, stages: list[list[Part]], costs: list[_Cost], microbatches: int) -> int:
    ranks = config.parallel.pp
    order = _order(rank, ranks, len(stages) // ranks, min(microbatches, ROUNDS * ranks))
    kept = round(max(itertools.accumulate(sign * costs[stage].kept_bytes for stage, sign in order)))
    own = [part for stage in stages[rank::ranks] for part in stage]
    resident = round(sum(cost.resident_bytes for cost in costs[rank::ranks]))
    passing = kept + max(part.backward.rise_bytes for part in own)
    exchanging = max(part.state.peak_bytes - part.state.resident_bytes for part in own)
    return needed_bytes(config, MemoryUse(resident + max(passing, exchanging), resident, 0, 0, kept))


@functools.lru_cache(maxsize=256)
def _order(rank: int, ranks: int, virtual: int, microbatches: int) -> list[tuple[int, int]]:
    return [
        (action.stage, -1 if action.backward else 1) for action in rank_order(rank, ranks, virtual, microbatches, True)
    ]


def _sum(costs: Iterable[_Cost]) -> _Cost:
    return _Cost(*map(sum, zip(*costs, strict=True)))

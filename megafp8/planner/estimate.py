"""Estimate a step's time from its parts' counted work, the links between the ranks, and the pipeline's bubble."""

import functools
import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from megafp8.config import Config, ParallelConfig
from megafp8.engine.memory import MemoryUse
from megafp8.fp8.state import cached_layers, fp8_layers
from megafp8.hardware import Gpu
from megafp8.model.block import block_specs
from megafp8.model.linear_names import fp8_linears
from megafp8.model.outline import bf16_linears, frozen_names, outline
from megafp8.model.twin import reference_config
from megafp8.parallel.copies import HOST_READ
from megafp8.parallel.host import TO_CARD, TO_HOST
from megafp8.pipeline.schedules import rank_order
from megafp8.planner.dry_run.repeats import Effect
from megafp8.planner.dry_run.step import ROUNDS, boundary_like, microbatch_count
from megafp8.planner.dry_run.waits import Route, exposed_seconds
from megafp8.planner.links import busiest_link_seconds, is_outward, is_streamed, wire_seconds
from megafp8.planner.muon import KINDS as OF_MUON
from megafp8.planner.muon import muon_seconds
from megafp8.planner.parts import NO_RECOMPUTATION, Part, Parts
from megafp8.planner.plan import needed_bytes

Patterns = tuple[str, ...]


@dataclass(frozen=True)
class Estimate:
    """Seconds of a step on the busiest rank, by what they are spent on."""

    compute: float
    traffic: float  # Of activations and of whatever is streamed, as far as it is not hidden.
    bubble: float
    update: float  # The optimizer with its copies, and as much of the gradients' and weights' traffic as is not hidden.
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

    compute: float = 0  # Seconds for each microbatch.
    traffic: float = 0
    update: float = 0  # Seconds for each step.
    exchange: float = 0  # Of the gradients and the weights, among the data-parallel ranks.
    resident_bytes: float = 0
    kept_bytes: float = 0  # Between a microbatch's two passes.


def estimate(config: Config, parts: Parts) -> Estimate:
    parallel, count = config.parallel, microbatch_count(config)
    stages = _stages(config, parts, count)
    used = {id(part): part for stage in stages for part in stage}
    costs = {key: _cost(part, parallel, parts.gpu) for key, part in used.items()}
    send = wire_seconds("pp", "send", boundary_like(config).nbytes, 1, parallel, parts.gpu)
    by_stage = []
    for stage in stages:
        ends = 2 * send + (_ends_seconds(stage, parallel, parts.gpu) if parallel.streams else 0.0)
        by_stage.append(_sum([_Cost(traffic=ends), *(costs[id(part)] for part in stage)]))
    ranks = [_sum(by_stage[rank :: parallel.pp]) for rank in range(parallel.pp)]
    busiest, virtual = max(ranks, key=lambda rank: rank.compute + rank.traffic), len(stages) // parallel.pp
    turns = [rank.compute + rank.traffic for rank in ranks]
    for rank, cost in enumerate(ranks):
        matrices = [each for stage in stages[rank :: parallel.pp] for part in stage for each in part.muon_matrices]
        ranks[rank] = cost._replace(update=cost.update + muon_seconds(matrices, config, parts.gpu))
    # Gradients leave during a rank's last backward pass, and weights arrive during its first forward pass.
    update = max(rank.update + max(0.0, rank.exchange - turn) for rank, turn in zip(ranks, turns, strict=True))
    tokens = count * parallel.dp * config.batch.micro_batch_size * config.data.seq_length
    rough = max(_rough_bytes(config, rank, stages, by_stage, count) for rank in {0, 1 % parallel.pp, parallel.pp - 1})
    idle = bubble_seconds(turns, virtual, count)
    compute = count * busiest.compute + _audit_seconds(config, parts)
    return Estimate(compute, count * busiest.traffic, idle, update, tokens, rough)


def _audit_seconds(config: Config, parts: Parts) -> float:
    """A step's share of an audit, in which one microbatch passes through all stages in turn, without FP8."""
    if not (interval := config.precision.audit_interval):
        return 0.0
    passed = [part for stage in _stages(reference_config(config), parts, microbatches=1) for part in stage]
    whole = _sum(_cost(part, config.parallel, parts.gpu) for part in passed)
    return (whole.compute + whole.traffic) / interval


def bubble_seconds(turns: Sequence[float], virtual: int, microbatches: int) -> float:
    """How long the busiest rank idles, if each takes its turn's seconds for a microbatch's two passes."""
    longest = max(turns)
    while_full = (sum(turns) - longest) / virtual
    if_never_full = sum(turns) + (microbatches - 1) * longest / virtual - microbatches * longest
    return max(while_full, if_never_full)


def _stages(config: Config, parts: Parts, microbatches: int) -> list[list[Part]]:
    compute, parallel, in_fp8 = config.compute, config.parallel, fp8_layers(config)
    offloaded = parallel.offloaded_layers(config.model.num_layers)
    spares_some = compute.recompute_granularity == "full" and compute.recompute_method == "block"

    by_stage, ranks = config.parallel.stage_layers(config.model.num_layers), config.parallel.pp
    by_rank = [[layer for layers in by_stage[rank::ranks] for layer in layers] for rank in range(ranks)]
    casting = _blocks_that_cast(config)
    cached = {layer for own in by_rank for layer in cached_layers(config, [each for each in own if each in casting])}
    alike = _first_alike(config)
    freezes, in_bf16 = (_patterns_by_block(names(config), config) for names in (frozen_names, bf16_linears))

    @functools.cache
    def block(
        fp8: bool, caches: bool, spared: bool, offloads: bool, freeze: Patterns, bf16: Patterns, like: int
    ) -> Part:
        changes: dict[str, Any] = dict(fp8_weight_cache=caches, freeze=freeze, bf16_layers=bf16)
        if not fp8:
            changes.update(fp8_format=None, fp8_activations=config.precision.saves_fp8)
        if spared:
            changes.update(NO_RECOMPUTATION)
        if parallel.cpu_offloading_num_layers > 0 and not offloads:
            others = tuple(sorted(parallel.offloaded - {"activations"}))
            changes.update(offload=others, cpu_offloading_num_layers=0, fine_grained_activation_offloading=False)
        return parts.of(config.replace(**changes), "block", microbatches, like)

    recomputed = compute.recompute_num_layers if spares_some else config.model.num_layers
    stages = [
        [
            block(
                layer in in_fp8,
                layer in cached,
                at >= recomputed,
                layer in offloaded,
                freezes[layer],
                in_bf16[layer],
                alike[layer],
            )
            for at, layer in enumerate(layers)
        ]
        for layers in by_stage
    ]
    head = parts.of(config, "head", microbatches)
    if config.model.tied and config.parallel.pp == 1:  # Its matrix is the embedding's.
        head = replace(head, state=MemoryUse(), once=head.once - head.once)
    stages[0].insert(0, parts.of(config, "embedding", microbatches))
    stages[-1].append(head)
    return stages


def _first_alike(config: Config) -> list[int]:
    """For each block, the one whose dry run stands for it."""
    model = config.model
    built = outline(model, config.user_code).first_alike if config.user_code.block else [0] * model.num_layers
    kinds = list(zip(built, model.windows, model.rotary_layers, model.expert_layers, strict=True))
    return [kinds.index(kind) for kind in kinds]


def _blocks_that_cast(config: Config) -> Collection[int]:
    """Those with any product in FP8."""
    if not (config.precision.bf16_layers or config.user_code.block):
        return fp8_layers(config)
    return {block for block in fp8_layers(config) if fp8_linears(block, block_specs(block, config), config)}


def _patterns_by_block(names: Sequence[str], config: Config) -> list[Patterns]:
    """For each block, patterns that match the same tensors or layers in a model of that block alone."""
    found: list[Patterns] = [()] * config.model.num_layers
    for name in names:
        if name.startswith("layers."):
            _, block, within = name.split(".", 2)
            found[int(block)] += (f"^{re.escape(f'layers.0.{within}')}$",)
    return found


def exposed_traffic(part: Part, parallel: ParallelConfig, gpu: Gpu) -> float:
    """The seconds of a microbatch's two passes in which the device waits for transfers, among other such parts.

    It waits for activations and their gradients where the dry run did. What is streamed travels while the neighbours
    compute, so that shows only where a link is busy for longer than the whole pass takes.
    """

    @functools.cache
    def on_wire(route: Route, sent_bytes: int) -> float:
        return wire_seconds(*route, sent_bytes, 1, parallel, gpu)

    total = 0.0
    for effect in part.forward, part.backward:
        stalls = exposed_seconds([event for event in effect.events if not is_streamed(event.route)], on_wire)
        if any(event.route == HOST_READ for event in effect.events):  # Then the stalls include those for the host.
            stalls = max(0.0, stalls - (effect.work.seconds - effect.work.device_seconds))
        total += max(stalls, _streaming_seconds(effect, parallel, gpu) - effect.work.seconds)
    return total


def _streaming_seconds(effect: Effect, parallel: ParallelConfig, gpu: Gpu) -> float:
    return busiest_link_seconds(effect.work, filter(is_streamed, effect.work.collectives), parallel, gpu)


def _ends_seconds(stage: Sequence[Part], parallel: ParallelConfig, gpu: Gpu) -> float:
    """Nothing hides the fetches that open a pass through a stage, or the transfers that close it."""

    def seconds(effect: Effect, outward: bool) -> float:
        routes = [route for route in effect.work.collectives if is_streamed(route) and is_outward(route) == outward]
        return sum(wire_seconds(*key, effect.work.sent_bytes[key], 1, parallel, gpu) for key in routes)

    first, last = stage[0], stage[-1]
    opening = seconds(first.forward, outward=False) + seconds(last.backward, outward=False)
    return opening + seconds(last.forward, outward=True) + seconds(first.backward, outward=True)


def _cost(part: Part, parallel: ParallelConfig, gpu: Gpu) -> _Cost:
    once = part.once
    copies = [route for route in once.collectives if route[0] in (TO_CARD, TO_HOST)]
    # The part's own pipeline and the step's one small sum are not the layout's.
    exchanges = [route for route in once.collectives if route[0] not in ("pp", "world") and route not in copies]
    exchanges = [route for route in exchanges if route[1] not in OF_MUON]
    return _Cost(
        compute=part.forward.work.seconds + part.backward.work.seconds,
        traffic=exposed_traffic(part, parallel, gpu),
        update=max(0.0, once.device_seconds, busiest_link_seconds(once, copies, parallel, gpu)),
        exchange=sum(
            wire_seconds(*key, once.sent_bytes[key], once.collectives[key], parallel, gpu) for key in exchanges
        ),
        resident_bytes=part.state.resident_bytes,
        kept_bytes=part.forward.kept_bytes,
    )


def _rough_bytes(config: Config, rank: int, stages: list[list[Part]], costs: list[_Cost], microbatches: int) -> int:
    ranks = config.parallel.pp
    order = _order(rank, ranks, len(stages) // ranks, min(microbatches, ROUNDS * ranks))
    kept = round(max(itertools.accumulate(sign * costs[stage].kept_bytes for stage, sign in order)))
    own = [part for stage in stages[rank::ranks] for part in stage]
    resident = round(sum(cost.resident_bytes for cost in costs[rank::ranks]))
    rise, neighbours = max(map(_rise_bytes, stages[rank::ranks])), max(part.neighbour_bytes for part in own)
    compute, together = config.compute, 1  # Blocks that are fetched at once, since they are recomputed as one.
    if config.parallel.streams and compute.recompute_granularity == "full" and compute.recompute_method != "block":
        together = min(compute.recompute_num_layers, len(own))
    passing = kept + together * (rise + neighbours)
    exchanging = max(part.state.peak_bytes - part.state.resident_bytes for part in own)
    return needed_bytes(config, MemoryUse(resident + max(passing, exchanging), resident, 0, 0, kept))


def _rise_bytes(stage: Sequence[Part]) -> int:
    """Of a backward pass. A part's comes after the later parts have let go of what they kept."""
    rise = freed = 0
    for part in reversed(stage):
        rise = max(rise, part.backward.rise_bytes - freed)
        freed += part.forward.kept_bytes
    return rise


@functools.lru_cache(maxsize=256)
def _order(rank: int, ranks: int, virtual: int, microbatches: int) -> list[tuple[int, int]]:
    return [
        (action.stage, -1 if action.backward else 1) for action in rank_order(rank, ranks, virtual, microbatches, True)
    ]


def _sum(costs: Iterable[_Cost]) -> _Cost:
    return _Cost(*map(sum, zip(*costs, strict=True)))

"""The fewest and cheapest changes that make a run fit."""

from collections.abc import Iterator, Sequence

from megafp8.config import Config
from megafp8.config.batches import BatchSchedule
from megafp8.planner.estimate import estimate
from megafp8.planner.parts import Parts
from megafp8.planner.plan import make_plan
from megafp8.planner.search.choices import (
    BF16_GRADIENTS,
    FP8_MOMENTS,
    RECOMPUTATIONS,
    Changes,
    Option,
    applied,
    divisors,
    layouts,
)

Lever = list[Changes]  # The settings of one thing that saves memory, from the one that saves the least.

MOST_GPUS = 16384
ATTEMPTS = 4


def advice(config: Config, parts: Parts) -> list[Option]:
    """Up to three ways, fastest first: keep the numbers, narrow the storage, or change the layout.

    If none works on these GPUs, the one way on the fewest more, by doubling, that do.
    """
    exact, narrow = _exact_levers(config), _storage_levers(config)
    recomputation, rest = exact[0], exact[1:]
    others = [layout for layout in layouts(config, parts.gpu) if not _is_current(layout, config)]
    ways = [
        _cheapest(config, [{}], exact, parts),
        _cheapest(config, [{}], [recomputation, *narrow, *rest], parts),
        _cheapest(config, others, exact, parts),
    ]
    if not any(ways):
        ways = [next(filter(None, _last_resorts(config, [recomputation, *narrow, *rest], parts)), None)]
    distinct = {way.plan.config: way for way in ways if way}
    return sorted(distinct.values(), key=lambda way: -way.estimate.tokens_per_second)


def _last_resorts(config: Config, levers: Sequence[Lever], parts: Parts) -> Iterator[Option | None]:
    ranks = config.parallel.world_size
    while ranks <= MOST_GPUS:
        larger = layouts(config.replace(world_size=ranks), parts.gpu)
        yield _cheapest(config, [layout | dict(world_size=ranks) for layout in larger], levers, parts)
        ranks *= 2


def _exact_levers(config: Config) -> list[Lever]:
    """Those that change nothing but rounding, from the dearest."""
    sizes = divisors(config.batch.micro_batch_size)[-2::-1]
    return [
        RECOMPUTATIONS,
        [dict(micro_batch_size=size) for size in sizes],
        [dict(fp8_weight_cache=False)],
        [dict(fp8_param_gather=True)] if config.precision.fp8_format else [],
        [dict(sequence_parallel=True)],
        [dict(use_distributed_optimizer=True)],
    ]


def _storage_levers(config: Config) -> list[Lever]:
    """From the one that most changes the numbers."""
    halves = FP8_MOMENTS | dict(exp_avg_dtype="bf16", exp_avg_sq_dtype="bf16")
    wide = config.precision.dtype_name == "fp32"
    gradients = [] if config.precision.fp16 else [BF16_GRADIENTS | dict(bf16=True)]
    return [[dict(fp8_activations=True)], [halves, FP8_MOMENTS], [dict(bf16=True)] * wide + gradients]


def _is_current(layout: Changes, config: Config) -> bool:
    parallel = config.parallel
    return (layout["tensor_model_parallel_size"], layout["pipeline_model_parallel_size"]) == (parallel.tp, parallel.pp)


def _cheapest(config: Config, starts: Sequence[Changes], levers: Sequence[Lever], parts: Parts) -> Option | None:
    """The fastest of the `starts`, once each is made to fit. If its dry run disagrees, try again with less room."""
    room = parts.gpu.memory_bytes
    for _ in range(ATTEMPTS):
        found = [changes for start in starts if (changes := _relaxed(config, start, levers, parts, room)) is not None]
        timed = [
            (estimate(changed, parts), changes, changed) for changes in found if (changed := applied(config, changes))
        ]
        if not timed:
            break
        timing, changes, changed = max(timed, key=lambda entry: entry[0].tokens_per_second)
        if (plan := make_plan(changed, parts.gpu, give_up=True)).fits:
            return Option(changes, plan, timing)
        room = min(timing.rough_bytes - 1, room - (plan.needed_bytes - timing.rough_bytes))
    return None


def _relaxed(config: Config, start: Changes, levers: Sequence[Lever], parts: Parts, room: int) -> Changes | None:
    """Pull every lever all the way, then let each back in turn as far as `room` allows."""

    def merged(settings: Sequence[Changes]) -> Changes:
        changes = start | {name: value for setting in settings for name, value in setting.items()}
        if not config.batch.global_batch_size and (start or "micro_batch_size" in changes):
            changes["global_batch_size"] = BatchSchedule.of(config).final_size  # Or it would change with them.
        return changes

    def fits(settings: Sequence[Changes]) -> bool:
        changed = applied(config, merged(settings))
        return bool(changed and estimate(changed, parts).rough_bytes <= room)

    pulled = [lever[-1] if lever else {} for lever in levers]
    if not applied(config, merged(pulled)):  # Sequence parallelism, for one, does not suit every length.
        smallest = [setting if "micro_batch_size" in setting else {} for setting in pulled]
        pulled = [setting if applied(config, merged([*smallest, setting])) else {} for setting in pulled]
    if not fits(pulled):
        return None
    for index, lever in enumerate(levers):
        milder = (setting for setting in [{}, *lever[:-1]] if fits([*pulled[:index], setting, *pulled[index + 1 :]]))
        pulled[index] = next(milder, pulled[index])
    return merged(pulled)

"""The fewest and cheapest changes that make a run fit.

A lever is one thing that saves memory, such as recomputation, with its settings listed from the one that saves least.
The search pulls every lever all the way. If the run then fits, it lets each lever back as far as memory allows, the one
that costs most first, so that the cheap ones do the saving. All of that uses estimates. Only the winner gets a dry run.
"""

from collections.abc import Sequence

from megafp8.config import Config
from megafp8.config.batches import BatchSchedule
from megafp8.planner.estimate import estimate
from megafp8.planner.parts import Parts
from megafp8.planner.plan import make_plan
from megafp8.planner.search.choices import (
    BF16_GRADIENTS,
    FP8_MOMENTS,
    FULL_RECOMPUTATION,
    OFFLOADS,
    SHARDINGS,
    Candidate,
    Changes,
    Lever,
    Option,
    applied,
    divisors,
    layouts,
    recomputations,
)

MOST_GPUS = 16384
ATTEMPTS = 4


def advice(config: Config, parts: Parts) -> list[Option]:
    """Up to three ways, fastest first: keep the numbers, store in fewer bits, or change the layout.

    If none works, sharding and offloading join the first two. After those comes the one way that needs neither, on
    the fewest more GPUs, by doubling.
    """
    exact = _exact_levers(config)
    recomputation, *cheaper = exact
    with_storage = [recomputation, *_storage_levers(config), *cheaper]
    same_layout: list[Changes] = [{}]
    other_layouts = [layout for layout in layouts(config, parts.gpu) if not _is_current(layout, config)]
    ways = [
        _cheapest(config, same_layout, exact, parts),
        _cheapest(config, same_layout, with_storage, parts),
        _cheapest(config, other_layouts, exact, parts),
    ]
    if not any(ways):
        ways = [_cheapest(config, same_layout, _with_streaming(config, each), parts) for each in (exact, with_storage)]
        ways.append(_last_resort(config, with_storage, parts))
    distinct = {way.plan.config: way for way in ways if way}
    return sorted(
        distinct.values(), key=lambda way: (way.plan.config.parallel.world_size, -way.estimate.tokens_per_second)
    )


def _last_resort(config: Config, levers: Sequence[Lever], parts: Parts) -> Option | None:
    """Any layout with any of the levers, on these GPUs, then on twice as many, and so on."""
    ranks = config.parallel.world_size
    while ranks <= MOST_GPUS:
        starts = [layout | dict(world_size=ranks) for layout in layouts(config.replace(world_size=ranks), parts.gpu)]
        if way := _cheapest(config, starts, levers, parts):
            return way
        ranks *= 2
    return None


def _exact_levers(config: Config) -> list[Lever]:
    """Those that change nothing but rounding, from the one that costs most speed."""
    smaller_sizes = divisors(config.batch.micro_batch_size)[:-1]
    return [
        recomputations(config),
        [dict(micro_batch_size=size) for size in reversed(smaller_sizes)],
        [dict(fp8_weight_cache=False)],
        [dict(fp8_param_gather=True)] if config.precision.fp8_format else [],
        [dict(sequence_parallel=True)],
        [dict(use_distributed_optimizer=True)],
    ]


def _with_streaming(config: Config, levers: Sequence[Lever]) -> list[Lever]:
    """The micro-batch costs most here, since only its tokens hide what is streamed."""
    parallel = config.parallel
    sharding = SHARDINGS if parallel.has_copies and not parallel.shards_weights else []
    offloads = [each for each in OFFLOADS if parallel.offloaded < set(each["offload"])]
    # Recomputation is the cheaper way to save activations, so they are offloaded only once it saves all that it can.
    offloads = [each | FULL_RECOMPUTATION if "activations" in each["offload"] else each for each in offloads]
    micro_batch = [lever for lever in levers if lever and "micro_batch_size" in lever[0]]
    return [*micro_batch, offloads, sharding, *(lever for lever in levers if lever not in micro_batch)]


def _storage_levers(config: Config) -> list[Lever]:
    """From the one that most changes the numbers."""
    activations: Lever = [dict(fp8_activations=True)]
    bf16_moments = FP8_MOMENTS | dict(exp_avg_dtype="bf16", exp_avg_sq_dtype="bf16")
    moments: Lever = [bf16_moments, FP8_MOMENTS]
    bf16: Lever = []
    if config.precision.dtype_name == "fp32":
        bf16.append(dict(bf16=True))
    if not config.precision.fp16:
        bf16.append(BF16_GRADIENTS | dict(bf16=True))
    return [activations, moments, bf16]


def _is_current(layout: Changes, config: Config) -> bool:
    now, then = config.parallel, config.replace(**layout).parallel
    has_same_experts = not now.has_experts or (now.ep, now.etp) == (then.ep, then.etp)
    return (now.tp, now.pp) == (then.tp, then.pp) and has_same_experts


def _cheapest(config: Config, starts: Sequence[Changes], levers: Sequence[Lever], parts: Parts) -> Option | None:
    """The fastest of the `starts`, once each is made to fit. If its dry run disagrees, try again with less room."""
    room = parts.gpu.memory_bytes
    for _ in range(ATTEMPTS):
        candidates = []
        for start in starts:
            changes = _relaxed(config, start, levers, parts, room)
            if changes is not None and (changed := applied(config, changes)):
                candidates.append(Candidate(changes, changed, estimate(changed, parts)))
        if not candidates:
            break
        best = max(candidates, key=lambda candidate: candidate.estimate.tokens_per_second)
        plan = make_plan(best.config, parts.gpu, give_up=True)
        if plan.fits:
            return Option(best.changes, plan, best.estimate)
        # The estimate was too low. Allow for its error, and in any case rule this candidate out.
        error = plan.needed_bytes - best.estimate.rough_bytes
        room = min(room - error, best.estimate.rough_bytes - 1)
    return None


def _relaxed(config: Config, start: Changes, levers: Sequence[Lever], parts: Parts, room: int) -> Changes | None:
    """Pull every lever all the way, then let each back in turn as far as `room` allows."""

    def merged(settings: Sequence[Changes]) -> Changes:
        changes = dict(start)
        for setting in reversed(settings):  # Where two levers set one flag, the costlier decides.
            changes |= setting
        if not config.batch.global_batch_size and (start or "micro_batch_size" in changes):
            changes["global_batch_size"] = BatchSchedule.of(config).final_size  # Or it would change with them.
        return changes

    def fits(settings: Sequence[Changes]) -> bool:
        changed = applied(config, merged(settings))
        return bool(changed and estimate(changed, parts).rough_bytes <= room)

    pulled = [lever[-1] if lever else {} for lever in levers]
    if not applied(config, merged(pulled)):
        # Sequence parallelism, for one, does not suit every length. Keep what training takes at the least micro-batch.
        smallest = [setting if "micro_batch_size" in setting else {} for setting in pulled]
        pulled = [setting if applied(config, merged([*smallest, setting])) else {} for setting in pulled]
    if not fits(pulled):
        return None
    for index, lever in enumerate(levers):
        for milder in [{}, *lever[:-1]]:  # From not using the lever at all.
            trial = pulled.copy()
            trial[index] = milder
            if fits(trial):
                pulled = trial
                break
    return merged(pulled)

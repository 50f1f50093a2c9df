"""Flags that would make a run faster on the GPUs that it has, and whether FP8 pays in it at all."""

from collections.abc import Sequence
from typing import NamedTuple

from megafp8.config import Config
from megafp8.hardware import Gpu
from megafp8.parallel.grid import Uses
from megafp8.planner.dry_run.step import grouped_sources, has_fp8_gemm
from megafp8.planner.estimate import estimate
from megafp8.planner.parts import NO_RECOMPUTATION, Parts
from megafp8.planner.plan import Plan, plan_with_cache_fitted
from megafp8.planner.search.choices import (
    Changes,
    Lever,
    Option,
    applied,
    changes_balancing,
    recomputations,
    usual_fp8_format,
)

LEAST_GAIN = 1.01  # A flag that gains less is not worth the mention.


class Faster(NamedTuple):
    option: Option
    changes_numbers: bool  # By another precision, recipe or balancing, and not only by where values are rounded.


def faster_ways(config: Config, plan: Plan, parts: Parts) -> list[Faster]:
    """The best that changes only rounding, and then the best with FP8 or delayed scaling.

    `plan` is that of `config`, with its weight cache fitted, and it fits.
    """
    exact = _exact_levers(config, parts.gpu.per_node)
    lever_sets = [exact]
    if recipes := _recipes(config, parts):
        lever_sets.append([recipes, *exact])
    ways = []
    speed = estimate(plan.config, parts).tokens_per_second
    for levers in lever_sets:
        option = _fastest(config, plan, levers, parts)
        if option and option.estimate.tokens_per_second >= LEAST_GAIN * speed:
            ways.append(Faster(option, _changes_numbers(config, option.changes)))
            speed = option.estimate.tokens_per_second
    return ways


def _changes_numbers(config: Config, changes: Changes) -> bool:
    return "fp8_format" in changes or "fp8_recipe" in changes or changes_balancing(config, changes)


def fp8_warning(config: Config, parts: Parts) -> str | None:
    """A sentence, if the same run is estimated to be faster without FP8 products."""
    precision = config.precision
    if not precision.fp8_format or not has_fp8_gemm(config, parts.gpu):
        return None
    with_fp8 = estimate(config, parts).tokens_per_second
    without = estimate(config.replace(fp8_format=None, fp8_activations=precision.saves_fp8), parts).tokens_per_second
    if with_fp8 >= without:
        return None
    if precision.recipe == "blockwise" and not parts.gpu.block_scales:
        cause = f"The {parts.gpu.name} decodes blockwise operands to BF16. Use --fp8-recipe tensorwise"
    elif _recipe_forces_a_loop(config, parts.gpu):
        cause = "Its experts are multiplied one at a time. Use --fp8-format e4m3 with per-tensor scaling"
    else:
        cause = "Its GEMMs are too small to pay for the casts. Use a larger micro-batch or less TP"
    return (
        f"FP8 is estimated to be slower than {precision.dtype_name.upper()} here, at {with_fp8:,.0f} tokens/s against "
        f"{without:,.0f}. {cause}, or give --fp8-activations in place of --fp8-format."
    )


def _recipe_forces_a_loop(config: Config, gpu: Gpu) -> bool:
    """Whether it alone keeps the experts' products from running in one launch."""
    precision = config.precision
    could_group = config.model.num_experts and "grouped_rows_fp8" in grouped_sources(config, gpu)
    return bool(could_group) and (precision.fp8_format == "hybrid" or precision.recipe == "blockwise")


def _recipes(config: Config, parts: Parts) -> Lever:
    precision = config.precision
    if not has_fp8_gemm(config, parts.gpu) or precision.dtype_name == "fp32":
        return []
    if not precision.fp8_format:
        return [dict(fp8_format=usual_fp8_format(config))]
    delayed: Lever = [dict(fp8_recipe="delayed")] if precision.recipe == "tensorwise" else []
    if _recipe_forces_a_loop(config, parts.gpu):
        grouped: Changes = dict(fp8_format="e4m3")
        if precision.recipe == "blockwise":
            grouped["fp8_recipe"] = "tensorwise"
        return [*delayed, grouped, *(grouped | each for each in delayed)]
    return delayed


def _exact_levers(config: Config, per_node: int) -> list[Lever]:
    """From the one that gains the most for its memory."""
    batch, parallel = config.batch, config.parallel
    splits: Lever = [dict(sequence_parallel=True), dict(sequence_parallel=True, tp_comm_overlap=True)]
    larger: Lever = [dict(micro_batch_size=factor * batch.micro_batch_size) for factor in (2, 4, 8)]
    # An all-to-all leaves a node once for each of the group's ranks there, and a ring only once.
    crowds_network = Uses.of(config).gradients_in_pairs and parallel.tp < per_node < parallel.world_size // parallel.pp
    recomputes = config.compute.recompute_granularity or config.compute.recomputed
    rebuilding = [NO_RECOMPUTATION, *recomputations(config)[:-1]] if recomputes else []
    if "activations" in parallel.offloaded:  # To rebuild them may be quicker than to copy them.
        rebuilding = [NO_RECOMPUTATION, *recomputations(config)]
    return [
        splits if parallel.tp > 1 and not parallel.overlaps_tp else [],
        rebuilding,
        larger if batch.global_batch_size else [],  # Without one, the global batch would grow too.
        [dict(grad_reduce_method="reduce-scatter")] if crowds_network else [],
    ]


def _fastest(config: Config, plan: Plan, levers: Sequence[Lever], parts: Parts) -> Option | None:
    """Take each lever's best setting in turn, by estimates, and keep every step that gained speed within the room.

    Then a dry run decides. If the last step does not fit after all, the one before it is tried, and so on.
    """
    # The memory that is free, in the terms of the estimates: their error for this run is taken to stay the same.
    room = parts.gpu.memory_bytes - plan.needed_bytes + estimate(plan.config, parts).rough_bytes
    # A cache that sizes itself takes only the room that the other settings leave.
    bare = config.replace(fp8_weight_cache_layers=config.precision.fp8_weight_cache_layers or 0)
    current = estimate(bare, parts)
    steps: list[Changes] = [{}]
    for lever in levers:
        so_far = steps[-1]
        for setting in lever:
            changed = applied(bare, so_far | setting)
            timing = estimate(changed, parts) if changed else current
            if timing.rough_bytes <= room and timing.tokens_per_second >= LEAST_GAIN * current.tokens_per_second:
                steps.append(so_far | setting)
                current = timing
    for changes in reversed(steps):
        if option := _confirmed(config, plan, changes, parts):
            return option
    return None


def _confirmed(config: Config, plan: Plan, changes: Changes, parts: Parts) -> Option | None:
    """The changes after a dry run, with the weight cache in whatever room is left, if that pays."""
    config = config.replace(**changes)
    adds_cache = False
    if config.precision.fp8_format and not config.precision.fp8_weight_cache:
        cached = config.replace(fp8_weight_cache=True)
        if estimate(cached, parts).tokens_per_second >= LEAST_GAIN * estimate(config, parts).tokens_per_second:
            config = cached
            adds_cache = True
    if not changes and not adds_cache:
        return None
    # Only the pipeline ranks that may use most memory are planned.
    ranks = len(plan.ranks)
    suspects = sorted({0, 1 % ranks, plan.ranks.index(plan.largest_rank), ranks - 1})
    changed = plan_with_cache_fitted(config, parts.gpu, only=suspects)
    if adds_cache and changed.config.precision.fp8_weight_cache_layers != 0:
        changes = changes | dict(fp8_weight_cache=True)
    return Option(changes, changed, estimate(changed.config, parts)) if changed.fits else None

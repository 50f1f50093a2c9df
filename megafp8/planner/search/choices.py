"""The settings that the search and the advice may change, and the flags that say so."""

import math
import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

from megafp8.config import Config
from megafp8.config.checks import checked
from megafp8.config.config import sections
from megafp8.config.flags import flag_fields, spelling
from megafp8.config.parallel import GRADIENTS, OFFLOADABLE, WEIGHTS
from megafp8.errors import UserError
from megafp8.hardware import Gpu
from megafp8.planner.estimate import Estimate
from megafp8.planner.parts import EVEN_PIPELINE, NO_RECOMPUTATION
from megafp8.planner.plan import Plan

Changes = dict[str, Any]  # New values of a `Config`'s fields.
Lever = list[Changes]  # The settings of one thing that trades memory against speed or precision.

FULL_RECOMPUTATION: Changes = NO_RECOMPUTATION | dict(recompute_granularity="full")
BF16_GRADIENTS: Changes = dict(grad_reduce_in_bf16=True)
FP8_MOMENTS: Changes = dict(use_precision_aware_optimizer=True, exp_avg_dtype="fp8", exp_avg_sq_dtype="fp8")
SHARDINGS: Lever = [dict(use_megatron_fsdp=True, data_parallel_sharding_strategy=each) for each in (GRADIENTS, WEIGHTS)]
# The optimizer's state is copied once a step, and the other parts for each microbatch.
OFFLOADS: Lever = [
    dict(offload=parts)
    for parts in [
        ("optimizer",),
        ("optimizer", "weights"),
        ("optimizer", "gradients"),
        ("optimizer", "gradients", "weights"),
        OFFLOADABLE,
    ]
]


class Candidate(NamedTuple):
    """Changes that have been estimated, but have had no dry run."""

    changes: Changes
    config: Config  # With the changes.
    estimate: Estimate


class Option(NamedTuple):
    """Changes that a dry run has shown to fit."""

    changes: Changes
    plan: Plan
    estimate: Estimate


def applied(config: Config, changes: Changes) -> Config | None:
    """None if training would refuse the result."""
    try:
        return checked(config.replace(**changes))
    except UserError:
        return None


def changes_balancing(config: Config, changes: Changes) -> bool:
    """True if they resize the microbatch, and the experts' loads are balanced or capped over each microbatch."""
    balancing = config.balancing
    has_loss = any(coefficient for name, coefficient in balancing.coefficients.items() if name != "seq_aux_loss")
    by_microbatch = has_loss or balancing.uses_sinkhorn or balancing.capacity_factor is not None
    return by_microbatch and "micro_batch_size" in changes


def usual_fp8_format(config: Config) -> str:
    """The experts' grouped products take no E5M2."""
    return "e4m3" if config.model.num_experts else "hybrid"


def recomputations(config: Config) -> Lever:
    """From the one that saves the least memory."""
    mlps = tuple(sorted({"moe" if has_experts else "mlp" for has_experts in config.model.expert_layers}))
    selective = NO_RECOMPUTATION | dict(recompute_granularity="selective")
    return [*(selective | dict(recompute_modules=each) for each in (mlps, ("core_attn", *mlps))), FULL_RECOMPUTATION]


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def layouts(config: Config, gpu: Gpu) -> Iterator[Changes]:
    """Every split into tensor and pipeline ranks, with a matrix's shares on one node, and those of the experts."""
    ranks = config.parallel.world_size
    for tp in divisors(ranks):
        if tp > gpu.per_node:
            break
        for pp in divisors(ranks // tp):
            if pp > config.model.num_layers:
                break
            layout = EVEN_PIPELINE | dict(
                tensor_model_parallel_size=tp,
                pipeline_model_parallel_size=pp,
                context_parallel_size=1,
                sequence_parallel=tp > 1 and config.data.seq_length % tp == 0,
            )
            for experts in _expert_layouts(config, gpu, tp, stage_ranks=ranks // pp):
                yield layout | experts


def _expert_layouts(config: Config, gpu: Gpu, tp: int, stage_ranks: int) -> Iterator[Changes]:
    """The experts on one rank, over as much of a node as they can be, or over any larger number of a stage's ranks.

    A smaller part of a node would send nearly as much, and hold more. ETP sends a token to each of its ranks, so it
    gets only the ranks that EP cannot use for lack of experts.
    """
    model = config.model
    if not model.num_experts:
        yield {}
        return
    splits = {}  # EP and ETP, by their product.
    for size in divisors(stage_ranks):
        ep = math.gcd(size, model.num_experts)
        if (etp := size // ep) <= gpu.per_node and model.expert_ffn_size % etp == 0:
            splits[size] = ep, etp
    in_a_node = max(size for size in splits if size <= gpu.per_node)
    for size, (ep, etp) in splits.items():
        if size == 1 or size >= in_a_node:
            yield dict(expert_model_parallel_size=ep, expert_tensor_parallel_size=None if etp == tp else etp)


def command_line(config: Config) -> str:
    """The training flags that give `config`."""
    return shlex.join(word for words in _flags(config).values() for word in words)


def instructions(config: Config, changes: Changes) -> str:
    """How to edit the command line. An added flag overrides an earlier one."""
    before, after = _flags(config), _flags(config.replace(**changes))
    added = []
    for name, words in after.items():
        if words != before.get(name):
            added += words
    dropped = [words[0] for name, words in before.items() if name not in after]
    edits = []
    if added:
        edits.append(f"add {shlex.join(added)}")
    if dropped:
        edits.append(f"drop {' '.join(dropped)}")
    return "; ".join(edits)


def _flags(config: Config) -> dict[str, list[str]]:
    """The words of each flag that is set. One at its default counts only if it was typed, and is not zero or off."""
    found = {}
    for section, kind in sections().items():
        for field in flag_fields(kind):
            name = spelling(field.name)
            value = getattr(getattr(config, section), field.name)
            typed = field.name in config.given and value
            if value is None or (value == field.default and not typed):
                continue
            if isinstance(value, bool):
                found[name] = [name if value else f"--no-{name[2:]}"]
            elif isinstance(value, tuple):
                found[name] = [name, *map(str, value)]
            else:
                found[name] = [name, str(value)]
    return found

"""Rank layouts, micro-batch sizes, recomputation and precision by estimated speed, among those that fit.

A family is one layout in one precision. Its candidates differ in micro-batch size, pipeline schedule, weight cache and
recomputation. Estimates are cheap and dry runs are not, so all candidates are ranked by estimate, and then get their
dry runs from the fastest down. A family is done with at its first candidate that fits.

Only if nothing fits does the search shard the gradients and the weights, and only if that fails does it offload.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from megafp8.config import Config
from megafp8.planner.dry_run.step import has_fp8_gemm, microbatch_count
from megafp8.planner.estimate import estimate
from megafp8.planner.parts import NO_RECOMPUTATION, Parts
from megafp8.planner.plan import make_plan
from megafp8.planner.search.choices import (
    BF16_GRADIENTS,
    FP8_MOMENTS,
    FULL_RECOMPUTATION,
    OFFLOADS,
    SHARDINGS,
    Candidate,
    Changes,
    Option,
    applied,
    layouts,
    recomputations,
    usual_fp8_format,
)

SHOWN = 5
SLACK = 1.01  # A layout this little over the card by the rough count still gets its dry run.
MICRO_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)
ENOUGH_TOKENS = 32768  # In a rank's microbatch. More gain no speed, unless they hide what is streamed.
ENOUGH_STREAMED_TOKENS = 131072
SHORTEST_STRETCH = 4096  # Context parallelism is tried while it leaves each rank this many tokens of a sample.
VIRTUAL_STAGES = (2, 3, 4, 5, 8)


class Entry(NamedTuple):
    family: int
    candidate: Candidate


def search(config: Config, parts: Parts, keep_precision: bool = False) -> list[Option]:
    """The fastest few, each with another layout or precision. The global batch stays, and each gets a full dry run."""
    precisions = [{}] if keep_precision else _precisions(config, parts)
    families = [layout | precision for layout in _with_context(config, parts) for precision in precisions]
    for reliefs in _as_given, _shardings, _offloads:
        entries = []
        for index, family in enumerate(families):
            for relief in reliefs(family):
                entries += [Entry(index, candidate) for candidate in _candidates(config, family | relief, parts)]
        if found := _fastest(entries, parts):
            return [*found, *_sparing_the_host(config, found, parts)]
    return []


def _sparing_the_host(config: Config, found: list[Option], parts: Parts) -> list[Option]:
    """The fastest again with full recomputation, if that needs less of the host's memory than any of them."""
    changes = found[0].changes | FULL_RECOMPUTATION
    if "activations" not in found[0].plan.config.parallel.offloaded or not (changed := applied(config, changes)):
        return []
    plan = make_plan(changed, parts.gpu, give_up=True)
    is_least = all(max(plan.host_bytes) < max(option.plan.host_bytes) for option in found)
    return [Option(changes, plan, estimate(changed, parts))] if plan.fits and is_least else []


def _as_given(family: Changes) -> list[Changes]:
    return [{}]


def _shardings(family: Changes) -> list[Changes]:
    return SHARDINGS if family["use_distributed_optimizer"] else []


def _offloads(family: Changes) -> list[Changes]:
    """With data-parallel ranks, each host keeps only its shard."""
    sharded = SHARDINGS[-1] if family["use_distributed_optimizer"] else {}
    return [sharded | offload for offload in OFFLOADS]


def _fastest(entries: list[Entry], parts: Parts) -> list[Option]:
    entries.sort(key=lambda entry: -entry.candidate.estimate.tokens_per_second)
    found: dict[int, Option] = {}  # By family.
    for index, candidate in entries:
        if index in found:
            continue
        plan = make_plan(candidate.config, parts.gpu, give_up=True)
        if plan.fits:
            found[index] = Option(candidate.changes, plan, candidate.estimate)
            if len(found) == SHOWN:
                break
    return list(found.values())


def _precisions(config: Config, parts: Parts) -> list[Changes]:
    precision = config.precision
    no_fp8: Changes = dict(
        bf16=not precision.fp16,
        fp8_format=None,
        fp8_activations=None,
        fp8_weight_cache=False,
        fp8_param_gather=False,
        grad_reduce_in_bf16=False,
        use_precision_aware_optimizer=False,
        main_grads_dtype="fp32",
        exp_avg_dtype="fp32",
        exp_avg_sq_dtype="fp32",
    )
    small_state = FP8_MOMENTS if precision.fp16 else FP8_MOMENTS | BF16_GRADIENTS
    if has_fp8_gemm(config, parts.gpu):
        fp8 = no_fp8 | dict(fp8_format=precision.fp8_format or usual_fp8_format(config))
        return [no_fp8, fp8, fp8 | small_state]
    return [no_fp8, no_fp8 | small_state, no_fp8 | small_state | dict(fp8_activations=True)]


def _with_context(config: Config, parts: Parts) -> Iterator[Changes]:
    """Each layout, and its variants in which a power of two of the remaining ranks split the sequence."""
    for layout in layouts(config, parts.gpu):
        replica = layout["tensor_model_parallel_size"] * layout["pipeline_model_parallel_size"]
        rest = config.parallel.world_size // replica
        has_copies = config.replace(**layout).parallel.has_copies
        for power in range(rest.bit_length()):
            cp = 2**power
            if rest % cp == 0 and (cp == 1 or config.data.seq_length // cp >= SHORTEST_STRETCH):
                yield layout | dict(context_parallel_size=cp, use_distributed_optimizer=has_copies)


def _candidates(config: Config, family: Changes, parts: Parts) -> Iterator[Candidate]:
    """Those of one layout and precision that may fit. Once a size cannot, no larger one is tried."""
    limit = SLACK * parts.gpu.memory_bytes
    length = config.data.seq_length // family["context_parallel_size"]
    enough = ENOUGH_STREAMED_TOKENS if config.replace(**family).parallel.streams else ENOUGH_TOKENS
    for size in MICRO_BATCH_SIZES:
        if size > 1 and size * length > enough:
            return
        base = family | dict(micro_batch_size=size)
        leanest = applied(config, base | FULL_RECOMPUTATION)
        if leanest is None:
            continue
        if estimate(leanest, parts).rough_bytes > limit:
            return
        overlap = _overlap(leanest, parts)
        for schedule, weights in itertools.product(_schedules(leanest), _weight_forms(leanest)):
            for recomputation in (NO_RECOMPUTATION, *recomputations(config)):
                changes = base | schedule | weights | overlap | recomputation
                changed = applied(config, changes)
                if changed is None:
                    continue
                timing = estimate(changed, parts)
                if timing.rough_bytes <= limit:
                    yield Candidate(changes, changed, timing)
                # If it surely fits, more recomputation is only slower, unless that spares copies to the host.
                if timing.rough_bytes * SLACK**2 <= limit and "activations" not in changed.parallel.offloaded:
                    break


def _schedules(config: Config) -> list[Changes]:
    """Plain 1F1B, and the interleavings whose stages are even, if need be by counting the two ends as layers."""
    ranks = config.parallel.pp
    layers = config.model.num_layers
    found: list[Changes] = [{}]
    if ranks == 1:
        return found
    ends: Changes = dict(account_for_embedding_in_pipeline_split=True, account_for_loss_in_pipeline_split=True)
    if (layers + 2) % ranks == 0:
        found.append(ends)
    if microbatch_count(config) % ranks:  # Interleaving takes the microbatches in rounds of one for each rank.
        return found
    for virtual in VIRTUAL_STAGES:
        interleaved: Changes = dict(num_virtual_stages_per_pipeline_rank=virtual)
        if layers % (ranks * virtual) == 0:
            found.append(interleaved)
        if (layers + 2) % (ranks * virtual) == 0:
            found.append(interleaved | ends)
    return found


def _weight_forms(config: Config) -> list[Changes]:
    """FP8 GEMMs may cast the weights at each use or once a step."""
    may_cache = config.precision.fp8_format and not config.parallel.streams_weights
    return [{}, dict(fp8_weight_cache=True)] if may_cache else [{}]


def _overlap(config: Config, parts: Parts) -> Changes:
    """With `--tp-comm-overlap` or without, whichever is faster. It takes more launches than small products can hide."""
    if not config.parallel.splits_tokens:
        return {}
    choices = [dict(tp_comm_overlap=choice) for choice in (False, True)]
    return min(choices, key=lambda choice: estimate(config.replace(**choice), parts).step_seconds)

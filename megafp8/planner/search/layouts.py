"""Rank layouts, micro-batch sizes, recomputation and precision by estimated speed, among those that fit."""

import itertools
from collections.abc import Iterator

from megafp8.config import Config
from megafp8.planner.dry_run.step import has_fp8_gemm, microbatch_count
from megafp8.planner.estimate import Estimate, estimate
from megafp8.planner.parts import NO_RECOMPUTATION, Parts
from megafp8.planner.plan import make_plan
from megafp8.planner.search.choices import (
    BF16_GRADIENTS,
    FP8_MOMENTS,
    RECOMPUTATIONS,
    Changes,
    Option,
    applied,
    layouts,
)

SHOWN = 5
SLACK = 1.01  # A layout this little over the card by the rough count still gets its dry run.
MICRO_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)
ENOUGH_TOKENS = 32768  # In a rank's microbatch. More gain no speed.
SHORTEST_STRETCH = 4096  # Context parallelism is tried while it leaves each rank this many tokens of a sample.
VIRTUAL_STAGES = (2, 3, 4, 5, 8)

Candidate = tuple[Changes, Config, Estimate]


def search(config: Config, parts: Parts, keep_precision: bool = False) -> list[Option]:
    """The fastest few, each with another layout or precision. The global batch stays, and each gets a full dry run."""
    precisions = [{}] if keep_precision else _precisions(config, parts)
    families = [
        list(_candidates(config, layout | precision, parts))
        for layout in _with_context(config, parts)
        for precision in precisions
    ]
    ranked = sorted(
        ((family, candidate) for family, candidates in enumerate(families) for candidate in candidates),
        key=lambda entry: -entry[1][2].tokens_per_second,
    )
    found: dict[int, Option] = {}
    for family, (changes, changed, timing) in ranked:
        if family not in found and (plan := make_plan(changed, parts.gpu, give_up=True)).fits:
            found[family] = Option(changes, plan, timing)
            if len(found) == SHOWN:
                break
    return list(found.values())


def _precisions(config: Config, parts: Parts) -> list[Changes]:
    precision = config.precision
    wide: Changes = dict(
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
    narrow = FP8_MOMENTS | ({} if precision.fp16 else BF16_GRADIENTS)
    if has_fp8_gemm(config, parts.gpu):
        fp8 = wide | dict(fp8_format=precision.fp8_format or "hybrid")
        return [wide, fp8, fp8 | narrow]
    return [wide, wide | narrow, wide | narrow | dict(fp8_activations=True)]


def _with_context(config: Config, parts: Parts) -> Iterator[Changes]:
    for layout in layouts(config, parts.gpu):
        rest = config.parallel.world_size // (
            layout["tensor_model_parallel_size"] * layout["pipeline_model_parallel_size"]
        )
        for cp in (1 << power for power in range(rest.bit_length())):
            if rest % cp == 0 and (cp == 1 or config.data.seq_length // cp >= SHORTEST_STRETCH):
                yield layout | dict(context_parallel_size=cp, use_distributed_optimizer=rest > 1)


def _candidates(config: Config, family: Changes, parts: Parts) -> Iterator[Candidate]:
    """Those of one layout and precision that may fit. Once a size cannot, no larger one is tried."""
    limit = SLACK * parts.gpu.memory_bytes
    length = config.data.seq_length // family["context_parallel_size"]
    for size in (size for size in MICRO_BATCH_SIZES if size == 1 or size * length <= ENOUGH_TOKENS):
        base = family | dict(micro_batch_size=size)
        leanest = applied(config, base | RECOMPUTATIONS[-1])
        if leanest is None:
            continue
        if estimate(leanest, parts).rough_bytes > limit:
            return
        overlap = _overlap(leanest, parts)
        for schedule, weights in itertools.product(_schedules(leanest), _weight_forms(leanest, family)):
            for recomputation in (NO_RECOMPUTATION, *RECOMPUTATIONS):
                changes = base | schedule | weights | overlap | recomputation
                changed = applied(config, changes)
                if changed and (timing := estimate(changed, parts)).rough_bytes <= limit:
                    yield changes, changed, timing
                    if timing.rough_bytes * SLACK**2 <= limit:  # It surely fits, and more recomputation is slower.
                        break


def _schedules(config: Config) -> list[Changes]:
    """Plain 1F1B, and the interleavings whose stages are even, if need be by counting the two ends as layers."""
    ranks, layers = config.parallel.pp, config.model.num_layers
    ends: Changes = dict(account_for_embedding_in_pipeline_split=True, account_for_loss_in_pipeline_split=True)
    found: list[Changes] = [{}]
    for virtual in (1, *VIRTUAL_STAGES) if ranks > 1 else ():
        interleaved: Changes = dict(num_virtual_stages_per_pipeline_rank=virtual) if virtual > 1 else {}
        if virtual == 1 or microbatch_count(config) % ranks == 0:
            found += [interleaved] * (virtual > 1 and layers % (ranks * virtual) == 0)
            found += [interleaved | ends] * ((layers + 2) % (ranks * virtual) == 0)
    return found


def _weight_forms(config: Config, family: Changes) -> list[Changes]:
    """FP8 GEMMs may cast the weights at each use or once a step."""
    return [{}, dict(fp8_weight_cache=True)] if family.get("fp8_format") else [{}]


def _overlap(config: Config, parts: Parts) -> Changes:
    """With `--tp-comm-overlap` or without, whichever is faster. It takes more launches than small products can hide."""
    if not config.parallel.splits_tokens:
        return {}
    choices = [dict(tp_comm_overlap=choice) for choice in (False, True)]
    return min(choices, key=lambda choice: estimate(config.replace(**choice), parts).step_seconds)

"""`megafp8 plan`: whether a training command fits, how fast it would be, and what would be better."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from megafp8.config import Config
from megafp8.config.batches import BatchSchedule
from megafp8.config.checks import checked
from megafp8.config.flags import IDLE, Parser, build, field_names, flag
from megafp8.config.idle import idle_flags, name_idle_flags
from megafp8.config.length import token_count
from megafp8.config.limits import MAX_RANKS
from megafp8.console import MAX_LOG_LINE_CHARS
from megafp8.errors import UserError
from megafp8.hardware import GPUS, Gpu, gpu_named, memory_bytes
from megafp8.planner.assumptions import completed, typed_config, without_launcher
from megafp8.planner.dry_run.step import has_fp8_gemm
from megafp8.planner.estimate import estimate
from megafp8.planner.parts import Parts
from megafp8.planner.plan import plan_with_cache_fitted
from megafp8.planner.report import Budget, Findings
from megafp8.planner.search.advice import advice
from megafp8.planner.search.faster import faster_ways, fp8_warning
from megafp8.planner.search.layouts import search
from megafp8.printable import short_lines

SEARCH_SAMPLES = 16  # For each GPU, in the global batch of a search that is given none.


@dataclass(frozen=True)
class PlanFlags:
    """Planning."""

    gpus: int | None = flag(
        None, "GPUs in the job; torchrun's, or those of one copy of the model, if unset.", at_least=1, at_most=MAX_RANKS
    )
    gpu: str | None = flag(None, f"The GPU model: {', '.join(GPUS)}; h100 if unset.")
    gpu_memory: str | None = flag(None, "The GPU's memory, if it differs, in GB or with a unit, as in 24GiB.")
    gpus_per_node: int = flag(8, "GPUs in a node, which share the fast interconnect.", at_least=1, at_most=MAX_RANKS)
    search: bool = flag(False, "Rank the layouts, micro-batch sizes, recomputation and precisions that fit.")
    keep_precision: bool = flag(False, "Let the search change no precision flag.")
    tokens: str | None = flag(None, "Tokens to train on, as in 300B or 2T; the run's length if unset.")
    price: float | None = flag(None, "Price of one GPU for an hour.", at_least=0)
    json: bool = flag(False, "Print one JSON object.")


def make_parser() -> Parser:
    parser = Config.parser("megafp8 plan", "Say whether a training command fits in GPU memory, without a GPU or data.")
    parser.add_section(PlanFlags)
    return parser


def main(argv: Sequence[str]) -> None:
    flags, launched = without_launcher(argv)
    values = make_parser().read(flags)
    nproc = values.pop("nproc", None)
    own = build(PlanFlags, {"gpus": launched or nproc} | values)
    for name in field_names(PlanFlags):
        values.pop(name, None)
    if own.keep_precision and not own.search:
        raise UserError("--keep-precision needs --search. Add that flag, or drop this one.")
    if not values.keys() - {IDLE}:
        raise UserError("Give a run's training flags, or a model, as in --model llama2-7b. See `megafp8 plan --help`.")
    findings = _findings(own, values)
    # A plan may go without the tokenizer's files, and then it reads --vocab-size whatever the tokenizer's type.
    name_idle_flags(idle_flags(findings.plan.config, values.keys() - {"vocab_size"}))
    print(json.dumps(findings.fields()) if own.json else short_lines(findings.text(), MAX_LOG_LINE_CHARS))


def _findings(own: PlanFlags, values: dict[str, Any]) -> Findings:
    model = values.pop("model", None)
    typed, assumed = typed_config(values, model)
    config, learned = completed(typed, own.gpus)
    parts, tokens, layouts = Parts(_card(own)), _tokens(own, config), None
    typed = typed.replace(world_size=config.parallel.world_size)
    if own.search:
        batch = {}
        if not (config.batch.global_batch_size or config.batch.step_batch_size_schedule):
            batch = {"global_batch_size": SEARCH_SAMPLES * config.parallel.world_size}
            assumed.append(f"for the search, a global batch of {batch['global_batch_size']}")
        found = search(config.replace(**batch), parts, own.keep_precision)
        layouts = [option._replace(changes=batch | option.changes) for option in found]
    try:
        plan = plan_with_cache_fitted(checked(config), parts.gpu)
    except UserError as error:
        if not layouts:
            raise
        plan = layouts[0].plan
        assumed.append(f"the first layout in place of the given one, which training would refuse: {error}")
    assumed += learned
    if plan.config.precision.fp8_format and not has_fp8_gemm(plan.config, parts.gpu):
        assumed.append(f"no FP8 GEMMs, which the {parts.gpu.name} lacks; FP8 storage still applies")
    if not own.gpu:
        assumed.append(f"an H100's {'speeds' if own.gpu_memory else 'memory and speeds'} (--gpu changes that)")
    budget = Budget(tokens or BatchSchedule.of(plan.config).samples * config.data.seq_length, own.price)
    ways = None if plan.fits or layouts else advice(plan.config, parts)
    faster = faster_ways(checked(config), plan, parts) if plan.fits and not layouts else []
    warnings = list(filter(None, [fp8_warning(plan.config, parts)]))
    return Findings(typed, plan, estimate(plan.config, parts), budget, ways, layouts, assumed, faster, warnings)


def _card(own: PlanFlags) -> Gpu:
    gpu = dataclasses.replace(gpu_named(own.gpu or "h100"), per_node=own.gpus_per_node)
    if own.gpu_memory:
        return dataclasses.replace(gpu, name=gpu.name if own.gpu else "GPU", memory_bytes=memory_bytes(own.gpu_memory))
    return gpu


def _tokens(own: PlanFlags, config: Config) -> int | None:
    if own.tokens is None:
        if own.price and not (config.batch.train_iters or config.batch.train_samples or config.length.train_tokens):
            raise UserError("--price needs the run's length in --tokens, --train-iters or --train-samples. Give one.")
        return None
    try:
        return token_count(own.tokens)
    except UserError as error:
        raise UserError(f"--tokens {error}.") from None

"""A plan, its advice and a search's results, in words and as JSON."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from megafp8.config import Config
from megafp8.console import size_text, table_lines
from megafp8.model.outline import active_parameter_count, flops_per_token, outline
from megafp8.parallel import Traffic
from megafp8.planner.dry_run import meter
from megafp8.planner.dry_run.step import DryRun, dry_meter, has_fp8_gemm, microbatch_count
from megafp8.planner.dry_run.waits import READ_SECONDS
from megafp8.planner.estimate import Estimate
from megafp8.planner.expert_products import expert_products
from megafp8.planner.imbalance import planned_imbalance
from megafp8.planner.plan import Plan, margin
from megafp8.planner.search.choices import Option, changes_balancing, command_line, instructions
from megafp8.planner.search.faster import Faster
from megafp8.planner.shapes import shape_advice


class Budget(NamedTuple):
    tokens: int | None
    price: float | None  # Of one GPU for an hour.


class Findings(NamedTuple):
    """All that `megafp8 plan` has to say."""

    typed: Config  # The flags as the user would edit them.
    plan: Plan
    timing: Estimate
    budget: Budget
    advice: list[Option] | None  # None if there was no call for any.
    layouts: list[Option] | None
    assumed: list[str]
    faster: list[Faster]
    warnings: list[str]

    def text(self) -> str:
        plan = self.plan
        paragraphs = [[_heading(plan), *_active_lines(plan.config), "", *memory_lines(plan)]]
        if plan.fits:
            paragraphs.append(_speed_lines(plan, self.timing, self.budget))
        faster = [faster_line(self.typed, self.timing, way) for way in self.faster]
        paragraphs.append(_listed("Faster, and it still fits:", faster))
        paragraphs.append(_listed("Expert GEMMs:", self._products()))
        paragraphs.append([f"Warning: {warning}" for warning in self.warnings])
        if self.layouts is not None:
            paragraphs.append(_search_lines(self.typed, self.layouts, self.budget))
        if self.advice is not None:
            paragraphs.append(advice_lines(self.typed, self.advice))
        paragraphs.append(_listed("Shapes:", shape_advice(plan.config)))
        paragraphs.append(_listed("Assumed:", self._assumptions()))
        return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)

    def fields(self) -> dict[str, Any]:
        fields = _plan_fields(self.plan, self.timing, self.budget) | {
            "parameters": outline(self.plan.config.model, self.plan.config.user_code).parameter_count,
            "active_parameters": active_parameter_count(self.plan.config),
            "assumptions": self._assumptions(),
            "shape_advice": shape_advice(self.plan.config),
            "expert_products": self._products(),
            "advice": [self._option_fields(option) for option in self.advice or []],
            "faster": [self._option_fields(way.option) for way in self.faster],
            "warnings": self.warnings,
        }
        if self.layouts is not None:
            fields["layouts"] = [self._option_fields(option) for option in self.layouts]
        return fields

    def _products(self) -> list[str]:
        return expert_products(self.plan.config, dry_meter(self.plan.config, self.plan.gpu, Traffic()).kernels)

    def _assumptions(self) -> list[str]:
        return [*self.assumed, *_speed_assumptions(self.plan)]

    def _option_fields(self, option: Option) -> dict[str, Any]:
        return _plan_fields(option.plan, option.estimate, self.budget) | {
            "flags": command_line(self.typed.replace(**option.changes)),
            "changes": instructions(self.typed, option.changes),
        }


def memory_lines(plan: Plan) -> list[str]:
    """The table, with a column for each end of the pipeline and the rank that uses most memory, and the verdict."""
    last = len(plan.ranks) - 1
    shown = sorted({0, plan.ranks.index(plan.largest_rank), last})
    titles = [f"pipeline rank {index}" for index in shown] if last else ["each GPU"]
    columns = [_memory_cells(plan.config, plan.ranks[index]) for index in shown]
    rows = [["", *titles]]
    for label in columns[0]:
        rows.append([label, *(column[label] for column in columns)])
    context, nccl, kernels, allocator = map(size_text, margin(plan.config, plan.largest_rank.memory))
    spare = plan.gpu.memory_bytes - plan.needed_bytes
    verdict = f"Fits, with {size_text(spare)} to spare" if plan.fits else f"Does not fit, by {size_text(-spare)}"
    return [
        *_table(rows),
        "",
        f"The margin allows {context} for CUDA, {nccl} for NCCL, {kernels} for kernels "
        f"and {allocator} for the allocator.",
        *([str(planned_imbalance(plan.config))] if plan.config.model.num_experts else []),
        f"{verdict}: it needs {size_text(plan.needed_bytes)}, and the {plan.gpu.name} has "
        f"{size_text(plan.gpu.memory_bytes)}.",
        *_host_lines(plan),
    ]


def _host_lines(plan: Plan) -> list[str]:
    if not (largest := max(plan.host_bytes)):
        return []
    line = f"Each GPU also needs {size_text(largest)} of its host's memory"
    if (ranks := min(plan.config.parallel.world_size, plan.gpu.per_node)) > 1:
        line += f", so a node of {ranks} needs up to {size_text(ranks * largest)}"
    return [f"{line}."]


def _needs(plan: Plan) -> str:
    on_host = f", and {size_text(largest)} on the host" if (largest := max(plan.host_bytes)) else ""
    return f"needs {size_text(plan.needed_bytes)}{on_host}"


def _memory_cells(config: Config, rank: DryRun) -> dict[str, str]:
    """One rank's column of the table, by the rows' labels."""
    use = rank.memory
    margin_bytes = sum(margin(config, use))
    temporary_bytes = max(0, use.peak_bytes - use.resident_bytes - use.activation_bytes)
    cells = {
        "weights": size_text(use.parameter_bytes),
        "gradients": size_text(use.gradient_bytes),
        "optimizer state": size_text(use.optimizer_bytes),
        "activations": size_text(use.activation_bytes),
        "temporaries": size_text(temporary_bytes),
        "peak": size_text(use.peak_bytes),
        "margin": size_text(margin_bytes),
        "needed": size_text(use.peak_bytes + margin_bytes),
        "parameters": f"{rank.parameters:,}",
        "bytes a parameter": f"{use.resident_bytes / rank.parameters:.2f}",
    }
    if config.model.num_experts:
        cells["expert imbalance"] = f"{planned_imbalance(config).factor:.2f}"
    return cells


def advice_lines(config: Config, ways: Sequence[Option]) -> list[str]:
    if not ways:
        return ["No flags or number of GPUs were found that make it fit. Try a shorter --seq-length, or --search."]
    same_gpus = len({way.plan.config.parallel.world_size for way in ways}) == 1
    order = "the fastest first" if same_gpus else "on the fewest GPUs first"
    lines = [f"Any one of these makes it fit, {order}:" if len(ways) > 1 else "This makes it fit:"]
    for way in ways:
        steps = []
        gpus = way.plan.config.parallel.world_size
        if gpus != config.parallel.world_size:
            steps.append(f"use {gpus} GPUs")
        if edits := instructions(config, way.changes):
            steps.append(edits)
        lines.append(f"  - {'; '.join(steps)}")
        result = f"{_needs(way.plan)}; an estimated {way.estimate.tokens_per_second:,.0f} tokens/s"
        if changes_balancing(config, way.changes):
            result += "; changes the numbers, through load balancing"
        lines.append(f"    ({result})")
    return lines


def faster_line(config: Config, timing: Estimate, way: Faster) -> str:
    speed = way.option.estimate.tokens_per_second
    gain = speed / timing.tokens_per_second - 1
    result = f"an estimated {speed:,.0f} tokens/s, {gain:+.0%}; {_needs(way.option.plan)}"
    if way.changes_numbers:
        result += "; changes the numbers"
    return f"{instructions(config, way.option.changes)} ({result})"


def _speed_lines(plan: Plan, timing: Estimate, budget: Budget) -> list[str]:
    seconds = timing.step_seconds
    per_gpu = timing.tokens_per_second / plan.config.parallel.world_size
    mfu = _utilisation(plan, timing)
    shares = [f"{name} {getattr(timing, name) / seconds:.0%}" for name in ("compute", "traffic", "bubble", "update")]
    lines = [
        f"Estimated: {seconds:.3g} s for a step of {timing.tokens:,} tokens ({', '.join(shares)});",
        f"  {timing.tokens_per_second:,.0f} tokens/s, {per_gpu:,.0f} per GPU, {mfu:.0%} of the BF16 peak (MFU).",
    ]
    if totals := _totals(plan, timing, budget):
        days = _figure(totals["estimated_days"])
        hours = _figure(totals["estimated_gpu_hours"])
        line = f"  {budget.tokens:,} tokens would take {days} days, {hours} GPU-hours"
        if budget.price:
            line += f", and cost {totals['estimated_cost']:,.0f} at {budget.price:g} per GPU-hour"
        lines.append(f"{line}.")
    return lines


def _speed_assumptions(plan: Plan) -> list[str]:
    gpu = plan.gpu
    host = f"{meter.BANDWIDTH_SHARE:.0%} of {gpu.host_gb_per_second:g} GB/s to and from the host, for all GPUs at once"
    experts = (
        f"that grouped GEMMs reach {meter.GROUPED_SHARE:.0%} of a dense one's rate, that reading the experts' counts "
        f"takes {READ_SECONDS * 1e6:.0f} microseconds, and that each layer waits for a rank with the planned imbalance"
    )
    fp8 = f", FP8 ones {meter.FP8_GEMM_SHARE:.0%} of {gpu.fp8_tflops:g}" if gpu.fp8_tflops else ""
    return [
        f"for speed, that GEMMs reach {meter.GEMM_SHARE:.0%} of {gpu.bf16_tflops:g} TFLOP/s{fp8}, "
        f"and attention {meter.ATTENTION_SHARE:.0%}",
        f"{meter.BANDWIDTH_SHARE:.0%} of {gpu.memory_gb_per_second:g} GB/s to memory, of {gpu.link_gb_per_second:g} "
        f"within a node of {gpu.per_node}, and of {gpu.network_gb_per_second:g} per GPU between nodes",
        *([host] if plan.config.parallel.offloaded else []),
        *([experts] if plan.config.model.num_experts else []),
        "no time for evaluation, saving or failures",
    ]


def _search_lines(typed: Config, options: Sequence[Option], budget: Budget) -> list[str]:
    if not options:
        return ["The search found no layout that fits."]
    with_host = any(option.plan.config.parallel.offloaded for option in options)
    layouts = [_layout_cells(option, budget, with_host) for option in options]
    rows = [["", *layouts[0].keys()]]
    for place, cells in enumerate(layouts, start=1):
        rows.append([str(place), *cells.values()])
    lines = ["Layouts that fit, by estimated speed:", *_table(rows), "", "To use one:"]
    for place, option in enumerate(options, start=1):
        lines.append(f"  {place}: {instructions(typed, option.changes) or 'as it is'}")
    return [*lines, "", "All the flags of the first:", f"  {command_line(typed.replace(**options[0].changes))}"]


def _layout_cells(option: Option, budget: Budget, with_host: bool) -> dict[str, str]:
    """One layout's row of the table, by the columns' titles."""
    config = option.plan.config
    parallel = config.parallel
    virtual_stages = parallel.virtual_stages(config.model.num_layers)
    cells = {
        "TP": str(parallel.tp),
        "CP": str(parallel.cp),
        "PP": str(parallel.pp) if virtual_stages == 1 else f"{parallel.pp}x{virtual_stages}",
        "DP": str(parallel.dp),
        **({"EP": str(parallel.ep), "ETP": str(parallel.etp)} if parallel.has_experts else {}),
        "micro": str(config.batch.micro_batch_size),
        "recompute": "+".join(config.compute.recomputed) or config.compute.recompute_granularity or "none",
        "precision": _precision(option.plan),
        "needed": size_text(option.plan.needed_bytes),
        "s/step": f"{option.estimate.step_seconds:.3g}",
        "tokens/s": f"{option.estimate.tokens_per_second:,.0f}",
    }
    if with_host:
        cells["host"] = size_text(max(option.plan.host_bytes))
    totals = _totals(option.plan, option.estimate, budget)
    if "estimated_days" in totals:
        cells["days"] = _figure(totals["estimated_days"])
    if "estimated_cost" in totals:
        cells["cost"] = _figure(totals["estimated_cost"])
    return cells


def _plan_fields(plan: Plan, timing: Estimate, budget: Budget) -> dict[str, Any]:
    use = plan.largest_rank.memory
    return {
        **dataclasses.asdict(use),
        "host_bytes": max(plan.host_bytes),
        "margin_bytes": plan.needed_bytes - use.peak_bytes,
        "fits": plan.fits,
        "cached_layers": max(rank.cached_layers for rank in plan.ranks),
        "expert_imbalance": planned_imbalance(plan.config).factor if plan.config.model.num_experts else None,
        "gpus": plan.config.parallel.world_size,
        "gpu_memory_bytes": plan.gpu.memory_bytes,
        "estimated_step_seconds": timing.step_seconds,
        "estimated_tokens_per_second": timing.tokens_per_second,
        "estimated_utilisation": _utilisation(plan, timing),
        **_totals(plan, timing, budget),
    }


def _heading(plan: Plan) -> str:
    config = plan.config
    parallel = config.parallel
    batch = f"{microbatch_count(config)} x {config.batch.micro_batch_size} x {config.data.seq_length} tokens"
    layout = f"TP {parallel.tp}, CP {parallel.cp}, PP {parallel.pp}, DP {parallel.dp}"
    if parallel.has_experts:
        layout += f", EP {parallel.ep}, ETP {parallel.etp}"
    return f"{parallel.world_size} x {plan.gpu.name}: {layout}; {_precision(plan)}; {batch} on each replica"


def _active_lines(config: Config) -> list[str]:
    if not config.model.num_experts:
        return []
    count = outline(config.model, config.user_code).parameter_count
    return [f"{count:,} parameters, of which {active_parameter_count(config):,} are active for a token"]


def _precision(plan: Plan) -> str:
    """The type of the GEMMs, then whatever else is stored in other than the default type."""
    config = plan.config
    precision = config.precision
    fp8_gemms = precision.fp8_format and has_fp8_gemm(config, plan.gpu)
    parts = ["FP8" if fp8_gemms else precision.dtype_name.upper()]
    if config.bf16_gradients:
        parts.append("BF16 gradients")
    first_moment = config.optimizer.exp_avg_dtype.upper()
    second_moment = config.optimizer.exp_avg_sq_dtype.upper()
    if first_moment != second_moment:
        parts.append(f"{first_moment} and {second_moment} moments")
    elif first_moment != "FP32":
        parts.append(f"{first_moment} moments")
    if fp8_gemms and precision.fp8_weight_cache and not config.parallel.streams_weights:
        count = precision.fp8_weight_cache_layers
        parts.append("weight cache" if count is None else f"weight cache in {count} layers")
    if precision.saves_fp8 and not fp8_gemms:
        parts.append("FP8 activations")
    return ", ".join(parts)


def _utilisation(plan: Plan, timing: Estimate) -> float:
    peak = plan.config.parallel.world_size * plan.gpu.bf16_tflops * 1e12
    return timing.tokens_per_second * flops_per_token(plan.config) / peak


def _totals(plan: Plan, timing: Estimate, budget: Budget) -> dict[str, float]:
    if not budget.tokens:
        return {}
    hours = budget.tokens / timing.tokens_per_second / 3600
    gpu_hours = hours * plan.config.parallel.world_size
    totals = {"estimated_days": hours / 24, "estimated_gpu_hours": gpu_hours}
    if budget.price:
        totals["estimated_cost"] = gpu_hours * budget.price
    return totals


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _listed(title: str, items: Sequence[str]) -> list[str]:
    return [title, *(f"  - {item}" for item in items)] if items else []


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    return [f"  {line}" for line in table_lines(rows, justify="right")]

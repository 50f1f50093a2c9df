"""A plan, its advice and a search's results, in words and as JSON."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from megafp8.config import Config
from megafp8.console import size_text
from megafp8.hardware import Gpu
from megafp8.model.outline import flops_per_token
from megafp8.planner.dry_run import meter
from megafp8.planner.dry_run.step import has_fp8_gemm, microbatch_count
from megafp8.planner.estimate import Estimate
from megafp8.planner.plan import Plan, margin
from megafp8.planner.search.choices import Option, command_line, instructions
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
        plan, assumed = self.plan, [*self.assumed, *_speed_assumptions(self.plan.gpu)]
        paragraphs = [
            [_heading(plan), "", *memory_lines(plan)],
            _speed_lines(plan, self.timing, self.budget) if plan.fits else [],
            _listed("Faster, and it still fits:", [faster_line(self.typed, self.timing, way) for way in self.faster]),
            [f"Warning: {warning}" for warning in self.warnings],
            [] if self.layouts is None else _search_lines(self.typed, self.layouts, self.budget),
            [] if self.advice is None else advice_lines(self.typed, self.advice),
            _listed("Shapes:", shape_advice(plan.config)),
            _listed("Assumed:", assumed),
        ]
        return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)

    def fields(self) -> dict[str, Any]:
        fields = _plan_fields(self.plan, self.timing, self.budget) | {
            "assumptions": [*self.assumed, *_speed_assumptions(self.plan.gpu)],
            "shape_advice": shape_advice(self.plan.config),
            "advice": [self._option_fields(option) for option in self.advice or []],
            "faster": [self._option_fields(way.option) for way in self.faster],
            "warnings": self.warnings,
        }
        return fields if self.layouts is None else fields | {"layouts": list(map(self._option_fields, self.layouts))}

    def _option_fields(self, option: Option) -> dict[str, Any]:
        flags, changes = command_line(self.typed.replace(**option.changes)), instructions(self.typed, option.changes)
        return _plan_fields(option.plan, option.estimate, self.budget) | {"flags": flags, "changes": changes}


def memory_lines(plan: Plan) -> list[str]:
    """The table, with a column for the pipeline's ends and its fullest rank, and the verdict."""
    config, last = plan.config, len(plan.ranks) - 1
    shown = sorted({0, plan.ranks.index(plan.largest_rank), last})
    columns = [["", "weights", "gradients", "optimizer state", "activations", "temporaries", "peak", "margin"]]
    columns[0] += ["needed", "parameters", "bytes a parameter"]
    for index in shown:
        use, parameters = plan.ranks[index].memory, plan.ranks[index].parameters
        extra, temporaries = sum(margin(config, use)), use.peak_bytes - use.resident_bytes - use.activation_bytes
        sizes = [
            use.parameter_bytes,
            use.gradient_bytes,
            use.optimizer_bytes,
            use.activation_bytes,
            max(0, temporaries),
        ]
        sizes += [use.peak_bytes, extra, use.peak_bytes + extra]
        title = f"pipeline rank {index}" if last else "each GPU"
        columns.append([title, *map(size_text, sizes), f"{parameters:,}", f"{use.resident_bytes / parameters:.2f}"])
    context, nccl, kernels, allocator = map(size_text, margin(config, plan.largest_rank.memory))
    spare = plan.gpu.memory_bytes - plan.needed_bytes
    verdict = f"Fits, with {size_text(spare)} to spare" if plan.fits else f"Does not fit, by {size_text(-spare)}"
    return [
        *_table(list(zip(*columns, strict=True))),
        "",
        f"The margin allows {context} for CUDA, {nccl} for NCCL, {kernels} for kernels "
        f"and {allocator} for the allocator.",
        f"{verdict}: it needs {size_text(plan.needed_bytes)}, and the {plan.gpu.name} has "
        f"{size_text(plan.gpu.memory_bytes)}.",
    ]


def advice_lines(config: Config, ways: Sequence[Option]) -> list[str]:
    if not ways:
        return ["No flags or number of GPUs were found that make it fit. Try a shorter --seq-length, or --search."]
    lines = ["Any one of these makes it fit, the fastest first:" if len(ways) > 1 else "This makes it fit:"]
    for way in ways:
        ranks = way.plan.config.parallel.world_size
        steps = [f"use {ranks} GPUs"] * (ranks != config.parallel.world_size) + [instructions(config, way.changes)]
        result = (
            f"needs {size_text(way.plan.needed_bytes)}; an estimated {way.estimate.tokens_per_second:,.0f} tokens/s"
        )
        lines += [f"  - {'; '.join(filter(None, steps))}", f"    ({result})"]
    return lines


def faster_line(config: Config, timing: Estimate, way: Faster) -> str:
    speed, needed = way.option.estimate.tokens_per_second, size_text(way.option.plan.needed_bytes)
    result = f"an estimated {speed:,.0f} tokens/s, {speed / timing.tokens_per_second - 1:+.0%}; needs {needed}"
    if way.changes_numbers:
        result += "; changes the numbers"
    return f"{instructions(config, way.option.changes)} ({result})"


def _speed_lines(plan: Plan, timing: Estimate, budget: Budget) -> list[str]:
    config, seconds = plan.config, timing.step_seconds
    each, utilisation = timing.tokens_per_second / config.parallel.world_size, _utilisation(plan, timing)
    shares = [f"{name} {getattr(timing, name) / seconds:.0%}" for name in ("compute", "traffic", "bubble", "update")]
    lines = [
        f"Estimated: {seconds:.3g} s for a step of {timing.tokens:,} tokens ({', '.join(shares)});",
        f"  {timing.tokens_per_second:,.0f} tokens/s, {each:,.0f} a GPU, {utilisation:.0%} of the BF16 peak.",
    ]
    if totals := _totals(plan, timing, budget):
        cost = f", and cost {totals['estimated_cost']:,.0f} at {budget.price:g} a GPU-hour" if budget.price else ""
        days, hours = totals["estimated_days"], totals["estimated_gpu_hours"]
        lines.append(f"  {budget.tokens:,} tokens would take {_figure(days)} days, {_figure(hours)} GPU-hours{cost}.")
    return lines


def _speed_assumptions(gpu: Gpu) -> list[str]:
    fp8 = f", FP8 ones {meter.FP8_GEMM_SHARE:.0%} of {gpu.fp8_tflops:g}" if gpu.fp8_tflops else ""
    return [
        f"for speed, that GEMMs reach {meter.GEMM_SHARE:.0%} of {gpu.bf16_tflops:g} TFLOP/s{fp8}, "
        f"and attention {meter.ATTENTION_SHARE:.0%}",
        f"{meter.BANDWIDTH_SHARE:.0%} of {gpu.memory_gb_per_second:g} GB/s to memory, of {gpu.link_gb_per_second:g} "
        f"within a node of {gpu.per_node}, and of {gpu.network_gb_per_second:g} a GPU between nodes",
        "no time for evaluation, saving or failures",
    ]


def _search_lines(typed: Config, options: Sequence[Option], budget: Budget) -> list[str]:
    if not options:
        return ["The search found no layout that fits."]
    rows = [["", "TP", "CP", "PP", "DP", "micro", "recompute", "precision", "needed", "s/step", "tokens/s"]]
    rows[0] += ["days"] * bool(budget.tokens) + ["cost"] * bool(budget.tokens and budget.price)
    for place, (_, plan, timing) in enumerate(options, 1):
        config, parallel = plan.config, plan.config.parallel
        virtual = parallel.virtual_stages(config.model.num_layers)
        sizes = parallel.tp, parallel.cp, f"{parallel.pp}x{virtual}".removesuffix("x1"), parallel.dp
        recomputed = "+".join(config.compute.recomputed) or config.compute.recompute_granularity or "none"
        row = [str(place), *map(str, sizes), str(config.batch.micro_batch_size), recomputed, _precision(plan)]
        row += [size_text(plan.needed_bytes), f"{timing.step_seconds:.3g}", f"{timing.tokens_per_second:,.0f}"]
        totals = _totals(plan, timing, budget)
        rows.append(row + [_figure(totals[key]) for key in ("estimated_days", "estimated_cost") if key in totals])
    edits = [f"  {place}: {instructions(typed, way.changes) or 'as it is'}" for place, way in enumerate(options, 1)]
    whole = command_line(typed.replace(**options[0].changes))
    title = "Layouts that fit, by estimated speed:"
    return [title, *_table(rows), "", "To use one:", *edits, "", "All the flags of the first:", f"  {whole}"]


def _plan_fields(plan: Plan, timing: Estimate, budget: Budget) -> dict[str, Any]:
    use = plan.largest_rank.memory
    return {
        **dataclasses.asdict(use),
        "margin_bytes": plan.needed_bytes - use.peak_bytes,
        "fits": plan.fits,
        "cached_layers": max(rank.cached_layers for rank in plan.ranks),
        "gpus": plan.config.parallel.world_size,
        "gpu_memory_bytes": plan.gpu.memory_bytes,
        "estimated_step_seconds": timing.step_seconds,
        "estimated_tokens_per_second": timing.tokens_per_second,
        "estimated_utilisation": _utilisation(plan, timing),
        **_totals(plan, timing, budget),
    }


def _heading(plan: Plan) -> str:
    config, parallel = plan.config, plan.config.parallel
    batch = f"{microbatch_count(config)} x {config.batch.micro_batch_size} x {config.data.seq_length} tokens"
    layout = f"TP {parallel.tp}, CP {parallel.cp}, PP {parallel.pp}, DP {parallel.dp}"
    return f"{parallel.world_size} x {plan.gpu.name}: {layout}; {_precision(plan)}; {batch} on each replica"


def _precision(plan: Plan) -> str:
    config, precision = plan.config, plan.config.precision
    fp8 = precision.fp8_format and has_fp8_gemm(config, plan.gpu)
    narrow = config.bf16_gradients or {config.optimizer.exp_avg_dtype, config.optimizer.exp_avg_sq_dtype} != {"fp32"}
    extras = ["narrow state"] * narrow
    if fp8 and precision.fp8_weight_cache:
        count = precision.fp8_weight_cache_layers
        extras.append("cache" if count is None else f"cache of {count} layers")
    extras += ["FP8 activations"] * (precision.saves_fp8 and not fp8)
    return ", ".join(["FP8" if fp8 else precision.dtype_name.upper(), *extras])


def _utilisation(plan: Plan, timing: Estimate) -> float:
    peak = plan.config.parallel.world_size * plan.gpu.bf16_tflops * 1e12
    return timing.tokens_per_second * flops_per_token(plan.config) / peak


def _totals(plan: Plan, timing: Estimate, budget: Budget) -> dict[str, float]:
    if not budget.tokens:
        return {}
    hours = budget.tokens / timing.tokens_per_second / 3600
    gpu_hours = hours * plan.config.parallel.world_size
    cost = {"estimated_cost": gpu_hours * budget.price} if budget.price else {}
    return {"estimated_days": hours / 24, "estimated_gpu_hours": gpu_hours, **cost}


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _listed(title: str, items: Sequence[str]) -> list[str]:
    return [title, *(f"  - {item}" for item in items)] if items else []


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(["", label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip() for label, *cells in rows
    ]

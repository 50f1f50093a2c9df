"""Hold a real run against its own card: tune it before it allocates, and explain it if it runs out of memory."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist

from megafp8.config import Config
from megafp8.console import warn_alone
from megafp8.errors import RunFailed
from megafp8.hardware import Gpu, gpu_like
from megafp8.planner.estimate import estimate
from megafp8.planner.host import fits_this_node, require_host_memory
from megafp8.planner.imbalance import imbalance_as_a_cause
from megafp8.planner.parts import Parts
from megafp8.planner.plan import Plan, plan_with_cache_fitted
from megafp8.planner.report import advice_lines, faster_line, memory_lines
from megafp8.planner.search.advice import advice
from megafp8.planner.search.choices import Option
from megafp8.planner.search.faster import faster_ways, fp8_warning

SHRINK = 0.9  # After a failure that the plan did not foresee, advise what needs at most this share of the plan.


class Tuning(NamedTuple):
    """What a look at the card has settled, before the run allocates."""

    cached_layers: int | None  # The value of --fp8-weight-cache-layers.
    notes: tuple[str, ...] = ()  # For the start-up summary.
    host_bytes: tuple[int, ...] = ()  # What one GPU offloads, by pipeline rank.


class OutOfMemory(RunFailed, torch.OutOfMemoryError):
    """The command shows it without a traceback, and a program that calls `train` can catch it as PyTorch's."""


@contextmanager
def explained_if_out_of_memory(config: Config) -> Iterator[None]:
    """Surrounds the work of a run, whose settled configuration this is."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        if config.compute.device != "cuda":
            raise
        _explain(config, _rank(), error)
        raise OutOfMemory(f"Rank {_rank()} ran out of GPU memory. The report above says what to change.") from None


def tuned_for_card(config: Config) -> Tuning:
    """Size the weight cache, name faster flags, and warn. It plans every stage, so only rank 0 does the work."""
    if config.compute.device == "cpu" and _rank() == 0:
        require_host_memory(config)
    offloads = bool(config.parallel.offloaded)
    if config.compute.device != "cuda" or _rank() != 0 or (config.eval.skip_train and not offloads):
        return Tuning(config.precision.fp8_weight_cache_layers)
    plan = plan_with_cache_fitted(config, this_card())
    host_bytes = tuple(plan.host_bytes) if offloads else ()
    if config.eval.skip_train:
        return Tuning(config.precision.fp8_weight_cache_layers, host_bytes=host_bytes)
    try:
        notes = _advise(config, plan)
    except Exception as error:  # It tries other flags than the run's, and what fails there must not stop the run.
        notes = [f"the planner has no advice for this run: {error}"]
    return Tuning(plan.config.precision.fp8_weight_cache_layers, tuple(notes), host_bytes)


def _advise(config: Config, plan: Plan) -> list[str]:
    """Returns notes for the summary. A run that will not fit may never print that, so it is warned at once."""
    parts, notes = Parts(plan.gpu), []
    if plan.fits:
        timing = estimate(plan.config, parts)
        for way in faster_ways(config, plan, parts):
            if _host_allows(way.option):
                notes.append(f"faster, and it still fits: {faster_line(config, timing, way)}")
    else:
        ways = advice_lines(config, list(filter(_host_allows, advice(plan.config, parts))))
        warn_alone("\n".join(["This run will probably run out of GPU memory.", *memory_lines(plan), *ways]))
    if warning := fp8_warning(plan.config, parts):
        notes.append(f"warning: {warning}")
    return notes


def _host_allows(way: Option) -> bool:
    return not way.plan.config.parallel.offloaded or fits_this_node(way.plan.host_bytes)


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def _explain(config: Config, rank: int, error: BaseException) -> None:
    """Any rank may be the only one that failed, so each speaks for itself. This needs no device memory."""
    plan = plan_with_cache_fitted(config, card := this_card())
    lines = [f"Rank {rank} ran out of GPU memory. PyTorch said: {error}", "The plan for this run:", *memory_lines(plan)]
    imbalance = imbalance_as_a_cause(config)
    lines += imbalance
    if plan.fits:
        lines.append(
            f"{'Or' if imbalance else 'So'} the cause may lie outside the step. Look for other processes on the card "
            "with nvidia-smi, and try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True against fragmentation."
        )
        card = dataclasses.replace(card, memory_bytes=int(SHRINK * plan.needed_bytes))
    warn_alone("\n".join(lines))  # At once: the advice takes longer, and the launcher may not wait for it.
    warn_alone("\n".join(advice_lines(config, list(filter(_host_allows, advice(config, Parts(card)))))))


def this_card() -> Gpu:
    """The current device's memory and FP8 support, with the speeds of the known card most like it."""
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    known = gpu_like(card.name)
    fp8_tflops = (known.fp8_tflops or 2 * known.bf16_tflops) if (card.major, card.minor) >= (8, 9) else 0
    return dataclasses.replace(
        known,
        name=card.name,
        memory_bytes=card.total_memory,
        fp8_tflops=fp8_tflops,
        block_scales=card.major == 9,
        capability=card.major,
    )

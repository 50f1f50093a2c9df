"""Hold a real run against its own card: tune it before it allocates, and explain it if it runs out of memory."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist

from megafp8.config import Config
from megafp8.console import warn_alone
from megafp8.errors import RunFailed, UserError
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
        try:
            _explain(config, _rank(), error)
        except Exception as failure:  # It must not take the place of the cause.
            warn_alone(f"PyTorch said: {error}\nThe planner cannot say what to change: {_described(failure)}")
        raise OutOfMemory(f"Rank {_rank()} ran out of GPU memory. The report above says what to change.") from None


def tuned_for_card(config: Config) -> Tuning:
    """Size the weight cache, name faster flags, and warn. It plans every stage, so only rank 0 does the work.

    A mistake in the flags is refused here. Any other failure is the planner's own, and must not stop the run.
    """
    if config.compute.device == "cpu" and _rank() == 0:
        require_host_memory(config)
    offloads = bool(config.parallel.offloaded)
    if config.compute.device != "cuda" or _rank() != 0 or (config.eval.skip_train and not offloads):
        return Tuning(config.precision.fp8_weight_cache_layers)
    try:
        plan = plan_with_cache_fitted(config, this_card())
    except UserError:
        raise
    except Exception as error:
        return _without_a_plan(config, error)
    host_bytes = tuple(plan.host_bytes) if offloads else ()
    if config.eval.skip_train:
        return Tuning(config.precision.fp8_weight_cache_layers, host_bytes=host_bytes)
    try:
        notes = _advise(config, plan)
    except Exception as error:  # It tries other flags than the run's, so even a refusal is no reason to stop.
        notes = [f"the planner has no advice for this run: {_described(error)}"]
    return Tuning(plan.config.precision.fp8_weight_cache_layers, tuple(notes), host_bytes)


def _without_a_plan(config: Config, error: Exception) -> Tuning:
    precision = config.precision
    notes = [f"warning: this run's memory was not checked, since the planner failed: {_described(error)}"]
    if precision.fp8_weight_cache and precision.fp8_weight_cache_layers is None:
        return Tuning(0, (*notes, "so no FP8 weights are cached, unless you give --fp8-weight-cache-layers"))
    return Tuning(precision.fp8_weight_cache_layers, tuple(notes))


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _advise(config: Config, plan: Plan) -> list[str]:
    """Returns notes for the summary. A run that will not fit may never print that, so it is warned at once."""
    parts, notes = Parts(plan.gpu), []
    if plan.fits:
        timing = estimate(plan.config, parts)
        for way in faster_ways(config, plan, parts):
            if _host_allows(way.option):
                notes.append(f"faster, and it still fits: {faster_line(config, timing, way)}")
    else:
        warn_alone("\n".join(["This run will probably run out of GPU memory.", *memory_lines(plan)]))
        _say_what_fits(config, advice(plan.config, parts))
    if warning := fp8_warning(plan.config, parts):
        notes.append(f"warning: {warning}")
    return notes


def _say_what_fits(config: Config, ways: list[Option]) -> None:
    warn_alone("\n".join(advice_lines(config, list(filter(_host_allows, ways)))))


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
    _say_what_fits(config, advice(config, Parts(card)))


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

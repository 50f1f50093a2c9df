"""The global batch size as a function of the samples consumed, and the run length that follows."""

import bisect
import itertools
import re
from dataclasses import dataclass
from typing import NamedTuple

from megafp8.arithmetic import ceil_div
from megafp8.config.config import Config
from megafp8.config.length import SUFFIXES
from megafp8.config.limits import MAX_BATCH, MAX_BATCH_SIZES, MAX_SAMPLES
from megafp8.errors import UserError


class Progress(NamedTuple):
    iterations: int  # Steps taken.
    consumed: int  # Samples consumed after them.


@dataclass(frozen=True)
class BatchSchedule:
    """`sizes[i]` applies once `thresholds[i]` samples are consumed."""

    thresholds: tuple[int, ...]
    sizes: tuple[int, ...]
    iterations: int  # Steps in the run.
    samples: int  # Samples that the run asks the data for.

    @classmethod
    def of(cls, config: Config, iteration: int = 0, consumed: int = 0) -> "BatchSchedule":
        """A run that resumes after `iteration` steps and `consumed` samples may have had other batch sizes."""
        batch = config.batch
        unit = batch.micro_batch_size * config.parallel.dp
        steps = _named_steps(config) if batch.step_batch_size_schedule else _ramp(config, unit)
        if batch.decrease_batch_size_if_needed:
            steps = [(threshold, size // unit * unit or size) for threshold, size in steps]
        for _, size in steps:
            if size % unit:
                smaller = max(unit, size // unit * unit)
                raise UserError(
                    f"A global batch of {size} is not a multiple of --micro-batch-size {batch.micro_batch_size} times "
                    f"{config.parallel.dp} data-parallel ranks. Use {smaller} or {smaller + unit}."
                )
        thresholds, sizes = zip(*steps, strict=True)
        length = _length_in_samples(config, first_batch=sizes[0])
        if length is None:
            iterations = batch.train_iters or 0
            samples = _walk(steps, consumed=0, iterations=iterations).consumed
            if samples > MAX_SAMPLES:
                raise UserError(
                    f"--train-iters {iterations} takes {samples:,} samples, over the limit of {MAX_SAMPLES:,}. "
                    "Shorten the run."
                )
            return cls(thresholds, sizes, iterations, samples)
        left, consumed = _walk(steps, consumed, samples=length)
        # Only under a step schedule does Megatron take a last batch that runs past the end.
        if batch.step_batch_size_schedule and consumed < length:
            left += 1
        return cls(thresholds, sizes, iterations=iteration + left, samples=length)

    @property
    def final_size(self) -> int:
        return self.sizes[-1]

    def size_at(self, consumed_samples: int) -> int:
        return self.sizes[bisect.bisect_right(self.thresholds, consumed_samples) - 1]

    def samples_after(self, iterations: int, consumed: int = 0) -> int:
        steps = list(zip(self.thresholds, self.sizes, strict=True))
        return _walk(steps, consumed, iterations=iterations).consumed

    def steps_within(self, samples: int, consumed: int = 0) -> int:
        """The whole batches that so many more samples make."""
        steps = list(zip(self.thresholds, self.sizes, strict=True))
        return _walk(steps, consumed, samples=consumed + samples).iterations


def _length_in_samples(config: Config, first_batch: int) -> int | None:
    """None if the run's length is in steps."""
    tokens, seq_length = config.length.train_tokens, config.data.seq_length
    if tokens is None:
        return config.batch.train_samples
    if tokens < first_batch * seq_length:
        raise UserError(
            f"--train-tokens {tokens} is less than one step of {first_batch} x {seq_length} tokens. "
            "Raise it; 300B is 300 billion."
        )
    if tokens // seq_length > MAX_SAMPLES:
        raise UserError(f"--train-tokens {tokens} is over the limit of {MAX_SAMPLES:,} samples. Shorten the run.")
    return tokens // seq_length


def _walk(
    steps: list[tuple[int, int]], consumed: int, iterations: int | None = None, samples: int | None = None
) -> Progress:
    """From `consumed` samples on, take whole batches for so many `iterations`, or up to so many `samples`.

    `steps` holds (threshold, size) pairs. All the batches of one size are taken at once: as many as the limits allow,
    and no more than it takes to reach the next threshold.
    """
    taken = 0
    for index, (threshold, size) in enumerate(steps):
        if consumed < threshold:
            break
        limits = [] if iterations is None else [iterations - taken]
        if samples is not None:
            limits.append(max(0, samples - consumed) // size)
        if index + 1 < len(steps):
            limits.append(max(0, ceil_div(steps[index + 1][0] - consumed, size)))
        batches = min(limits)
        taken += batches
        consumed += batches * size
    return Progress(taken, consumed)


def _ramp(config: Config, unit: int) -> list[tuple[int, int]]:
    final = config.batch.global_batch_size or unit
    ramp = config.batch.rampup_batch_size
    if not ramp:
        return [(0, final)]
    if len(ramp) != 3 or not 0 < ramp[0] <= final or ramp[1] < 1 or (final - ramp[0]) % ramp[1]:
        raise UserError(
            f"--rampup-batch-size {' '.join(map(str, ramp))} must be START INCREMENT SAMPLES, "
            f"with whole increments from START up to --global-batch-size {final}."
        )
    start, increment, samples = ramp
    count = (final - start) // increment
    if count > MAX_BATCH_SIZES:
        raise UserError(
            f"--rampup-batch-size makes {count:,} increments, over the limit of {MAX_BATCH_SIZES:,}. Make them larger."
        )
    return [(ceil_div(index * samples, max(count, 1)), start + index * increment) for index in range(count + 1)]


def _named_steps(config: Config) -> list[tuple[int, int]]:
    batch = config.batch
    if batch.rampup_batch_size:
        raise UserError("Give --rampup-batch-size or --step-batch-size-schedule, not both.")
    steps = []
    for entry in re.findall(r"[^\s,'\"]+", " ".join(batch.step_batch_size_schedule)):
        match = re.fullmatch(r"(\d{1,38}(?:\.\d*)?)([KMBT]?):([1-9]\d{0,38})", entry.upper())
        if not match:
            raise UserError(f"--step-batch-size-schedule has {entry!r}. Write each entry as TOKENS:BATCH, as 2.4B:320.")
        number, suffix, size = match.groups()
        if int(size) > MAX_BATCH:
            raise UserError(f"--step-batch-size-schedule has {entry}, over the limit of {MAX_BATCH:,} samples a step.")
        tokens = round(float(number) * SUFFIXES[suffix])
        steps.append((tokens // config.data.seq_length, int(size)))
    steps.sort(key=lambda step: step[0])
    if not steps or steps[0][0] != 0:
        raise UserError("--step-batch-size-schedule must start at 0 tokens, as in 0:16.")
    for (threshold, size), (next_threshold, next_size) in itertools.pairwise(steps):
        if threshold == next_threshold and size != next_size:
            raise UserError(
                f"--step-batch-size-schedule starts batches of both {size} and {next_size} at sample {threshold:,}. "
                "Its thresholds count tokens; keep one entry, or move them apart."
            )
    if batch.global_batch_size not in (None, steps[-1][1]):
        raise UserError(
            f"--step-batch-size-schedule ends at {steps[-1][1]}, but --global-batch-size is "
            f"{batch.global_batch_size}. Make them equal, or drop --global-batch-size."
        )
    return steps

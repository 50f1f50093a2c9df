"""The phases into which --phase-transition-iterations cuts a run. Each launch trains in one, on data built for it."""

import bisect
import re
from collections.abc import Iterator
from typing import NamedTuple

from megafp8.config.batches import BatchSchedule
from megafp8.config.config import Config

FLAG = "--phase-transition-iterations"


class RunPhase(NamedTuple):
    number: int  # From 1.
    total: int  # The run's number of phases.
    steps: range  # Counted from 1.
    samples: range  # Positions in the training stream.


def transitions(config: Config) -> list[int]:
    """In order. One at the run's last step, or past it, is none."""
    text = config.data.phase_transition_iterations
    if not text or config.eval.skip_train:
        return []
    last = BatchSchedule.of(config).iterations
    return sorted({step for step in map(int, text.split(",")) if 0 < step < last})


def phase_at(config: Config, position: int) -> RunPhase | None:
    """The one that reads this position of the training stream; the last one past the end. None in a run of one."""
    if not (steps := transitions(config)):
        return None
    batches = BatchSchedule.of(config)
    starts = [0, *(step * batches.final_size for step in steps)]
    index = bisect.bisect_right(starts, position) - 1
    after, until = [0, *steps, batches.iterations][index : index + 2]
    end = [*starts, batches.samples][index + 1]
    return RunPhase(index + 1, len(starts), range(after + 1, until + 1), range(starts[index], end))


def phase_problems(config: Config) -> Iterator[str]:
    text, batch = config.data.phase_transition_iterations, config.batch
    if not text or config.eval.skip_train:
        return
    if not all(re.fullmatch(r"\s*[0-9]{1,38}\s*", word) for word in text.split(",")):
        yield f"{FLAG} {text[:100]} must be steps with commas between them, as in 1000,5000."
    if batch.rampup_batch_size or batch.step_batch_size_schedule:
        growing = "--rampup-batch-size" if batch.rampup_batch_size else "--step-batch-size-schedule"
        yield f"{FLAG} needs one global batch size throughout. Drop it, or {growing}."
    others = {"--sft": config.data.sft, "--dataloader-type cyclic": config.data.dataloader_type == "cyclic"}
    for name, is_given in others.items():
        if is_given:
            yield f"{FLAG} does not work with {name}. Stop with --exit-interval, and resume with other data."

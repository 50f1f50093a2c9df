"""Take one step: read its batch, compute the gradients, and decide whether they are fit to apply."""

import contextlib
import time
from collections.abc import Callable, Sequence

from megafp8.console import say
from megafp8.data.loader import Microbatch
from megafp8.engine import Outcome
from megafp8.engine.memory import measured
from megafp8.errors import UserError
from megafp8.training.guards.spikes import SpikeGuard
from megafp8.training.guards.stragglers import Stragglers, extremes
from megafp8.training.logs.reporter import Reporter
from megafp8.training.run import Run


class Stepper:
    """All ranks call each method together."""

    def __init__(self, run: Run, reporter: Reporter) -> None:
        self._run, self._reporter, self._config = run, reporter, run.config
        self._stragglers = Stragglers(run.engine.grid, run.engine.runtime.device)
        self._measured = False
        self.reset()

    def reset(self) -> None:
        """Start from the run's progress, which a checkpoint has just given it."""
        progress = self._run.progress
        self.guard = SpikeGuard(**progress.extras.get("spikes", {"last_update": progress.iteration}))
        self.non_finite_steps = 0  # In a row, apart from FP16's search for its loss scale.
        self._ahead: tuple[tuple[int, int], list[Microbatch]] | None = None

    def pass_over(self, reason: str) -> None:
        """Count a step and consume its samples, without reading them."""
        self._advance()
        self._reporter.event("skip", reason)

    def step(self, votes: Callable[[], Sequence[bool]]) -> list[bool]:
        """Returns, for each of `votes`, whether any rank cast it. They cost no message or host read of their own."""
        run, progress, started = self._run, self._run.progress, time.perf_counter()
        microbatches, scale = self._batch(), run.loss_scale.value
        size = self._advance()
        statistics, interval = run.engine.model.fp8.statistics, self._config.precision.fp8_stats_interval
        statistics.active = observed = bool(interval and progress.iteration % interval == 0)
        memory_watch = contextlib.nullcontext() if self._measured else measured(run.engine)
        with memory_watch as memory, self._stragglers.timed(progress.iteration):
            # The votes come first. Their system calls would wait for the loader's thread, once that is woken.
            outcome = run.engine.compute_gradients(
                microbatches, progress.iteration, scale, lambda: (*votes(), not self._read_ahead())
            )
        statistics.active, self._measured = False, True
        if outcome.votes[-1]:
            self._ahead = None  # All ranks will read it again, together, and agree on the error.

        rates, reason = run.schedule.at(progress.trained_samples), self._reason_to_skip(outcome, size)
        if reason is None:
            progress.adam_steps += 1
            progress.trained_samples += size
            self.guard.last_update = progress.iteration
            run.engine.apply(outcome, progress.adam_steps, rates)
        self._reporter.step(outcome, rates, size, scale, time.perf_counter() - started, applied=reason is None)
        if reason:
            self._reporter.event("skip", reason)
        if memory:
            self._reporter.memory(memory)
        if observed:
            self._reporter.fp8_statistics()
        self._name_stragglers()
        return [bool(count) for count in outcome.votes[:-1]]

    def _advance(self) -> int:
        progress = self._run.progress
        size = self._run.batches.size_at(progress.consumed_samples)
        progress.iteration += 1
        progress.consumed_samples += size
        return size

    def _reason_to_skip(self, outcome: Outcome, size: int) -> str | None:
        loss_scale, precision, control = self._run.loss_scale, self._config.precision, self._config.control
        expected, scale = loss_scale.may_fall(precision), loss_scale.value
        loss_scale.observe(not outcome.finite, precision)
        samples = f"megafp8 samples --start {self._run.progress.consumed_samples - size} --count {size}"
        if not outcome.finite and expected:
            return f"overflow at loss scale {scale:g}"
        if not outcome.finite:
            self.non_finite_steps += 1
            self.guard.streak += 1
            return f"the loss or a gradient is not finite (see {samples})"
        self.non_finite_steps = 0
        if not outcome.tokens:
            return "every token of the batch is masked"
        if spike := self.guard.judge(outcome.loss, outcome.grad_norm, control.spike_threshold):
            reason = f"a spike, with {spike} (see {samples})"
            if control.spike_action != "warn":
                return reason
            self._reporter.warning(reason)
        return None

    def _name_stragglers(self) -> None:
        if everyone := self._stragglers.collect(self._run.progress.iteration):
            for reason in self._stragglers.newly_slow(everyone):
                self._reporter.warning(reason)
            if self._config.log.log_straggler:
                say(self._run.control, extremes(everyone), last_rank=True)

    def _wanted(self) -> tuple[int, int]:
        start = self._run.progress.consumed_samples
        return start, self._run.batches.size_at(start)

    def _batch(self) -> list[Microbatch]:
        if self._ahead and self._ahead[0] == self._wanted():
            return self._ahead[1]
        with self._run.control.agreed():
            microbatches = self._read()
        return microbatches

    def _read(self) -> list[Microbatch]:
        assert self._run.streams.train
        return self._run.streams.train.microbatches(*self._wanted(), self._run.engine.grid.dp.rank)

    def _read_ahead(self) -> bool:
        """Take the next batch while the device is busy, and say whether that worked."""
        self._ahead = None
        if self._run.progress.iteration < self._run.batches.iterations:
            with contextlib.suppress(UserError):
                self._ahead = self._wanted(), self._read()
        return self._ahead is not None

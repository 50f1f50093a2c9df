"""The training loop, from the run down to one step. Every decision in it follows from values that all ranks share."""

import contextlib
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from megafp8.checkpoint.interface import PartStates
from megafp8.checkpoint.save import Saver
from megafp8.console import say
from megafp8.engine import Outcome
from megafp8.engine.memory import measured, measured_too
from megafp8.errors import RunFailed
from megafp8.training.batches import BatchReader, UnreadableBatch
from megafp8.training.callbacks import Callbacks
from megafp8.training.evaluation import evaluate
from megafp8.training.guards.rollback import STREAK, Rollbacks
from megafp8.training.guards.spikes import SpikeGuard
from megafp8.training.guards.stopping import Requests
from megafp8.training.guards.stragglers import Stragglers
from megafp8.training.guards.weight_checks import require_equal_replicas, require_finite_weights
from megafp8.training.lineage import Lineage
from megafp8.training.logs.fp8_audit import Fp8AuditLog
from megafp8.training.logs.layer_statistics import LayerStatisticsLog
from megafp8.training.logs.profiling import Profiler
from megafp8.training.logs.reporter import Reporter, StepFacts
from megafp8.training.origin import advice_on_extending
from megafp8.training.run import Run


class Votes(NamedTuple):
    """What one rank may know and all must act on. They cost no message or host read of their own."""

    stop: bool = False
    save_file: bool = False
    still_writing: bool = False  # Its part of a save in the background.
    batch_unread: bool = False


class _OpenSave(NamedTuple):
    reason: str
    protected: Collection[int]  # The steps that pruning must spare.


class Trainer:
    """All ranks call each method together."""

    def __init__(self, run: Run, reporter: Reporter, requests: Requests, after_save: Callable[[], None]) -> None:
        config, device = run.config, run.engine.runtime.device
        self._run = run
        self._config = config
        self._reporter = reporter
        self._requests = requests
        self._after_save = after_save
        self._batches = BatchReader(run)
        self._stragglers = Stragglers(run.engine.grid, device)
        self._profiler = Profiler(config, run.control.rank, device)
        own_callbacks = [LayerStatisticsLog(run, reporter.metrics), self._profiler]
        self._callbacks = Callbacks(own_callbacks, config.user_code.callbacks, run, requests, reporter.metrics)
        self._audit = Fp8AuditLog(run, reporter)
        self._lineage = Lineage(run)
        self._rollbacks = Rollbacks(run, self._lineage)
        self._rolls_back = config.control.spike_action == "rollback"
        self._listed_steps = frozenset(config.control.iterations_to_skip)
        self._memory_measured = False
        self._saver = None
        if folder := self._lineage.root:
            self._saver = Saver(folder, config, run.engine.grid, run.tokenizer.files(), run.flags)
        # The step whose state is in the folder, or on its way there. That may be another program's checkpoint.
        step = run.progress.iteration
        is_saved = (run.resumed and run.origin.goes_on) or step in self._lineage.saved_steps(since=step)
        self._saved_at = step if is_saved else None
        self._open_save: _OpenSave | None = None
        self._exit_due = False
        self.load_state_dict(run.progress.extras)

    def state_dict(self) -> PartStates:
        """Of the parts that the trainer holds. `Run.snapshot` adds the others."""
        states = PartStates(
            spikes=self._spikes.state_dict(),
            rollbacks=self._rollbacks.state_dict(),
            owes_evaluation=self._owes_evaluation,
            wandb_id=self._reporter.metrics.wandb_id,
        )
        if callbacks := self._callbacks.state_dict():
            states["callbacks"] = callbacks
        if self._audit.levels:
            states["fp8_audit"] = dict(self._audit.levels)
        return states

    def load_state_dict(self, states: PartStates) -> None:
        """At the start, and after a rollback. The list of rollbacks and the outputs outlast that."""
        self._spikes = SpikeGuard.restored(states.get("spikes"), self._run.progress.iteration)
        self._owes_evaluation = states.get("owes_evaluation", False)
        self._callbacks.load_state_dict(states.get("callbacks", {}))
        self._audit.levels = dict(states.get("fp8_audit", {}))
        self._non_finite_steps = 0  # In a row, apart from FP16's search for its loss scale.
        self._save_due: str | None = None  # The reason for a save that is waiting for a finite step.
        self._batches.forget()

    # The run.

    def run_to_end(self) -> None:
        run, requests = self._run, self._requests
        trains = not self._config.eval.skip_train
        if (
            trains
            and self._saved_at is not None
            and self._saved_at >= run.batches.iterations
            and requests.present("DONE")
        ):
            say(run.control, f"megafp8: this run is done. {advice_on_extending(self._config.checkpoint)}")
            return
        requests.remove("DONE")
        self._rollbacks.settle_folder()
        self._reporter.launch()
        self._callbacks.call("on_start")
        first_step = run.progress.iteration
        try:
            with contextlib.closing(self._profiler):
                finished = self._train() if trains else True
        except (RunFailed, UnreadableBatch) as error:
            self._finish_save()  # That state was sound when it was copied.
            has_sound_steps = run.progress.iteration > first_step and not self._non_finite_steps
            if isinstance(error, UnreadableBatch) and has_sound_steps:
                self._save("a batch that cannot be read")
            self._reporter.event("stop", str(error).partition(". ")[0])
            raise
        if finished and all(self._evaluate(kind, requests.all_stop, final=True) for kind in ("valid", "test")):
            requests.write_done(run.progress.iteration)
        elif finished:
            self._reporter.event("stop", requests.stop_reason())
        self._callbacks.call("on_end")

    def _train(self) -> bool:
        """Returns False if the run was stopped before its end."""
        run, requests = self._run, self._requests
        if requests.all_stop() or not self._evaluate_if_owed(may_stop=True):
            self._reporter.event("stop", requests.stop_reason())
            return False
        asked = self._callbacks.requests()
        if asked.save:
            self._save("a callback")
        if asked.stop:
            self._reporter.event("stop", "a callback")
            return False
        if self._rolls_back and not self._rollbacks.targets(since=run.progress.iteration):
            self._saved_at = None
            self._save("a first checkpoint for --spike-action rollback")
        while run.progress.iteration < run.batches.iterations:
            step = run.progress.iteration + 1
            if step in self._listed_steps:
                votes = self._pass_over("--iterations-to-skip")
            elif self._rollbacks.skips(step):
                votes = self._pass_over("a rollback passes over its samples")
            else:
                votes = self.step()
            if self._after_step(votes):
                return False
        self._save("the end of the run", protect=False)
        return True

    # One step.

    def step(self) -> Votes:
        """Read a batch, compute its gradients, judge them, update the weights, and report."""
        run, progress, engine = self._run, self._run.progress, self._run.engine
        started = time.perf_counter()
        microbatches = self._batches.next()
        samples = self._count_step()
        self._callbacks.call("before_step")

        loss_scale = run.loss_scale.value
        memory_watch = contextlib.nullcontext() if self._memory_measured else measured(engine)
        with memory_watch as memory, self._audit.if_due(progress.iteration), self._stragglers.timed(progress.iteration):
            outcome = engine.compute_gradients(microbatches, progress.iteration, loss_scale, self._vote)
        self._memory_measured = True
        votes = Votes(**outcome.votes)
        if votes.batch_unread:
            self._batches.forget()

        facts = StepFacts(outcome, run.schedule.at(progress.trained_samples), samples, loss_scale)
        reason_to_skip = self._reason_to_skip(outcome, samples)
        if not reason_to_skip:
            self._callbacks.call("before_update", self._reporter.train_row(facts))
            progress.adam_steps += 1
            progress.trained_samples += samples
            self._spikes.last_update = progress.iteration
            with measured_too(engine, memory):
                engine.apply(outcome, progress.adam_steps, facts.rates)

        row = self._reporter.step(facts, time.perf_counter() - started, applied=not reason_to_skip)
        if reason_to_skip:
            self._reporter.event("skip", reason_to_skip)
        if memory:
            self._reporter.memory(memory)
        self._callbacks.call("after_step", row)
        self._name_stragglers()
        if not votes.still_writing:
            self._finish_save()
        return votes

    def _pass_over(self, reason: str) -> Votes:
        """Count a step and consume its samples, without reading them."""
        self._count_step()
        self._reporter.event("skip", reason)
        return Votes()

    def _count_step(self) -> int:
        """Returns its number of samples."""
        progress = self._run.progress
        samples = self._run.batches.size_at(progress.consumed_samples)
        progress.iteration += 1
        progress.consumed_samples += samples
        progress.consumed_tokens += samples * self._config.data.seq_length
        return samples

    def _vote(self) -> dict[str, bool]:
        """While the device is busy. The batch comes last, since system calls would wait for the loader's thread."""
        return Votes(
            stop=self._requests.wants_stop(),
            save_file=self._requests.wants_save(),
            still_writing=bool(self._saver and self._saver.writing),
            batch_unread=not self._batches.read_ahead(),
        )._asdict()

    def _reason_to_skip(self, outcome: Outcome, samples: int) -> str | None:
        """Why the gradients are not fit to apply, if they are not."""
        loss_scale, precision, control = self._run.loss_scale, self._config.precision, self._config.control
        overflow_expected, scale = loss_scale.may_fall(precision), loss_scale.value
        loss_scale.observe(overflowed=not outcome.finite, config=precision)
        batch = f"megafp8 samples --start {self._run.progress.consumed_samples - samples} --count {samples}"
        if not outcome.finite and overflow_expected:
            return f"overflow at loss scale {scale:g}"
        if not outcome.finite:
            self._non_finite_steps += 1
            self._spikes.streak += 1
            return f"the loss or a gradient is not finite (see {batch})"
        self._non_finite_steps = 0
        if not outcome.tokens:
            return "every token of the batch is masked"
        if spike := self._spikes.judge(outcome.loss, outcome.grad_norm, control.spike_threshold):
            reason = f"a spike, with {spike} (see {batch})"
            if control.spike_action != "warn":
                return reason
            self._reporter.warning(reason)
        return None

    def _name_stragglers(self) -> None:
        if judgement := self._stragglers.judge(self._run.progress.iteration):
            for reason in judgement.warnings:
                self._reporter.warning(reason)
            if self._config.log.log_straggler:
                say(self._run.control, judgement.extremes, last_rank=True)

    # Between steps.

    def _after_step(self, votes: Votes) -> bool:
        """Roll back, check, evaluate, save and stop as is due. Returns whether the run has stopped."""
        config, iteration = self._config, self._run.progress.iteration
        if self._rolls_back and self._spikes.streak >= STREAK:
            self._roll_back()
            if votes.stop:  # The checkpoint that it went back to is all there is to save.
                self._reporter.event("stop", self._requests.stop_reason())
            return votes.stop
        if self._non_finite_steps >= config.control.max_non_finite_steps:
            raise self._not_finite()
        if _at(iteration, config.control.check_weight_hash_across_dp_replicas_interval):
            require_equal_replicas(self._run.engine, iteration)

        evaluates = _at(iteration, config.eval.eval_interval) and iteration >= config.eval.start_eval_at_iter
        self._owes_evaluation = evaluates
        cut_short = not self._evaluate_if_owed(may_stop=not self._non_finite_steps)
        asked = self._callbacks.requests()

        if asked.save:
            self._save_due = "a callback"
        elif _at(iteration, config.checkpoint.save_interval):
            self._save_due = "--save-interval"
        self._exit_due |= _at(iteration, config.control.exit_interval)
        is_last = iteration == self._run.batches.iterations
        ends_phase = iteration == self._run.last_step
        if self._non_finite_steps and not ends_phase:
            return False  # The state is suspect, so saving and stopping wait for a finite step.
        if self._non_finite_steps > 1:  # A phase's data has none to wait for. A lone one is let pass.
            raise self._not_finite()

        stop_reason = None
        if votes.stop or cut_short:
            stop_reason = self._requests.stop_reason()
        elif ends_phase and not is_last:
            stop_reason = "--phase-transition-iterations"
        elif asked.stop and not is_last:
            stop_reason = "a callback"
        elif self._exit_due and not is_last:
            stop_reason = "--exit-interval"
        if stop_reason or votes.save_file:
            self._save(stop_reason or "the SAVE file")
        elif self._save_due and not is_last:
            self._save(self._save_due, background=config.checkpoint.async_save)
        if votes.save_file:
            self._requests.remove("SAVE")
        if stop_reason:
            self._reporter.event("stop", stop_reason)
        return stop_reason is not None

    def _evaluate_if_owed(self, may_stop: bool) -> bool:
        """A stop may cut it short. The checkpoint then says so, and the next launch makes up for it."""
        if self._owes_evaluation:
            interrupted = self._requests.all_stop if may_stop else lambda: False
            self._owes_evaluation = not self._evaluate("valid", interrupted, final=False)
        return not self._owes_evaluation

    def _evaluate(self, kind: str, interrupted: Callable[[], bool], final: bool) -> bool:
        """On "valid" or "test", if the run has that split. Returns False if it was `interrupted`."""
        stream = self._run.streams.valid if kind == "valid" else self._run.streams.test
        if stream is None:
            return True
        found = evaluate(self._run, stream, interrupted)
        if found is None:
            return False
        self._callbacks.call("after_evaluation", self._reporter.evaluation(kind, found, final))
        return True

    def _roll_back(self) -> None:
        self._finish_save()
        done = self._rollbacks.go_back(self._spikes.last_update)
        self.load_state_dict(self._run.progress.extras)
        self._saved_at = done.to_step
        self._reporter.event(
            "rollback",
            f"{STREAK} spikes in a row; back to step {done.to_step}, and passing over steps {done.first_step} to "
            f"{done.last_step} (see megafp8 samples --start {done.first_sample} --count {done.samples})",
            done.at_step,
        )
        self._evaluate_if_owed(may_stop=False)

    def _save(self, reason: str, background: bool = False, protect: bool = True) -> None:
        """At most once a step. A `background` save stays open until every rank has written its part."""
        run = self._run
        self._save_due = None
        self._finish_save()
        if not self._saver or self._saved_at == run.progress.iteration:
            return
        require_finite_weights(run.engine, run.progress.iteration)
        protected = self._rollbacks.protected(self._spikes.last_update) if self._rolls_back and protect else []
        progress, history = run.snapshot(self.state_dict()), run.line.extend(run.progress.iteration)
        self._saver.begin(run.engine.model, run.engine.optimizer, progress, history, background)
        self._saved_at = run.progress.iteration
        self._open_save = _OpenSave(reason, protected)
        if not background:
            self._finish_save()

    def _finish_save(self) -> None:
        save, self._open_save = self._open_save, None
        if self._saver and save:
            step = self._saver.finish()
            self._after_save()
            self._lineage.prune(save.protected)
            self._reporter.event("save", save.reason, step)

    def _not_finite(self) -> RunFailed:
        return RunFailed(
            f"The loss or gradient was not finite in {self._non_finite_steps} steps in a row, so nothing more "
            "was saved. Resume from an earlier checkpoint with a lower --lr or a wider precision."
        )


def _at(iteration: int, interval: int | None) -> bool:
    return interval is not None and iteration % interval == 0

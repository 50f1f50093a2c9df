"""The training loop. Every decision in it follows from values that all ranks share."""

import contextlib
import dataclasses
from pathlib import Path

from megafp8.checkpoint.lock import claimed
from megafp8.config import Config
from megafp8.console import say, warn
from megafp8.errors import RunFailed
from megafp8.parallel.launch import connected, pick_device, restore_connections
from megafp8.planner.fit import Tuner
from megafp8.training.evaluation import evaluate
from megafp8.training.guards.rollback import STREAK, Rollbacks
from megafp8.training.guards.signals import Signals
from megafp8.training.guards.stopping import Requests
from megafp8.training.guards.watchdog import stall_seconds, watched
from megafp8.training.guards.weight_checks import diverged_ranks
from megafp8.training.lineage import set_aside_later
from megafp8.training.logs.profiling import Profiler
from megafp8.training.logs.reporter import Reporter
from megafp8.training.logs.summary import summary
from megafp8.training.run import Run, build_run
from megafp8.training.saves import Saves
from megafp8.training.start import find_origin
from megafp8.training.stepper import Stepper


def run_job(config: Config, signals: Signals, before_allocating: Tuner | None = None) -> None:
    """Run the training that `config` describes, in one process or as one rank of a torchrun job."""
    signals.listen(config.control.exit_signal)
    connections = None if config.compute.device == "cpu" else restore_connections()
    device, save = pick_device(config.compute.device), config.checkpoint.save
    if connections and device.type == "cuda":
        config = config.replace(notes=(*config.notes, connections))
    with connected(config.parallel, device) as control, contextlib.ExitStack() as stack:
        requests = Requests(config, signals, control)
        if requests.all_stop():
            advice = f" Remove it from {save} to go on." * requests.present("STOP")
            say(control, f"megafp8: not starting, because of {requests.stop_reason()}.{advice}")
            return
        if save and not config.eval.skip_train:
            stack.enter_context(claimed(Path(save).expanduser(), control))
        run = build_run(config, find_origin(config, control), device, control, before_allocating)
        stack.callback(lambda: run.streams.close())
        say(control, summary(run))
        reporter = stack.enter_context(Reporter(run))
        if seconds := stall_seconds(run.config):
            stack.enter_context(watched(run.engine.grid, seconds, lambda: run.progress.iteration, reporter.stalled))
        if config.eval.skip_train:
            _evaluate_at_end(run, reporter, requests)
        else:
            _leave_later_steps(run)
            Loop(run, reporter, requests).run_to_end()
        run.engine.optimizer.drain()


def _leave_later_steps(run: Run) -> None:
    """A run that resumes from before the newest step in its folder starts another line of steps."""
    save, step = run.config.checkpoint.save, run.progress.iteration
    with run.control.agreed():
        if save and run.control.rank == 0 and (moved := set_aside_later(Path(save).expanduser(), step)):
            warn(run.control, f"The run goes on from step {step}. Later ones are now {', '.join(map(str, moved))}.")


def _evaluate_at_end(run: Run, reporter: Reporter, requests: Requests) -> bool:
    if all(evaluate(run, reporter, kind, True, requests.all_stop) for kind in ("valid", "test")):
        return True
    reporter.event("stop", requests.stop_reason())
    return False


class Loop:
    def __init__(self, run: Run, reporter: Reporter, requests: Requests) -> None:
        self._run, self._reporter, self._requests, self._config = run, reporter, requests, run.config
        self._stepper, self._saves, self._rollbacks = Stepper(run, reporter), Saves(run, reporter), Rollbacks(run)
        self._profiler = Profiler(run.config, run.control.rank, run.engine.runtime.device)
        self._rolls_back = run.config.control.spike_action == "rollback"
        self._listed = frozenset(run.config.control.iterations_to_skip)
        self._owes_evaluation: bool = run.progress.extras.get("owes_evaluation", False)
        self._save_due = self._exit_due = False

    def run_to_end(self) -> None:
        run, requests = self._run, self._requests
        if run.progress.iteration >= run.batches.iterations and requests.present("DONE"):
            say(run.control, "megafp8: this run is done. Raise --train-iters or --train-samples to extend it.")
            return
        requests.remove("DONE")
        try:
            with contextlib.closing(self._profiler):
                finished = self._train()
        except RunFailed as error:
            self._saves.finish()  # That state was sound when it was copied.
            self._reporter.event("stop", str(error).partition(". ")[0])
            raise
        if finished and _evaluate_at_end(run, self._reporter, requests):
            requests.write_done(run.progress.iteration)

    def _train(self) -> bool:
        """Returns False if the run was stopped before its end."""
        run, requests = self._run, self._requests
        if requests.all_stop() or not self._evaluate_if_owed(may_stop=True):
            self._reporter.event("stop", requests.stop_reason())
            return False
        if self._rolls_back and not self._rollbacks.targets():
            self._saves.saved_at = None
            self._save("a first checkpoint for --spike-action rollback")
        while run.progress.iteration < run.batches.iterations:
            stop, save_file = self._step()
            if self._after_step(stop, save_file):
                return False
        self._save("the end of the run", protect=False)
        return True

    def _step(self) -> tuple[bool, bool]:
        """Returns whether any rank asks to stop, and to save."""
        stepper, requests, step = self._stepper, self._requests, self._run.progress.iteration + 1
        if step in self._listed or self._rollbacks.skips(step):
            stepper.pass_over("--iterations-to-skip" if step in self._listed else "a rollback passes over its samples")
            return False, False
        with self._profiler.step(step):
            stop, save, writing = stepper.step(
                lambda: (requests.wants_stop(), requests.wants_save(), self._saves.writing)
            )
        if not writing:
            self._saves.finish()
        return stop, save

    def _after_step(self, stop: bool, save_file: bool) -> bool:
        """Check, evaluate and save as is due. Returns whether the run has stopped."""
        config, iteration = self._config, self._run.progress.iteration
        if self._rolls_back and self._stepper.guard.streak >= STREAK:
            self._roll_back()
            if stop:  # The checkpoint that it went back to is all there is to save.
                self._reporter.event("stop", self._requests.stop_reason())
            return stop
        if self._stepper.non_finite_steps >= config.control.max_non_finite_steps:
            raise self._not_finite()
        if _at(iteration, config.control.check_weight_hash_across_dp_replicas_interval):
            self._check_replicas()
        self._owes_evaluation = (
            _at(iteration, config.eval.eval_interval) and iteration >= config.eval.start_eval_at_iter
        )
        stop |= not self._evaluate_if_owed(may_stop=not self._stepper.non_finite_steps)
        self._save_due |= _at(iteration, config.checkpoint.save_interval)
        self._exit_due |= _at(iteration, config.control.exit_interval)
        last = iteration == self._run.batches.iterations
        if self._stepper.non_finite_steps and not last:
            return False  # The state is suspect, so saving and stopping wait for a finite step.
        if self._stepper.non_finite_steps > 1:  # At the end there is none to wait for. A lone one is let pass.
            raise self._not_finite()
        reason = self._requests.stop_reason() if stop else "--exit-interval" if self._exit_due and not last else None
        if reason or save_file:
            self._save(reason or "the SAVE file")
        elif self._save_due and not last:
            self._save("--save-interval", background=config.checkpoint.async_save)
        if save_file:
            self._requests.remove("SAVE")
        if reason:
            self._reporter.event("stop", reason)
        return reason is not None

    def _evaluate_if_owed(self, may_stop: bool) -> bool:
        """A stop may cut it short. The checkpoint then says so, and the next launch makes up for it."""
        if self._owes_evaluation:
            interrupted = self._requests.all_stop if may_stop else lambda: False
            self._owes_evaluation = not evaluate(self._run, self._reporter, "valid", False, interrupted)
        return not self._owes_evaluation

    def _save(self, reason: str, background: bool = False, protect: bool = True) -> None:
        guard = self._stepper.guard
        extras = {
            "spikes": dataclasses.asdict(guard),
            "rollbacks": [each._asdict() for each in self._rollbacks.history],
            "owes_evaluation": self._owes_evaluation,
            "wandb_id": self._reporter.metrics.wandb_id,
        }
        self._saves.finish()
        protected = self._rollbacks.protected(guard.last_update) if self._rolls_back and protect else []
        self._saves.begin(reason, extras, protected, background)
        self._save_due = False

    def _roll_back(self) -> None:
        self._saves.finish()
        done = self._rollbacks.go_back(self._stepper.guard.last_update)
        self._stepper.reset()
        self._saves.saved_at, self._save_due = done.to_step, False
        self._reporter.event(
            "rollback",
            f"{STREAK} spikes in a row; back to step {done.to_step}, and passing over steps {done.first_step} to "
            f"{done.last_step} (see megafp8 samples --start {done.first_sample} --count {done.samples})",
            done.at_step,
        )
        self._owes_evaluation = self._run.progress.extras.get("owes_evaluation", False)
        self._evaluate_if_owed(may_stop=False)

    def _check_replicas(self) -> None:
        if ranks := diverged_ranks(self._run.engine):
            raise RunFailed(
                f"After step {self._run.progress.iteration}, the weights on rank {', '.join(map(str, ranks))} differ "
                "from their data-parallel replicas', so nothing more was saved. Check that hardware, then resume."
            )

    def _not_finite(self) -> RunFailed:
        return RunFailed(
            f"The loss or gradient was not finite in {self._stepper.non_finite_steps} steps in a row, so nothing more "
            "was saved. Resume from an earlier checkpoint with a lower --lr or a wider precision."
        )


def _at(iteration: int, interval: int | None) -> bool:
    return interval is not None and iteration % interval == 0

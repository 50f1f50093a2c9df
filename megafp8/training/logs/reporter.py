"""Turn what happens in a run into Megatron's log lines, metrics rows and TensorBoard series."""

import dataclasses
import itertools
import math
import time
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

import torch

from megafp8.config import Config
from megafp8.console import say, size_text, warn
from megafp8.engine import Outcome
from megafp8.engine.memory import MemoryUse
from megafp8.model.inputs import LM_LOSS
from megafp8.model.outline import outline, untrained_names
from megafp8.optim import Rates
from megafp8.training.evaluation import Evaluation
from megafp8.training.logs.experts import expert_series, layer_rows
from megafp8.training.logs.metrics import Metrics
from megafp8.training.logs.pace import Pace
from megafp8.training.run import Run

SHOWN_SOURCES = 20  # In the log, after an evaluation.


class StepFacts(NamedTuple):
    """Of the step that the run has just counted."""

    outcome: Outcome
    rates: Rates
    samples: int
    loss_scale: float


@dataclass
class _Interval:
    """Sums over the steps since the last log line."""

    steps: int = 0
    seconds: float = 0.0
    tokens: int = 0
    applied: int = 0
    losses: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # Of the applied steps.
    non_finite: int = 0


class Reporter:
    """All ranks call each method together."""

    def __init__(self, run: Run, keep_rows: bool = False) -> None:
        self._run, self._config, self._control = run, run.config.log, run.control
        # Two jobs must not write to one W&B run, so an evaluation or a branch gets its own.
        same_run = run.origin.goes_on and not run.config.eval.skip_train
        wandb_id = run.progress.extras.get("wandb_id") if same_run else None
        with run.control.agreed():
            self.metrics = Metrics(run.config, run.control.rank == 0, wandb_id, keep_rows)
        self._pace = Pace(run, shows_bar=run.control.rank == run.control.size - 1 and not run.config.eval.skip_train)
        self._interval, self._first = _Interval(), True

    def __enter__(self) -> "Reporter":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._pace.close()
        self.metrics.close(failed=kind is not None)

    def launch(self) -> None:
        """For the metrics alone. The console has the summary."""
        run, iteration = self._run, self._run.progress.iteration
        self.metrics.row("config", iteration, flags=run.flags)
        if run.resumed:
            self.metrics.row("event", iteration, event="resume", reason=run.source)
        if changes := [change.text for change in run.changes]:
            self.metrics.row("event", iteration, event="change", reason="; ".join(changes), changes=changes)

    def train_row(self, facts: StepFacts) -> dict[str, Any]:
        """All of it that is known before the update."""
        return {
            "kind": "train",
            "iteration": self._run.progress.iteration,
            **facts.outcome.logged_losses,
            "grad_norm": facts.outcome.grad_norm,
            "learning_rate": facts.rates.lr,
            "consumed_samples": self._run.progress.consumed_samples,
            "consumed_tokens": self._run.progress.consumed_tokens,
        }

    def step(self, facts: StepFacts, seconds: float, applied: bool) -> dict[str, Any]:
        """Report a step, and return its row."""
        run, interval, outcome = self._run, self._interval, facts.outcome
        iteration, consumed = run.progress.iteration, run.progress.consumed_samples
        tokens = facts.samples * run.config.data.seq_length
        row = {**self.train_row(facts), "step_seconds": seconds, "tokens_per_second": tokens / seconds}
        self.metrics.row(**row)
        if self.metrics.draws and iteration % self._config.tensorboard_log_interval == 0:
            self.metrics.scalars(self._series(facts, seconds), iteration, consumed)
        self._pace.step(time.monotonic(), seconds, facts.samples, outcome.loss)
        interval.steps += 1
        interval.seconds += seconds
        interval.tokens += tokens
        if applied:
            interval.applied += 1
            for name, loss in outcome.logged_losses.items():
                interval.losses[name] += loss
        if outcome.tokens and not math.isfinite(outcome.loss):
            interval.non_finite += 1
        if self._first or iteration % self._config.log_interval == 0:
            # Megatron's line stays exactly as its users' scripts know it, so the rest has a line of its own.
            lines = self._line(facts), self._pace.line(interval.tokens / interval.seconds)
            say(self._control, "\n".join(lines), last_rank=True)
            for fields in layer_rows(outcome.balance) if outcome.balance else ():
                self.metrics.row("experts", iteration, **fields)
            self._interval, self._first = _Interval(), False
        return row

    def evaluation(self, kind: str, found: Evaluation, final: bool) -> dict[str, Any]:
        """Report on "valid" or "test", and return the row."""
        progress, split = self._run.progress, "validation" if kind == "valid" else kind
        losses, sources = found
        row: dict[str, Any] = {"kind": kind, "iteration": progress.iteration, **losses, "sources": sources}
        self.metrics.row(**row)
        perplexity = math.exp(min(losses[LM_LOSS], 20))
        series = {f"{_log_name(name)} {split}": loss for name, loss in losses.items()}
        if len(sources) > 1:
            series |= {f"lm loss {split}/{source}": loss for source, loss in sources.items()}
        if self._config.log_validation_ppl_to_tensorboard:
            series[f"lm loss {split} ppl"] = perplexity
        self.metrics.scalars(series, progress.iteration, progress.consumed_samples)
        fields = [f"lm loss value: {losses[LM_LOSS]:.6E}", f"lm loss PPL: {perplexity:.6E}"]
        fields += [f"{name} value: {loss:.6E}" for name, loss in losses.items() if name != LM_LOSS]
        where = f" on {split} set" if final else ""
        line = f" validation loss at iteration {progress.iteration}{where} | {' | '.join(fields)} | "
        say(self._control, "\n".join([line, *_source_lines(sources)]), last_rank=True)
        return row

    def event(self, event: str, reason: str, iteration: int | None = None) -> None:
        iteration = self._run.progress.iteration if iteration is None else iteration
        self.metrics.row("event", iteration, event=event, reason=reason)
        say(self._control, f" {event} at step {iteration}: {reason}", last_rank=True)

    def stalled(self, verdict: str) -> None:
        """From the watchdog's thread, which has told the console itself."""
        self.metrics.row("event", self._run.progress.iteration, event="stop", reason=verdict)

    def warning(self, reason: str) -> None:
        self.metrics.row("warning", self._run.progress.iteration, reason=reason)
        warn(self._control, f"iteration {self._run.progress.iteration}: {reason}")

    def memory(self, use: MemoryUse) -> None:
        everyone = self._control.gather(use)
        fields = dataclasses.asdict(max(everyone, key=lambda each: each.peak_bytes))
        fields["host_bytes"] = max(each.host_bytes for each in everyone)
        self.metrics.row("memory", self._run.progress.iteration, **fields)
        shown = {name: size for name, size in fields.items() if size or name != "host_bytes"}
        sizes = " | ".join(f"{name.removesuffix('_bytes')} {size_text(size)}" for name, size in shown.items())
        say(self._control, f" memory of the rank that uses most: {sizes}", last_rank=True)

    def _next_lr(self) -> float:
        """Megatron shows the rate of the step to come."""
        return self._run.schedule.at(self._run.progress.trained_samples).lr

    def _series(self, facts: StepFacts, seconds: float) -> dict[str, float]:
        """Under Megatron's tags."""
        config, device = self._config, self._run.engine.runtime.device
        series = {_log_name(name): loss for name, loss in facts.outcome.logged_losses.items()}
        if balance := facts.outcome.balance:
            series |= expert_series(balance, by_layer=self._run.config.balancing.moe_per_layer_logging)
        series |= {"grad-norm": facts.outcome.grad_norm, "learning-rate": self._next_lr(), "batch-size": facts.samples}
        if not config.no_log_loss_scale_to_tensorboard:
            series["loss-scale"] = facts.loss_scale
        if config.log_world_size_to_tensorboard:
            series["world-size"] = self._control.size
        if config.log_timers_to_tensorboard:
            speed = facts.samples * self._run.config.data.seq_length / seconds
            series |= {"iteration-time": seconds, "tokens-per-second": speed, "throughput": self._pace.tflops(speed)}
        if config.log_memory_to_tensorboard and device.type == "cuda":
            series["mem-reserved-bytes"] = torch.cuda.memory_reserved(device)
            series["mem-allocated-bytes"] = torch.cuda.memory_allocated(device)
            series["mem-max-allocated-bytes"] = torch.cuda.max_memory_allocated(device)
        return series

    def _line(self, facts: StepFacts) -> str:
        run, interval, config = self._run, self._interval, self._config
        now = f"{datetime.now():%Y-%m-%d %H:%M:%S.%f}"
        fields = [
            f" [{now}] iteration {run.progress.iteration:8d}/{run.batches.iterations:8d}",
            f"consumed samples: {run.progress.consumed_samples:12d}",
            f"elapsed time per iteration (ms): {1000 * interval.seconds / interval.steps:.1f}",
        ]
        if config.log_throughput:
            tflops = self._pace.tflops(interval.tokens / interval.seconds)
            fields.append(f"throughput per GPU (TFLOP/s/GPU): {tflops:.1f}")
        fields += [f"learning rate: {self._next_lr():.6E}", f"global batch size: {facts.samples:5d}"]
        fields += [f"{_log_name(name)}: {total / interval.applied:.6E}" for name, total in interval.losses.items()]
        fields += [f"loss scale: {facts.loss_scale:.1f}", f"grad norm: {facts.outcome.grad_norm:.3f}"]
        if config.log_num_zeros_in_grad or config.log_params_norm:
            fields += self._weight_fields()
        fields.append(f"number of skipped iterations: {interval.steps - interval.applied:3d}")
        fields.append(f"number of nan iterations: {interval.non_finite:3d} |")
        return " | ".join(fields)

    def _weight_fields(self) -> list[str]:
        """These read the device, so they are drawn only as often as the line is printed."""
        run, fields, series = self._run, [], {}
        own = run.engine.optimizer.diagnostics(gradients=self._config.log_num_zeros_in_grad)
        squares, non_zero = run.engine.grid.world.all_reduce(own).wait().tolist()
        if self._config.log_num_zeros_in_grad:
            zeros = _gradient_count(run.config) - non_zero
            fields.append(f"num zeros: {round(zeros)}")
            series["num-zeros"] = zeros
        if self._config.log_params_norm:
            fields.append(f"params norm: {math.sqrt(squares):.3f}")
            series["params-norm"] = math.sqrt(squares)
        self.metrics.scalars(series, run.progress.iteration, run.progress.consumed_samples)
        return fields


def _gradient_count(config: Config) -> int:
    """What does not train has no gradient, rather than one of zeros."""
    model, untrained = outline(config.model, config.user_code), untrained_names(config)
    return sum(math.prod(shape) for name, shape in model.shapes.items() if name not in untrained)


def _source_lines(sources: dict[str, float]) -> list[str]:
    if len(sources) < 2:
        return []
    lines = [f"   lm loss {loss:.6E} on {source}" for source, loss in itertools.islice(sources.items(), SHOWN_SOURCES)]
    if len(sources) > SHOWN_SOURCES:
        lines.append(f"   and {len(sources) - SHOWN_SOURCES:,} more datasets, which --metrics-file records")
    return lines


def _log_name(loss: str) -> str:
    return "lm loss" if loss == LM_LOSS else loss

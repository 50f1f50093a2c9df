"""Turn what happens in a run into Megatron's log lines, metrics rows and TensorBoard series."""

import dataclasses
import math
import time
from dataclasses import dataclass
from datetime import datetime

import torch

from megafp8.console import say, size_text, warn
from megafp8.engine import Outcome
from megafp8.engine.memory import MemoryUse
from megafp8.model.sizes import logical_shapes
from megafp8.optim import Rates
from megafp8.training.logs.metrics import Metrics
from megafp8.training.logs.pace import Pace
from megafp8.training.run import Run


@dataclass
class _Interval:
    """Sums over the steps since the last log line."""

    steps: int = 0
    seconds: float = 0.0
    tokens: int = 0
    applied: int = 0
    loss: float = 0.0
    non_finite: int = 0


class Reporter:
    """All ranks call each method together."""

    def __init__(self, run: Run) -> None:
        self._run, self._config, self._control = run, run.config.log, run.control
        with run.control.agreed():
            self.metrics = Metrics(run.config, run.control.rank == 0, run.progress.extras.get("wandb_id"))
        self._pace = Pace(run, shows_bar=run.control.rank == run.control.size - 1 and not run.config.eval.skip_train)
        self._interval, self._first = _Interval(), True

    def __enter__(self) -> "Reporter":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._pace.close()
        self.metrics.close(failed=kind is not None)

    def step(
        self, outcome: Outcome, rates: Rates, samples: int, loss_scale: float, seconds: float, applied: bool
    ) -> None:
        """Report the step that the run has just counted."""
        run, interval = self._run, self._interval
        iteration, consumed = run.progress.iteration, run.progress.consumed_samples
        tokens = samples * run.config.data.seq_length
        self.metrics.row(
            "train",
            iteration,
            lm_loss=outcome.loss,
            grad_norm=outcome.grad_norm,
            learning_rate=rates.lr,
            consumed_samples=consumed,
            step_seconds=seconds,
            tokens_per_second=tokens / seconds,
        )
        if self.metrics.draws and iteration % self._config.tensorboard_log_interval == 0:
            self.metrics.scalars(self._series(outcome, samples, loss_scale, seconds), iteration, consumed)
        self._pace.step(time.monotonic(), seconds, samples, outcome.loss)
        interval.steps += 1
        interval.seconds += seconds
        interval.tokens += tokens
        interval.applied += applied
        interval.loss += outcome.loss if applied else 0.0
        interval.non_finite += not math.isfinite(outcome.loss) and outcome.tokens > 0
        if self._first or iteration % self._config.log_interval == 0:
            # Megatron's line stays exactly as its users' scripts know it, so the rest has a line of its own.
            lines = self._line(outcome, samples, loss_scale), self._pace.line(interval.tokens / interval.seconds)
            say(self._control, "\n".join(lines), last_rank=True)
            self._interval, self._first = _Interval(), False

    def evaluation(self, kind: str, loss: float, final: bool) -> None:
        """`kind` is "valid" or "test"."""
        progress, name = self._run.progress, "validation" if kind == "valid" else kind
        perplexity, where = math.exp(min(loss, 20)), f" on {name} set" if final else ""
        self.metrics.row(kind, progress.iteration, lm_loss=loss)
        series = {f"lm loss {name}": loss}
        if self._config.log_validation_ppl_to_tensorboard:
            series[f"lm loss {name} ppl"] = perplexity
        self.metrics.scalars(series, progress.iteration, progress.consumed_samples)
        line = f"lm loss value: {loss:.6E} | lm loss PPL: {perplexity:.6E}"
        say(self._control, f" validation loss at iteration {progress.iteration}{where} | {line} | ", last_rank=True)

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
        fields = dataclasses.asdict(max(self._control.gather(use), key=lambda each: each.peak_bytes))
        self.metrics.row("memory", self._run.progress.iteration, **fields)
        sizes = " | ".join(f"{name.removesuffix('_bytes')} {size_text(size)}" for name, size in fields.items())
        say(self._control, f" memory of the fullest rank: {sizes}", last_rank=True)

    def fp8_statistics(self) -> None:
        iteration = self._run.progress.iteration
        for row in self._run.engine.model.fp8.statistics.collect(self._control):
            self.metrics.row("fp8", iteration, **row)
            site = f"{row.pop('layer')}.{row.pop('tensor')}"
            self.metrics.scalars({f"fp8-{name}/{site}": value for name, value in row.items()}, iteration)

    def _next_lr(self) -> float:
        """Megatron shows the rate of the step to come."""
        return self._run.schedule.at(self._run.progress.trained_samples).lr

    def _series(self, outcome: Outcome, samples: int, loss_scale: float, seconds: float) -> dict[str, float]:
        """Under Megatron's tags."""
        config, device = self._config, self._run.engine.runtime.device
        series = {"lm loss": outcome.loss, "grad-norm": outcome.grad_norm, "learning-rate": self._next_lr()}
        series["batch-size"] = samples
        if not config.no_log_loss_scale_to_tensorboard:
            series["loss-scale"] = loss_scale
        if config.log_world_size_to_tensorboard:
            series["world-size"] = self._control.size
        if config.log_timers_to_tensorboard:
            speed = samples * self._run.config.data.seq_length / seconds
            series |= {"iteration-time": seconds, "tokens-per-second": speed, "throughput": self._pace.tflops(speed)}
        if config.log_memory_to_tensorboard and device.type == "cuda":
            series["mem-reserved-bytes"] = torch.cuda.memory_reserved(device)
            series["mem-allocated-bytes"] = torch.cuda.memory_allocated(device)
            series["mem-max-allocated-bytes"] = torch.cuda.max_memory_allocated(device)
        return series

    def _line(self, outcome: Outcome, samples: int, loss_scale: float) -> str:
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
        fields += [f"learning rate: {self._next_lr():.6E}", f"global batch size: {samples:5d}"]
        if interval.applied:
            fields.append(f"lm loss: {interval.loss / interval.applied:.6E}")
        fields += [f"loss scale: {loss_scale:.1f}", f"grad norm: {outcome.grad_norm:.3f}"]
        if config.log_num_zeros_in_grad or config.log_params_norm:
            squares, non_zero = run.engine.grid.world.all_reduce(run.engine.optimizer.diagnostics()).wait().tolist()
            count = sum(map(math.prod, logical_shapes(run.config.model).values()))
            fields += [f"num zeros: {count - round(non_zero)}"] * config.log_num_zeros_in_grad
            fields += [f"params norm: {math.sqrt(squares):.3f}"] * config.log_params_norm
            series = {"num-zeros": count - non_zero} if config.log_num_zeros_in_grad else {}
            series |= {"params-norm": math.sqrt(squares)} if config.log_params_norm else {}
            self.metrics.scalars(series, run.progress.iteration, run.progress.consumed_samples)
        fields.append(f"number of skipped iterations: {interval.steps - interval.applied:3d}")
        fields.append(f"number of nan iterations: {interval.non_finite:3d} |")
        return " | ".join(fields)

"""`--fp8-audit-interval`: every so many steps, what FP8 did to a microbatch's loss and gradients."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from megafp8.engine.audit import Findings, StepAudit
from megafp8.model.sketch import HARMLESS_ERROR
from megafp8.training.logs.reporter import Reporter
from megafp8.training.run import Run

GROWTH = 2.0  # A layer's error is named when it is this many times its level, unless it is still harmless.
FIRST_LEVEL = 0.25  # Of a layer that has not been audited yet, so that an error that is large from the start is named.


class Fp8AuditLog:
    def __init__(self, run: Run, reporter: Reporter) -> None:
        self._interval = run.config.precision.audit_interval
        self._audit = StepAudit(run.engine) if self._interval and not run.config.eval.skip_train else None
        self._reporter = reporter
        self.levels: dict[str, float] = {}  # Each layer's least error since it was last named. Checkpoints keep them.

    @contextmanager
    def if_due(self, iteration: int) -> Iterator[None]:
        """Surrounds a step's `compute_gradients`, on all ranks."""
        if not (self._audit and self._interval and iteration % self._interval == 0):
            yield
            return
        with self._audit.taken() as findings:
            yield
        self._record(findings, iteration)
        self._warn_of_growth(findings.errors)

    def _record(self, findings: Findings, iteration: int) -> None:
        metrics, gap = self._reporter.metrics, findings.fp8_loss - findings.bf16_loss
        metrics.row("fp8_audit", iteration, loss_gap=gap, bf16_loss=findings.bf16_loss, errors=findings.errors)
        by_layer = {f"fp8-audit-error/{name}": error for name, error in findings.errors.items()}
        metrics.scalars({"fp8-audit-loss-gap": gap, **by_layer}, iteration)

    def _warn_of_growth(self, errors: Mapping[str, float]) -> None:
        """A gradient that is not finite is the trainer's to report, and one that is zero says nothing of FP8."""
        measured = {name: error for name, error in errors.items() if error and math.isfinite(error)}
        levels = {name: self.levels.get(name, FIRST_LEVEL) for name in measured}
        grown = [name for name, error in measured.items() if error > max(HARMLESS_ERROR, GROWTH * levels[name])]
        if grown:
            worst = max(grown, key=measured.__getitem__)
            before = f", up from {levels[worst]:.2f}" if worst in self.levels else ""
            self._reporter.warning(
                f"FP8's error has grown large in the gradients of {len(grown)} of {len(errors)} linear layers. That of "
                f"{worst} is {measured[worst]:.2f}{before}. To find the cause, run megafp8 audit on a checkpoint"
            )
        self.levels |= {name: error if name in grown else min(error, levels[name]) for name, error in measured.items()}

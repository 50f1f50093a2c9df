"""`--fp8-stats-interval`: every so many steps, what the casts did to each layer's tensors."""

from megafp8.extension.callback import Callback, RunView
from megafp8.training.logs.metrics import Metrics
from megafp8.training.run import Run


class Fp8StatisticsLog(Callback):
    def __init__(self, run: Run, metrics: Metrics) -> None:
        self._statistics = run.engine.model.fp8.statistics
        self._interval = run.config.precision.fp8_stats_interval
        self._control = run.control
        self._metrics = metrics

    def before_step(self, run: RunView) -> None:
        self._statistics.active = bool(self._interval and run.iteration % self._interval == 0)

    def after_step(self, run: RunView) -> None:
        if not self._statistics.active:
            return
        self._statistics.active = False
        for row in self._statistics.collect(self._control):
            self._metrics.row("fp8", run.iteration, **row)
            site = f"{row.pop('layer')}.{row.pop('tensor')}"
            self._metrics.scalars({f"fp8-{name}/{site}": value for name, value in row.items()}, run.iteration)

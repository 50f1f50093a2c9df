"""`--layer-stats-interval`: every so many steps, a row for each layer, and one for each tensor that is cast to FP8."""

from contextlib import ExitStack

from megafp8.engine.layer_statistics import LayerStatistics, StepFigures
from megafp8.extension.callback import Callback, RunView
from megafp8.training.logs.metrics import Metrics
from megafp8.training.run import Run


class LayerStatisticsLog(Callback):
    def __init__(self, run: Run, metrics: Metrics) -> None:
        log, precision = run.config.log, run.config.precision
        intervals = log.layer_stats_interval, precision.fp8_stats_interval if precision.fp8_format else None
        self._intervals = [interval for interval in intervals if interval]
        self._engine, self._metrics = run.engine, metrics
        self._statistics: LayerStatistics | None = None  # Of the step that is being taken.
        self._observing = ExitStack()

    def before_step(self, run: RunView) -> None:
        if any(run.iteration % interval == 0 for interval in self._intervals):
            self._statistics = LayerStatistics(self._engine)
            self._observing.enter_context(self._engine.observed_by(self._statistics))

    def after_step(self, run: RunView) -> None:
        statistics, self._statistics = self._statistics, None
        if statistics:
            self._observing.close()
            self._write(statistics.collect(), run.iteration)

    def _write(self, figures: StepFigures, iteration: int) -> None:
        series: dict[str, float] = {}
        for layer, fields in figures.layers.items():
            self._metrics.row("layer_stats", iteration, layer=layer, **fields)
            series |= {f"layer-{name.replace('_', '-')}/{layer}": value for name, value in fields.items()}
        for cast in figures.casts:
            self._metrics.row("fp8", iteration, **cast._asdict())
            names = "amax", "scale", "underflow", "saturated"
            series |= {f"fp8-{name}/{cast.layer}.{cast.tensor}": getattr(cast, name) for name in names}
        self._metrics.scalars(series, iteration)

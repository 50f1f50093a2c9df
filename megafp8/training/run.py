"""A run's state, built from flags and a checkpoint, and turned back into a checkpoint's progress."""

import copy
import dataclasses
from dataclasses import dataclass

import torch

from megafp8.checkpoint.interface import Checkpoint, Progress
from megafp8.checkpoint.restore import READERS, restore_history, restore_state, restore_weights, weight_reader
from megafp8.config import Config
from megafp8.config.batches import BatchSchedule
from megafp8.console import warn
from megafp8.data.loader import Streams, build_streams
from megafp8.engine import Engine
from megafp8.engine.runtime import make_runtime
from megafp8.errors import DamagedCheckpoint
from megafp8.formats.detect import open_folder
from megafp8.model.init import initial_weights
from megafp8.optim import Schedule
from megafp8.optim.loss_scale import LossScale, is_dynamic
from megafp8.parallel.grid import Control
from megafp8.planner.fit import Tuner, Tuning
from megafp8.tokenizer.tokenizers import Tokenizer
from megafp8.training.start import Origin, chosen_schedule, settled


@dataclass
class Run:
    config: Config
    engine: Engine
    tokenizer: Tokenizer
    streams: Streams
    batches: BatchSchedule
    schedule: Schedule
    loss_scale: LossScale
    progress: Progress
    source: str  # Where the weights came from, in words.
    pretrained: bool  # Whether they are another run's.
    launch: str  # See `Origin`.

    @property
    def control(self) -> Control:
        return self.engine.grid.control

    def snapshot(self) -> Progress:
        """The progress, with the state of the run's other parts."""
        extras = {
            "launch": self.launch,
            "data": self.streams.state(_consumed(self.progress)),
            "schedule": dataclasses.asdict(self.schedule),
            "loss_scale": dataclasses.asdict(self.loss_scale) if is_dynamic(self.config.precision) else None,
        }
        return dataclasses.replace(self.progress, extras={**self.progress.extras, **extras})


def build_run(
    config: Config,
    origin: Origin,
    device: torch.device,
    control: Control,
    before_allocating: Tuner | None = None,
) -> Run:
    """All ranks call this together. A damaged checkpoint gives way, loudly, to the one before it.

    `before_allocating` is called once on every rank, with the settled configuration. Rank 0's answer holds.
    """
    config = config.replace(world_size=control.size, device=device.type)
    engine, first_error, tuning = None, None, Tuning(config.precision.fp8_weight_cache_layers)
    for path in origin.paths or (None,):
        try:
            with control.agreed():
                checkpoint = open_folder(path) if path else None
                final, tokenizer = settled(config, checkpoint)
                resumed = checkpoint.progress if checkpoint and origin.resumes else None
                progress = copy.deepcopy(resumed) or Progress()
                schedule, notes = chosen_schedule(final, progress)
                streams = build_streams(final, tokenizer, progress.extras.get("data"), _consumed(progress))
            if before_allocating and not engine:
                tuning = control.from_first(before_allocating(final))
            final = final.replace(fp8_weight_cache_layers=tuning.cached_layers, notes=(*final.notes, *tuning.notes))
            engine = engine or Engine(final, make_runtime(final, device, control))
            moments = origin.own or not config.checkpoint.no_load_optim
            if not restore(engine, checkpoint, resumed is not None, moments) and resumed:
                assert checkpoint
                progress.adam_steps = 0
                why = checkpoint.why_no_moments if moments else "--no-load-optim"
                notes.append(f"the optimizer state was not restored ({why}); Adam starts afresh, the schedule goes on")
        except DamagedCheckpoint as error:
            first_error = first_error or error
            if len(origin.paths) > 1:
                warn(control, f"{error}{' Falling back to the checkpoint before it.' * (path != origin.paths[-1])}")
            continue
        saved_scale = progress.extras.get("loss_scale") if is_dynamic(final.precision) else None
        loss_scale = LossScale(**saved_scale) if saved_scale else LossScale.initial(final.precision)
        source = f"random weights, seed {final.random.seed}"
        if checkpoint:
            source = f"{'resuming' if resumed else 'weights of'} {path} ({checkpoint.format})"
        final, pretrained = final.replace(notes=(*final.notes, *notes)), bool(checkpoint and not resumed)
        batches = BatchSchedule.of(final, progress.iteration, progress.consumed_samples)
        return Run(
            final,
            engine,
            tokenizer,
            streams,
            batches,
            schedule,
            loss_scale,
            progress,
            source,
            pretrained,
            origin.launch,
        )
    raise DamagedCheckpoint(f"{first_error} There is no whole checkpoint to fall back on. Restore it from a copy.")


def restore(engine: Engine, checkpoint: Checkpoint | None, resumes: bool, moments: bool = True) -> bool:
    """Replace all of the engine's state. Returns whether that included Adam's moments."""
    config, optimizer, history = engine.config, engine.optimizer, engine.model.fp8.history
    with_moments = bool(checkpoint and resumes and moments and checkpoint.has_moments)
    optimizer.drain()
    with engine.grid.control.agreed():
        if checkpoint:
            restore_weights(optimizer, weight_reader(checkpoint, config.model, masters=with_moments), READERS)
        else:
            restore_weights(
                optimizer, initial_weights(engine.model.parameters, config.random.seed, engine.runtime.device)
            )
        restore_state(optimizer, checkpoint if with_moments else None, engine.grid.tp)
        primed = restore_history(history, checkpoint if resumes else None) if history else True
    if history:
        history.refresh(not engine.grid.control.any(not primed))
    for bucket in optimizer.buckets:
        bucket.publish()
    return with_moments


def _consumed(progress: Progress) -> dict[str, int]:
    return {"train": progress.consumed_samples, "valid": progress.consumed_valid}

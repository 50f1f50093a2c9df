"""A run's state, built from flags and a checkpoint, and turned back into a checkpoint's progress."""

import copy
import dataclasses
from dataclasses import dataclass

import torch

from megafp8.checkpoint.extensions import changed_rule, notes_on_resuming, notes_on_starting_from, record_of
from megafp8.checkpoint.interface import Checkpoint, PartStates, Progress
from megafp8.checkpoint.restore import restore
from megafp8.config import Config
from megafp8.config.batches import BatchSchedule
from megafp8.console import warn
from megafp8.data.loader import Streams, build_streams
from megafp8.engine import Engine
from megafp8.engine.runtime import make_runtime
from megafp8.errors import DamagedCheckpoint, UserError
from megafp8.formats.detect import open_folder
from megafp8.model.outline import loss_names
from megafp8.model.user.checks import check_user_code
from megafp8.optim import Schedule
from megafp8.optim.loss_scale import LossScale
from megafp8.parallel.grid import Control
from megafp8.planner.fit import explained_if_out_of_memory, tuned_for_card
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

    def snapshot(self, others: PartStates | None = None) -> Progress:
        """The progress, with the state of the run's parts and of these `others`."""
        own = PartStates(
            launch=self.launch,
            data=self.streams.state_dict(self.progress.consumed),
            schedule=self.schedule.state_dict(),
            loss_scale=self.loss_scale.state_dict(self.config.precision),
        )
        return dataclasses.replace(self.progress, extras=self.progress.extras | own | (others or PartStates()))

    def rewind(self, checkpoint: Checkpoint) -> None:
        """Go back to one of this run's own checkpoints. All ranks call this together."""
        assert checkpoint.progress
        other_rule = changed_rule(checkpoint, self.config)
        with_state = restore(self.engine, checkpoint, resumes=True, with_state=not other_rule)
        self.progress = progress = copy.deepcopy(checkpoint.progress)
        if not with_state:
            progress.adam_steps = 0
            why = other_rule or checkpoint.why_no_state
            warn(self.control, f"Step {progress.iteration} has no optimizer state ({why}). Adam starts afresh.")
        if saved := progress.extras.get("loss_scale"):
            self.loss_scale = LossScale.restored(self.config.precision, saved)
        self.streams.close()
        with self.control.agreed():
            self.streams = build_streams(self.config, self.tokenizer, progress.extras.get("data"), progress.consumed)


def build_run(config: Config, origin: Origin, device: torch.device, control: Control) -> Run:
    """All ranks call this together. A damaged checkpoint gives way, loudly, to the one before it."""
    builder = _Builder(config.replace(world_size=control.size, device=device.type), origin, device, control)
    if not origin.paths:
        return builder.build(checkpoint=None)
    errors = []
    for path in origin.paths:
        try:
            with control.agreed():
                checkpoint = open_folder(path)
            return builder.build(checkpoint)
        except DamagedCheckpoint as error:
            errors.append(str(error))
            if path != origin.paths[-1]:
                warn(control, f"{error} Falling back to the checkpoint before it.")
            elif len(origin.paths) > 1:
                warn(control, str(error))
    raise DamagedCheckpoint(f"{errors[0]} There is no whole checkpoint to fall back on. Restore it from a copy.")


class _Builder:
    """Damage may show only once the engine is being filled. The next attempt then fills that same engine."""

    def __init__(self, config: Config, origin: Origin, device: torch.device, control: Control) -> None:
        self._config = config
        self._origin = origin
        self._device = device
        self._control = control
        self._engine: Engine | None = None
        self._engine_notes: list[str] = []

    def build(self, checkpoint: Checkpoint | None) -> Run:
        resumed = checkpoint.progress if checkpoint and self._origin.resumes else None
        progress = copy.deepcopy(resumed) or Progress()
        wants_state = self._origin.own or not self._config.checkpoint.no_load_optim
        with self._control.agreed():
            config, tokenizer = settled(self._config, checkpoint)
            schedule, notes = chosen_schedule(config, progress)
            if checkpoint and resumed:
                notes += notes_on_resuming(checkpoint, config, wants_state)
            elif checkpoint:
                notes += notes_on_starting_from(checkpoint, config)
            streams = build_streams(config, tokenizer, progress.extras.get("data"), progress.consumed)
            if streams.mark_documents:
                config = config.replace(dataloader_inter_document_masking=True)
            # A mistake in an extension shows here on every rank, wherever in the pipeline its code will run.
            loss_names(config)
            record_of(config)
        if config.user_code.dataset:
            self._require_same_datasets(streams)
        with explained_if_out_of_memory(config):
            engine = self._engine = self._engine or self._new_engine(config)
            with_state = restore(engine, checkpoint, resumes=resumed is not None, with_state=wants_state)
        if checkpoint and resumed and not with_state:
            progress.adam_steps = 0
            why = checkpoint.why_no_state if wants_state else "--no-load-optim"
            notes.append(f"the optimizer state was not restored ({why}); Adam starts afresh, the schedule goes on")
        source = f"random weights, seed {config.random.seed}"
        if checkpoint:
            source = f"{'resuming' if resumed else 'weights of'} {checkpoint.path} ({checkpoint.format})"
        config = config.replace(
            fp8_weight_cache_layers=engine.config.precision.fp8_weight_cache_layers,
            notes=(*config.notes, *self._engine_notes, *notes),
        )
        return Run(
            config=config,
            engine=engine,
            tokenizer=tokenizer,
            streams=streams,
            batches=BatchSchedule.of(config, progress.iteration, progress.consumed_samples),
            schedule=schedule,
            loss_scale=LossScale.restored(config.precision, progress.extras.get("loss_scale")),
            progress=progress,
            source=source,
            pretrained=bool(checkpoint and not resumed),
            launch=self._origin.launch,
        )

    def _require_same_datasets(self, streams: Streams) -> None:
        everyone = self._control.gather(streams.users_splits())
        for rank, theirs in enumerate(everyone):
            if theirs != everyone[0]:
                raise UserError(
                    f"The extension's dataset is not the same on rank {rank} as on rank 0. Every rank must build all "
                    "of it, and the run deals it out. Seed whatever is random in it."
                )

    def _new_engine(self, config: Config) -> Engine:
        """Before anything is allocated, rank 0 plans the run on its card. What it settles holds for all."""
        control = self._control
        with control.agreed():
            tuning = tuned_for_card(config)
        tuning = control.from_first(tuning)
        self._engine_notes += tuning.notes
        config = config.replace(fp8_weight_cache_layers=tuning.cached_layers)
        runtime = make_runtime(config, self._device, control)
        with control.agreed():
            engine = Engine(config, runtime)
            notes = check_user_code(engine.model, config)
        if config.user_code.block:
            self._engine_notes += dict.fromkeys(note for theirs in control.gather(notes) for note in theirs)
        return engine

"""A run's state, built from flags and a checkpoint, and turned back into a checkpoint's progress."""

import copy
import dataclasses
import gc
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megafp8.checkpoint.extensions import changed_rule, notes_on_resuming, notes_on_starting_from, record_of
from megafp8.checkpoint.history import Command, Line
from megafp8.checkpoint.interface import Checkpoint, PartStates, Progress
from megafp8.checkpoint.restore import restore
from megafp8.checkpoint.upkeep import with_ancestors
from megafp8.config import Config
from megafp8.config.batches import BatchSchedule
from megafp8.config.phases import phase_at
from megafp8.console import warn
from megafp8.data.loader import Prepared, Streams, build_streams
from megafp8.engine import Engine
from megafp8.engine.runtime import make_runtime
from megafp8.errors import DamagedCheckpoint, UserError
from megafp8.formats.detect import open_folder
from megafp8.model.outline import bf16_linears, frozen_names, loss_names
from megafp8.model.user.checks import check_user_code
from megafp8.optim import Schedule
from megafp8.optim.loss_scale import LossScale
from megafp8.parallel.control import Control
from megafp8.planner.fit import explained_if_out_of_memory, tuned_for_card
from megafp8.planner.host import require_room_to_offload
from megafp8.sft.splits import prepare_conversations
from megafp8.tokenizer.tokenizers import Tokenizer
from megafp8.training.changes import Change, Reach, changes_since, flag_values, mark_boundary
from megafp8.training.origin import Origin
from megafp8.training.start import chosen_schedule, require_own_epochs, require_same_batch_in_phases, settled
from megafp8.training.stored_states import check_states
from megafp8.training.tokenizer_checks import require_same_on_all_ranks, tokenizer_change


class Start(NamedTuple):
    """The checkpoint that a launch took."""

    path: Path
    format: str
    resumed: bool  # Otherwise it took only the weights.
    hides_flags: bool  # Whether it is one of ours from before they recorded their flags.

    @classmethod
    def of(cls, checkpoint: Checkpoint, resumed: bool) -> "Start":
        return cls(checkpoint.path, checkpoint.format, resumed, bool(checkpoint.history and checkpoint.flags is None))


@dataclass
class Run:
    config: Config
    engine: Engine
    tokenizer: Tokenizer
    streams: Streams
    conversations: Prepared | None  # What the streams draw from under --sft.
    batches: BatchSchedule
    last_step: int  # Of this launch's phase, or of the run if that has only one.
    schedule: Schedule
    loss_scale: LossScale
    progress: Progress
    line: Line
    flags: dict[str, Any]  # All of them, resolved, as its checkpoints and its metrics record them.
    origin: Origin
    start: Start | None  # None if the weights came from the seed.
    changes: list[Change] = field(default_factory=list)  # Since the checkpoint that it resumed.

    @property
    def control(self) -> Control:
        return self.engine.grid.control

    @property
    def resumed(self) -> bool:
        return self.start is not None and self.start.resumed

    @property
    def source(self) -> str:
        """Where the weights came from, in words."""
        if self.start is None:
            return f"random weights, seed {self.config.random.seed}"
        return f"{'resuming' if self.resumed else 'weights of'} {self.start.path} ({self.start.format})"

    def snapshot(self, others: PartStates | None = None) -> Progress:
        """The progress, with the state of the run's parts and of these `others`."""
        own = PartStates(
            data=self.streams.state_dict(self.progress.consumed),
            schedule=self.schedule.state_dict(),
            loss_scale=self.loss_scale.state_dict(self.config.precision),
        )
        return dataclasses.replace(self.progress, extras=self.progress.extras | own | (others or PartStates()))

    def rewind(self, checkpoint: Checkpoint) -> None:
        """Go back to a checkpoint of the run's line, as a launch from it would. All ranks call this together."""
        assert checkpoint.progress
        why_not = changed_rule(checkpoint, self.config)
        if self.line.command.get("no_load_optim") and not _saved_by(self.line.command, checkpoint):
            why_not = why_not or "--no-load-optim"
        with_state = restore(self.engine, checkpoint, resumes=True, with_state=not why_not)
        self.progress = progress = copy.deepcopy(checkpoint.progress)
        if not with_state:
            why_not = why_not or checkpoint.why_no_state
            warn(self.control, f"Step {progress.iteration} gives no optimizer state ({why_not}). It starts afresh.")
        if saved := progress.extras.get("loss_scale"):
            self.loss_scale = LossScale.restored(self.config.precision, saved)
        self.streams.close()
        # Their indices may take most of the node's memory, and refer to themselves.
        self.streams = dataclasses.replace(self.streams, train=None, valid=None, test=None)
        gc.collect()
        with self.control.agreed():
            state = progress.extras.get("data")
            self.streams = build_streams(self.config, self.tokenizer, state, progress.consumed, self.conversations)
            self.take_up(checkpoint, with_state)

    def take_up(self, checkpoint: Checkpoint, with_state: bool) -> list[Change]:
        """Go on from the checkpoint that the run's parts were just filled from. Returns what has changed since."""
        progress, history, save = self.progress, checkpoint.history, self.config.checkpoint.save
        if not with_state:
            progress.adam_steps = 0
        progress.consumed_tokens = progress.consumed_tokens or progress.consumed_samples * self.config.data.seq_length
        changes = tokenizer_change(checkpoint, self.tokenizer)
        if self.config.eval.skip_train:
            return changes
        if history and save and self.control.rank == 0:
            history = with_ancestors(Path(save), history)
        self.line.go_back(history)
        changes += changes_since(checkpoint, self.config, self.flags)
        if self.streams.train_changed:
            changes.append(Change("the training data", Reach.OBJECTIVE))
        if checkpoint.has_state and not with_state:
            changes.append(Change("the optimizer's state starts afresh", Reach.UPDATES))
        mark_boundary(changes, progress, self.line)
        return changes


def build_run(config: Config, origin: Origin, device: torch.device, control: Control) -> Run:
    """All ranks call this together. A damaged checkpoint gives way, loudly, to the one before it."""
    builder = _Builder(config.replace(world_size=control.size, device=device.type), origin, device, control)
    if not origin.paths:
        return builder.build(checkpoint=None)
    errors = []
    for path in origin.paths:
        try:
            with control.agreed():
                checkpoint = open_folder(Path(path), control, config)
            return builder.build(checkpoint)
        except DamagedCheckpoint as error:
            errors.append(str(error))
            if path != origin.paths[-1]:
                warn(control, f"{error} Falling back to the checkpoint before it.")
            elif len(origin.paths) > 1:
                warn(control, str(error))
    raise DamagedCheckpoint(f"{errors[0]} There is no whole checkpoint to fall back on. Restore it from a copy.")


def _saved_by(command: Command, checkpoint: Checkpoint) -> bool:
    """--no-load-optim is for the checkpoint that a line begins at, and not for those that its command has saved."""
    return checkpoint.history is not None and checkpoint.history.command == command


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
        origin, control = self._origin, self._control
        resumed = checkpoint if checkpoint and checkpoint.progress and origin.resumes else None
        progress = copy.deepcopy(resumed and resumed.progress) or Progress()
        is_own_step = bool(resumed and origin.own and _saved_by(origin.command, resumed))
        wants_state = is_own_step or not (resumed and self._config.checkpoint.no_load_optim)
        wants_state &= not self._config.eval.skip_train
        with control.agreed():
            if resumed:
                check_states(resumed)
            config, tokenizer = settled(self._flags_for(checkpoint), checkpoint)
            data_state = progress.extras.get("data")
            config, conversations = prepare_conversations(config, tokenizer, data_state, progress.consumed_samples)
            notes = []
            if resumed:
                notes += notes_on_resuming(resumed, config, wants_state)
                tokenizer_change(resumed, tokenizer)  # A wrong one is refused before anything is allocated.
            elif checkpoint:
                notes += notes_on_starting_from(checkpoint, config)
            require_same_batch_in_phases(config, progress)
            streams = build_streams(config, tokenizer, data_state, progress.consumed, conversations)
            if resumed and not origin.own:
                require_own_epochs(config, resumed, streams.train_changed)
            schedule, schedule_notes = chosen_schedule(config, progress)
            notes = schedule_notes + notes
            if streams.mark_documents:
                config = config.replace(dataloader_inter_document_masking=True)
            # A mistake in an extension shows here on every rank, wherever in the pipeline its code will run.
            loss_names(config)
            record_of(config)
            frozen_names(config)
            bf16_linears(config)
        require_same_on_all_ranks(tokenizer, control)
        if config.user_code.dataset or conversations:
            self._require_same_datasets(streams, config)
        with explained_if_out_of_memory(config):
            engine = self._engine = self._engine or self._new_engine(config)
            with_state = restore(engine, checkpoint, resumes=resumed is not None, with_state=wants_state)
        if resumed and not with_state and not config.eval.skip_train:
            why = resumed.why_no_state if wants_state else "--no-load-optim"
            notes.append(f"the optimizer state was not restored ({why}); it starts afresh, and the schedule goes on")
        batches = BatchSchedule.of(config, progress.iteration, progress.consumed_samples)
        phase = phase_at(config, progress.consumed_samples)
        run = Run(
            config=config.replace(
                fp8_weight_cache_layers=engine.config.precision.fp8_weight_cache_layers,
                notes=(*config.notes, *self._engine_notes, *notes),
            ),
            engine=engine,
            tokenizer=tokenizer,
            streams=streams,
            conversations=conversations,
            batches=batches,
            last_step=phase.steps[-1] if phase else batches.iterations,
            schedule=schedule,
            loss_scale=LossScale.restored(config.precision, progress.extras.get("loss_scale")),
            progress=progress,
            line=Line(origin.command, resumed.history if resumed else None),
            flags=flag_values(config.replace(rate=schedule.config)) | {"global_batch_size": batches.final_size},
            origin=origin,
            start=Start.of(checkpoint, resumed=resumed is not None) if checkpoint else None,
        )
        if resumed:
            with control.agreed():
                run.changes = run.take_up(resumed, with_state)
        if resumed and not origin.goes_on:  # A rollback past here would set aside the step that the command names.
            run.line.boundary = progress.iteration
        return run

    def _flags_for(self, checkpoint: Checkpoint | None) -> Config:
        """An older checkpoint may be from before the vocabulary grew, and the engine has its rows already."""
        if self._engine and checkpoint and (rows := self._engine.config.model.vocabulary) > checkpoint.model.vocabulary:
            return self._config.replace(padded_vocab_size=rows)
        return self._config

    def _require_same_datasets(self, streams: Streams, config: Config) -> None:
        everyone = self._control.gather(streams.users_splits())
        for rank, theirs in enumerate(everyone):
            if theirs != everyone[0] and not config.user_code.dataset:
                raise UserError(
                    f"The conversations give other tokens on rank {rank} than on rank 0. Give every node the same "
                    "files, or use storage that they share, for --data-cache-path too."
                )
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
        with control.agreed():
            require_room_to_offload(config, tuning.host_bytes, control.rank)
        self._engine_notes += tuning.notes
        config = config.replace(fp8_weight_cache_layers=tuning.cached_layers)
        runtime = make_runtime(config, self._device, control)
        with control.agreed():
            engine = Engine(config, runtime)
            notes = check_user_code(engine.model, config)
        if config.user_code.block:
            self._engine_notes += dict.fromkeys(note for theirs in control.gather(notes) for note in theirs)
        return engine

"""Find what a run starts from, and settle its configuration against that."""

import dataclasses
import os
from pathlib import Path

from megafp8.checkpoint.architecture import reconciled
from megafp8.checkpoint.folder import step_folder
from megafp8.checkpoint.growth import growth_notes, rows_for
from megafp8.checkpoint.interface import Checkpoint, Progress
from megafp8.checkpoint.manifest import stored_model
from megafp8.config import Config
from megafp8.config.batches import BatchSchedule
from megafp8.config.checks import checked
from megafp8.config.dormant import dormant_fields
from megafp8.config.flags import spelling
from megafp8.config.phases import transitions
from megafp8.errors import UserError
from megafp8.formats.detect import Place, chosen_tokenizer, no_tokenizer
from megafp8.optim import Schedule
from megafp8.parallel.control import Control
from megafp8.sft.splits import with_chosen_template
from megafp8.tokenizer.tokenizers import Tokenizer, build_tokenizer
from megafp8.training.downloads import fetch_checkpoint
from megafp8.training.origin import Origin, Places, command_of, decide


def find_origin(config: Config, control: Control) -> Origin:
    """All ranks call this together. Rank 0 looks at the folders and decides. A model on the Hub is then fetched."""
    flags, origin, present = config.checkpoint, Origin(), []
    with control.agreed():
        if control.rank == 0:
            places = Places(
                save=Place.of(flags.save) if flags.save else None,
                load=Place.of(flags.load) if flags.load else None,
                pretrained=Place.of(flags.pretrained_checkpoint, histories=False)
                if flags.pretrained_checkpoint
                else None,
            )
            origin = decide(flags, command_of(config, places), places, _dormant_in(places.save, config))
            present = [path for path in origin.paths[:1] if isinstance(path, Path) and os.path.exists(path)]
    origin, present = control.from_first((origin, present))
    with control.agreed():
        for path in present:
            if not os.path.exists(path):
                raise UserError(f"Rank {control.rank} does not see {path}. Use storage that all nodes share.")
    paths = [path if isinstance(path, Path) else fetch_checkpoint(path, control) for path in origin.paths]
    return dataclasses.replace(origin, paths=tuple(paths))


def _dormant_in(save: Place | None, config: Config) -> tuple[str, ...]:
    """The flags do not tell if the run in `save` has YaRN or experts, since its first weights may have brought them."""
    folders = [step_folder(save.listing.root, step) for step in reversed(save.listing.steps)] if save else []
    model = next(filter(None, map(stored_model, folders)), config.model)
    return dormant_fields(config.replace(model=model))


def settled(config: Config, checkpoint: Checkpoint | None) -> tuple[Config, Tokenizer]:
    """The checked configuration with its final architecture and vocabulary, and the tokenizer."""
    config = checked(reconciled(config, checkpoint) if checkpoint else config)
    asked, chosen = config.tokenizer.padded_vocab_size, chosen_tokenizer(config.tokenizer, config.given, checkpoint)
    if checkpoint and not chosen:
        raise no_tokenizer(checkpoint)
    settings, tokenizer = chosen or (config.tokenizer, build_tokenizer(config.tokenizer))
    config = dataclasses.replace(config, tokenizer=settings)
    if checkpoint:
        rows = rows_for(checkpoint, tokenizer, asked)
        config = config.replace(notes=(*config.notes, *growth_notes(checkpoint, rows)))
    else:
        rows = asked or tokenizer.vocab_size
        tokenizer = tokenizer.stopping_at(())  # Its generation settings were another model's.
    if rows < tokenizer.vocab_size:
        raise UserError(
            f"The tokenizer has {tokenizer.vocab_size} tokens, but --padded-vocab-size is {rows}. Raise it."
        )
    return checked(config.replace(vocabulary=rows)), with_chosen_template(config, tokenizer)


def require_own_epochs(config: Config, checkpoint: Checkpoint, data_changed: bool) -> None:
    """For another command than the one that began the run. Epochs are counted from the run's first sample."""
    progress = checkpoint.progress
    if config.sft.train_epochs is None or config.eval.skip_train or not (progress and progress.consumed_samples):
        return
    if data_changed or "data" not in progress.extras:
        raise UserError(
            f"{checkpoint.path} has taken {progress.consumed_samples:,} samples of other data, or in another order, "
            "and --train-epochs would count those. To begin a new run from its weights, name it with "
            "--pretrained-checkpoint or give --finetune. To go on with its run, give --train-samples for all of it."
        )


def require_same_batch_in_phases(config: Config, progress: Progress) -> None:
    """A phase's place in the data is counted from its steps."""
    if transitions(config) and progress.consumed_samples != BatchSchedule.of(config).samples_after(progress.iteration):
        raise UserError(
            f"--phase-transition-iterations needs one global batch size throughout, but the checkpoint has taken "
            f"{progress.consumed_samples:,} samples in {progress.iteration:,} steps. Give its --global-batch-size; or "
            "drop the flag, and change the blend on a resume."
        )


def chosen_schedule(config: Config, progress: Progress) -> tuple[Schedule, list[str]]:
    """The rate schedule, and notes on it. Flags that differ from a resumed run's need a side to be picked."""
    ours, saved = Schedule.of(config.rate, BatchSchedule.of(config)), progress.extras.get("schedule")
    if saved is None or config.eval.skip_train or config.checkpoint.override_opt_param_scheduler:
        return ours, []
    theirs = Schedule.restored(saved)
    if config.checkpoint.use_checkpoint_opt_param_scheduler:
        return theirs, []
    if not config.checkpoint.no_load_optim and (
        differences := [
            f"{spelling(name)} is {value} but was {getattr(theirs.config, name)}"
            for name, value in dataclasses.asdict(ours.config).items()
            if value != getattr(theirs.config, name) and name not in ours.same_lengths(theirs)
        ]
    ):
        raise UserError(
            f"The rate schedule differs from the checkpoint's: {'; '.join(differences)}. "
            "Give --override-opt-param-scheduler for the new one, or --use-checkpoint-opt-param-scheduler."
        )
    before, now = (schedule.at(progress.trained_samples).lr for schedule in (theirs, ours))
    moved = f"the new schedule, run length or batch size moves the learning rate from {before:.3g} to {now:.3g}"
    return ours, [moved] if before != now else []

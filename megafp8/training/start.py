"""Decide what a run starts from, and settle its configuration against that."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path

from megafp8.checkpoint.architecture import reconciled
from megafp8.checkpoint.folder import saved_steps
from megafp8.checkpoint.interface import Checkpoint, Progress
from megafp8.config import CheckpointConfig, Config
from megafp8.config.batches import BatchSchedule
from megafp8.config.checks import checked
from megafp8.config.flags import spelling
from megafp8.errors import UserError
from megafp8.formats.detect import chosen_tokenizer, locate, no_checkpoint, no_tokenizer
from megafp8.hub import is_hub_name
from megafp8.optim import Schedule
from megafp8.parallel.grid import Control
from megafp8.tokenizer.tokenizers import Tokenizer, build_tokenizer
from megafp8.training.downloads import fetch_checkpoint
from megafp8.training.lineage import launch_identity, stored_progress


@dataclass(frozen=True)
class Origin:
    """Where the weights come from: the first whole checkpoint in `paths`, or the seed if there is none."""

    paths: tuple[Path, ...] = ()
    resumes: bool = False  # Whether to take the checkpoint's progress and moments too, if it has any.
    launch: str = ""  # This job's identity, which its checkpoints record.
    own: bool = False  # Whether an earlier attempt of this job saved them, so that --no-load-optim does not apply.


def find_origin(config: Config, control: Control) -> Origin:
    """A mistyped path never means a fresh start, and a fresh start never overwrites another run."""
    restarted = control.any(int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")) > 0)
    launch, save = control.gather(launch_identity(config))[0], config.checkpoint.save
    with control.agreed():
        # torchrun also restarts a job that was refused for its --save folder, so a restart alone proves nothing.
        saved = locate(save) if restarted and save and saved_steps(Path(save).expanduser()) else []
        newest = next(filter(None, map(stored_progress, saved)), None)
        own = bool(newest and newest.extras.get("launch") == launch)
        origin = Origin(tuple(saved), resumes=True) if own else _origin(config.checkpoint)
    if len({(origin.resumes, *(path.name for path in origin.paths)) for origin in control.gather(origin)}) > 1:
        raise UserError("The ranks see different checkpoints under --load. Use storage that all nodes share.")
    if origin.paths and control.from_first(is_hub_name(str(origin.paths[0]))):
        origin = dataclasses.replace(origin, paths=(fetch_checkpoint(str(origin.paths[0]), control),))
    return dataclasses.replace(origin, launch=launch, own=own)


def _located(name: str, step: int | None, hub: bool = True) -> list[Path]:
    """As `locate`, but a model on the Hub stays a name, for the ranks to fetch together."""
    return [Path(name)] if hub and step is None and is_hub_name(name) else locate(name, step, hub)


def _origin(config: CheckpointConfig) -> Origin:
    saved = saved_steps(Path(config.save).expanduser()) if config.save else []
    continues = bool(config.load and config.save and _resolved(config.load) == _resolved(config.save))
    may_be_empty = (continues and not config.finetune) or bool(config.pretrained_checkpoint)
    origin = Origin()
    if config.load:
        paths = _located(config.load, config.ckpt_step, hub=not (continues or may_be_empty))
        if not paths and (config.exit_on_missing_checkpoint or not may_be_empty):
            raise no_checkpoint(config.load, "--load")
        if not paths and config.ckpt_step is not None and not config.pretrained_checkpoint:
            raise UserError(f"--ckpt-step {config.ckpt_step} is not in {config.load}, which holds no checkpoint.")
        origin = Origin(tuple(paths), resumes=not config.finetune or bool(continues and config.pretrained_checkpoint))
    if not origin.paths and config.pretrained_checkpoint:
        origin = Origin(tuple(_located(config.pretrained_checkpoint, config.ckpt_step)))
        if not origin.paths:
            raise no_checkpoint(config.pretrained_checkpoint, "--pretrained-checkpoint")
    inside = bool(config.save and origin.paths and _resolved(origin.paths[0]).parent == _resolved(config.save))
    if saved and not (inside and origin.resumes):
        raise UserError(
            f"--save {config.save} holds checkpoints up to step {saved[-1]}, which this run would overwrite. "
            f"To go on from them, give --load {config.save} without --finetune (name the first weights with "
            "--pretrained-checkpoint). To start anew, choose another folder."
        )
    return origin if origin.resumes else Origin(origin.paths[:1])


def _resolved(path: str | Path) -> Path:
    return Path(path).expanduser().resolve()


def settled(config: Config, checkpoint: Checkpoint | None) -> tuple[Config, Tokenizer]:
    """The checked configuration with its final architecture and vocabulary, and the tokenizer."""
    config = checked(reconciled(config, checkpoint) if checkpoint else config)
    asked, chosen = config.tokenizer.padded_vocab_size, chosen_tokenizer(config.tokenizer, config.given, checkpoint)
    if checkpoint and not chosen:
        raise no_tokenizer(checkpoint)
    settings, tokenizer = chosen or (config.tokenizer, build_tokenizer(config.tokenizer))
    config = dataclasses.replace(config, tokenizer=settings)
    rows = checkpoint.model.vocabulary if checkpoint else asked or tokenizer.vocab_size
    if asked and asked != rows:
        raise UserError(f"--padded-vocab-size is {asked}, but the checkpoint has {rows} rows. Drop the flag.")
    if rows < tokenizer.vocab_size:
        owner, fix = ("the checkpoint", "Use its own tokenizer") if checkpoint else ("--padded-vocab-size", "Raise it")
        raise UserError(f"The tokenizer has {tokenizer.vocab_size} tokens, but {owner} has only {rows}. {fix}.")
    return checked(config.replace(vocabulary=rows)), tokenizer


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
            if value != getattr(theirs.config, name)
        ]
    ):
        raise UserError(
            f"The rate schedule differs from the checkpoint's: {'; '.join(differences)}. "
            "Give --override-opt-param-scheduler for the new one, or --use-checkpoint-opt-param-scheduler."
        )
    before, now = (schedule.at(progress.trained_samples).lr for schedule in (theirs, ours))
    moved = f"the new schedule, run length or batch size moves the learning rate from {before:.3g} to {now:.3g}"
    return ours, [moved] if before != now else []

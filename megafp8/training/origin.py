"""What a launch starts from, as a pure function of its flags and of what the folders hold.

If `--save` holds a line of steps that this same command began, the launch goes on from that line's newest step. So a
requeue, a restart after a failure, a node that joins and a branch that is launched again are one case, and the flags
that say where to start count only the first time. Otherwise those flags decide. A mistyped path never means a fresh
start, and a fresh start never overwrites another run.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from megafp8.checkpoint.history import Command, History
from megafp8.config import CheckpointConfig, Config
from megafp8.config.flags import spelling
from megafp8.errors import UserError
from megafp8.formats.detect import HubName, Place
from megafp8.training.changes import Reach, default_values, differing_flags, flag_values, reaches


class Places(NamedTuple):
    """What the three flags' paths hold. Each is None if its flag is not given."""

    save: Place | None
    load: Place | None
    pretrained: Place | None


@dataclass(frozen=True)
class Origin:
    """Where the weights come from: the first whole checkpoint in `paths`, or the seed if there is none."""

    paths: tuple[Path | HubName, ...] = ()
    resumes: bool = False  # Whether to take the checkpoint's progress and moments too, if it has any.
    goes_on: bool = False  # Whether the paths are what `--save` offers, as opposed to the start of a new line.
    command: Command = field(default_factory=dict)  # The one that began the line, which its checkpoints record.
    own: bool = False  # Whether that is this launch's, and the launch goes on for that reason.
    notes: tuple[str, ...] = ()  # For the summary.


def command_of(config: Config, places: Places) -> Command:
    """Only the flags that are not at their defaults, so that a release with more flags still knows the command."""
    defaults = default_values()
    command = {
        name: value
        for name, value in flag_values(config).items()
        if value != defaults[name] and reaches()[name] > Reach.OPERATION
    }
    if places.load:
        command["load"] = _name_in_save(places) or os.path.normpath(places.load.name)
    if config.user_code.name and "extension" not in command:
        command["extension"] = config.user_code.name
    return command


def decide(flags: CheckpointConfig, command: Command, places: Places, dormant: tuple[str, ...] = ()) -> Origin:
    """Two commands are the same though they differ in fields that start with one of `dormant`."""
    save, name_in_save = places.save, _name_in_save(places)
    newest = save.listing.newest() if save else None
    began = newest.command if newest else None
    if save and began is not None and all(name.startswith(dormant) for name in differing_flags(began, command)):
        notes = _notes_on_going_on(flags, name_in_save)
        return Origin(tuple(save.listing.offered()), resumes=True, goes_on=True, command=began, own=True, notes=notes)

    paths, resumes = _named_start(flags, places)
    resumes_in_save = bool(resumes and name_in_save)
    if save and not resumes_in_save:
        _require_unused(save, command)
    goes_on = resumes_in_save and name_in_save == "." and flags.ckpt_step is None
    if goes_on and began is not None and not flags.no_load_optim:
        command = began  # Nothing here is for the first time only, so the line stays its first command's.
    notes = ()
    if resumes_in_save and not goes_on and not command.get("skip_train") and (others := _difference(newest, command)):
        notes = (f"a new line of steps begins here, since the command that began the last one differs in {others}",)
    return Origin(tuple(paths if resumes else paths[:1]), resumes, goes_on, command, notes=notes)


def advice_on_extending(flags: CheckpointConfig) -> str:
    """A longer run is another command, for which the flags that say where to start would count again."""
    if flags.load == flags.save and flags.ckpt_step is None and not (flags.finetune or flags.no_load_optim):
        return "Raise --train-iters, or the flag that gives its length, to extend it."
    return (
        f"To extend it, raise --train-iters or the flag that gives its length, and give --load {flags.save} without "
        "--ckpt-step, --finetune or --no-load-optim."
    )


def _named_start(flags: CheckpointConfig, places: Places) -> tuple[list[Path | HubName], bool]:
    """The checkpoints that the flags name, and whether they are resumed. Only those of `--load` can be."""
    continues = _name_in_save(places) == "."
    may_be_empty = (continues and not flags.finetune) or bool(places.pretrained)
    if places.load:
        if paths := places.load.offered(flags.ckpt_step, hub=not (continues or may_be_empty)):
            return paths, not flags.finetune or bool(continues and places.pretrained)
        if flags.exit_on_missing_checkpoint or not may_be_empty:
            raise places.load.no_checkpoint("--load")
        if flags.ckpt_step is not None and not places.pretrained:
            raise UserError(f"--ckpt-step {flags.ckpt_step} is not in {flags.load}, which holds no checkpoint.")
    if places.pretrained:
        if paths := places.pretrained.offered(flags.ckpt_step, hub=True):
            return paths, False
        raise places.pretrained.no_checkpoint("--pretrained-checkpoint")
    return [], False


def _name_in_save(places: Places) -> str | None:
    """A dot if `--load` is the `--save` folder, however it is spelt, and a step's name if it is one of its steps."""
    save, load = places.save, places.load
    if not (save and load):
        return None
    if load.real == save.real:
        return "."
    if load.inside == save.real:
        return load.listing.root.name
    return load.real.name if load.real.parent == save.real else None


def _notes_on_going_on(flags: CheckpointConfig, name_in_save: str | None) -> tuple[str, ...]:
    spent = {
        "--load": flags.load and name_in_save != ".",
        "--ckpt-step": flags.ckpt_step is not None,
        "--finetune": flags.finetune,
        "--no-load-optim": flags.no_load_optim,
    }
    note = f"this same command began the run in {flags.save}, and so goes on from there"
    if names := [name for name, given in spent.items() if given]:
        return (f"{note}; {', '.join(names)} counted at its first launch",)
    return () if flags.load else (note,)


def _difference(newest: History | None, command: Command) -> str:
    """The flags in which `command` differs from the one that began a line, if that is known."""
    if newest is None or newest.command is None:
        return ""
    return ", ".join(map(spelling, differing_flags(newest.command, command)[:8]))


def _require_unused(save: Place, command: Command) -> None:
    listing = save.listing
    if listing.steps:
        others = _difference(listing.newest(), command)
        why = f" The command that began them differs in {others}." if others else ""
        raise UserError(
            f"--save {save.name} holds checkpoints up to step {max(listing.steps)}, which this run would overwrite."
            f"{why} To go on from them, give --load {save.name} without --finetune (name the first weights with "
            "--pretrained-checkpoint). To start anew, choose another folder."
        )
    if listing.abandoned:
        raise UserError(
            f"--save {save.name} holds only checkpoints that were set aside, such as {listing.abandoned[-1]}. "
            "To go on from one, name it with --load. To start anew, choose another folder."
        )

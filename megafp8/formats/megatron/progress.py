"""How far a Megatron run had come: its counters, its schedule and its loss scale."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megafp8.checkpoint.interface import Progress
from megafp8.checkpoint.lazy import Lazy
from megafp8.checkpoint.reading import parsing
from megafp8.config import RateConfig
from megafp8.config.flags import flag_fields, spelling
from megafp8.formats.megatron.typed_args import flag_values
from megafp8.formats.settings import Settings
from megafp8.formats.torch_file import load_saved
from megafp8.optim import Schedule
from megafp8.optim.loss_scale import LossScale
from megafp8.parallel import Box

RELEASE = "release"  # The name of a step that holds only weights.


def saved_progress(path: Path, args: Settings, common: dict[str, Any], notes: list[str]) -> Progress | None:
    """None if the checkpoint holds only weights. It adds to `notes`."""
    if path.name == RELEASE or not isinstance(common.get("iteration"), int):
        return None
    iteration = common["iteration"]
    scheduler = common.get("opt_param_scheduler") or {}
    optimizer = common.get("optimizer")
    counters = args.values | _train_state(path / "train_state.pt")
    consumed = counters.get("consumed_train_samples") or iteration * args.count("global_batch_size", default=1)
    progress = Progress(
        iteration=iteration,
        consumed_samples=consumed,
        consumed_valid=counters.get("consumed_valid_samples", 0),
        trained_samples=scheduler.get("num_steps", consumed),
        adam_steps=round(max(_numbers(optimizer, "common_step", "step"), default=iteration)),
    )
    counts = progress.iteration, progress.consumed_samples, progress.consumed_valid, progress.trained_samples
    if not all(isinstance(count, int) and count >= 0 for count in counts):
        raise ValueError("its counts of steps and samples are not all whole numbers")
    if schedule := _schedule(args, scheduler):
        if lack := _what_is_lacking(schedule):
            notes.append(f"warning: its rate schedule is not read, since {lack}")
        else:
            progress.extras["schedule"] = dataclasses.asdict(schedule)
    if args.switch("fp16") and (scale := next(_numbers(optimizer, "scale"), None)):
        hysteresis = args.count("hysteresis", default=2)
        clean_steps = round(next(_numbers(optimizer, "growth_tracker"), 0))
        overflows = hysteresis - round(next(_numbers(optimizer, "hysteresis_tracker"), hysteresis))
        progress.extras["loss_scale"] = dataclasses.asdict(LossScale(scale, clean_steps, overflows))
    return progress


def _schedule(args: Settings, scheduler: dict[str, Any]) -> Schedule | None:
    """The rate schedule, with the flags as the user gave them: Megatron writes its defaults over them."""
    if not {"max_lr", "lr_warmup_steps", "lr_decay_steps", "wd_incr_steps"} <= scheduler.keys():
        return None
    values = args.values | {"lr": scheduler["max_lr"], "min_lr": scheduler["min_lr"]}
    values["lr_decay_style"] = scheduler["lr_decay_style"]
    if scheduler["lr_decay_steps"] == scheduler["wd_incr_steps"]:
        values |= {"lr_decay_iters": None, "lr_decay_samples": None}
    # The scheduler's weight decay is the one that acts. Under Megatron-Bridge the optimizer's may be another.
    values["weight_decay_incr_style"] = scheduler["wd_incr_style"]
    if scheduler["wd_incr_style"] == "constant":
        values |= {"weight_decay": scheduler["end_wd"], "start_weight_decay": None, "end_weight_decay": None}
    else:
        values |= {"start_weight_decay": scheduler["start_wd"], "end_weight_decay": scheduler["end_wd"]}
    config = RateConfig(**flag_values(Settings(args.source, values), flag_fields(RateConfig)))
    tail = config.lr_wsd_decay_samples or 0
    if config.lr_wsd_decay_iters and not tail:
        tail = config.lr_wsd_decay_iters * args.count("global_batch_size")
    return Schedule(config, scheduler["lr_warmup_steps"], scheduler["lr_decay_steps"], tail, scheduler["wd_incr_steps"])


def _what_is_lacking(schedule: Schedule) -> str | None:
    """Why megafp8 cannot follow a saved schedule, if it cannot. A fork may have curves of its own."""
    config = schedule.config
    for field in flag_fields(RateConfig):
        if (choices := field.metadata["choices"]) and (value := getattr(config, field.name)) not in choices:
            return f"megafp8 has no {spelling(field.name)} {value[:80]}"
    if config.lr_decay_style == "WSD" and not schedule.tail:
        return "it does not give the length of WSD's tail"
    return None


def _train_state(path: Path) -> dict[str, int]:
    """Megatron-Bridge and the latest releases keep the counters in a file of their own, and not in the arguments."""
    if not path.exists():
        return {}
    with parsing(path):
        state = load_saved(path)
        return {key: int(_value(state[key])) for key in ("consumed_train_samples", "consumed_valid_samples")}


def _value(scalar: Lazy) -> float:
    return scalar.read(Box.whole(scalar.shape)).item()


def _numbers(nested: Any, *keys: str, seen: set[int] | None = None) -> Iterator[float]:
    """The numbers under these keys at any depth: each kind of optimizer nests its state in its own way.

    A pickle can hold one container in many places, or inside itself, so each is entered once.
    """
    seen = set() if seen is None else seen
    if not isinstance(nested, list | dict) or id(nested) in seen:
        return
    seen.add(id(nested))
    for key, value in nested.items() if isinstance(nested, dict) else enumerate(nested):
        if key in keys and isinstance(value, Lazy):
            yield _value(value)
        elif key in keys and isinstance(value, int | float):
            yield value
        else:
            yield from _numbers(value, *keys, seen=seen)

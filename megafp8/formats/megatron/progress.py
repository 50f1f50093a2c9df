"""How far a Megatron run had come: its counters, its schedule and its loss scale."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megafp8.checkpoint.interface import Progress
from megafp8.checkpoint.lazy import Lazy
from megafp8.checkpoint.reading import parsing
from megafp8.formats.megatron import args as megatron_args
from megafp8.formats.settings import Settings
from megafp8.formats.torch_file import load_saved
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
    if schedule := megatron_args.schedule(args, scheduler):
        if lack := megatron_args.what_is_lacking(schedule):
            notes.append(f"warning: its rate schedule is not read, since {lack}")
        else:
            progress.extras["schedule"] = dataclasses.asdict(schedule)
    if args.switch("fp16") and (scale := next(_numbers(optimizer, "scale"), None)):
        hysteresis = args.count("hysteresis", default=2)
        clean_steps = round(next(_numbers(optimizer, "growth_tracker"), 0))
        overflows = hysteresis - round(next(_numbers(optimizer, "hysteresis_tracker"), hysteresis))
        progress.extras["loss_scale"] = dataclasses.asdict(LossScale(scale, clean_steps, overflows))
    return progress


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

"""What is checked of a combination. Each check yields its problems, or raises `LeftOut`."""

import contextlib
import dataclasses
import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import transformers
from torch import Tensor

import megafp8
from benchmarks.combinations import closeness
from benchmarks.combinations.draw import Execution
from benchmarks.combinations.extensions import extension_for
from benchmarks.combinations.runs import FIRST, LAST, SECOND, SKIPPED, LeftOut, Run, Runs
from megafp8.cli import convert
from megafp8.config.checks import checked
from megafp8.errors import UserError
from megafp8.hardware import GPUS
from megafp8.parallel import Box
from megafp8.planner.assumptions import completed
from megafp8.planner.plan import make_plan
from tests.runs import relative_error, stored_state, words

LOGITS_LIMIT = 1e-5  # Both sides compute in FP32.
RECODED_LIMIT = 0.07  # An FP8 moment whose groups a layout cuts otherwise is rounded again, each value by up to 1/16.
PEAK_LIMIT = 0.01
RESIDENT = "parameter_bytes", "gradient_bytes", "optimizer_bytes"
CLOCKED = "step_seconds", "tokens_per_second"


def against_one_process_in_fp32(runs: Runs) -> Iterator[str]:
    _require_same_mathematics(runs, runs.combination.first)
    for step in FIRST, SECOND:
        yield from closeness.differences(runs, runs.in_fp32, step)


def against_one_process(runs: Runs) -> Iterator[str]:
    _require_same_mathematics(runs, runs.combination.first)
    for step in FIRST, LAST:
        yield from closeness.differences(runs, runs.whole, step)


def resumed_exactly(runs: Runs) -> Iterator[str]:
    whole, resumed = runs.whole, runs.resumed
    yield from _unequal(_stored(resumed, SECOND), _stored(whole, SECOND))
    ours, theirs = (dataclasses.asdict(run.checkpoint(SECOND).progress) for run in (resumed, whole))
    yield from _unequal_values("the progress", ours | ours.pop("extras"), theirs | theirs.pop("extras"))
    for kind in "train", "valid", "experts", "layer_stats", "fp8", "fp8_audit":
        for row, expected in zip(resumed.rows(kind, SECOND), whole.rows(kind, SECOND), strict=True):
            yield from _unequal_values(f"the {kind} row", row, expected)


def loaded_at_another_layout(runs: Runs) -> Iterator[str]:
    ours, theirs = runs.moved.state(SKIPPED), runs.resumed.state(SECOND)
    if "fp8" in runs.combination.chosen.get("narrow moments", ""):
        for name in [name for name in ours if "/" in name and not torch.equal(ours[name], theirs[name])]:
            if not (error := relative_error(ours.pop(name), theirs.pop(name))) <= RECODED_LIMIT:
                yield f"{name} is off by {error:.2g}"
    yield from _unequal(ours, theirs)
    yield from _unequal(_amaxes(runs.moved, SKIPPED), _amaxes(runs.resumed, SECOND))


def trained_on_at_another_layout(runs: Runs) -> Iterator[str]:
    _require_same_mathematics(runs, runs.combination.first)
    _require_same_mathematics(runs, runs.combination.other)
    yield from closeness.differences(runs, runs.moved, LAST)


def exported_to_hugging_face(runs: Runs) -> Iterator[str]:
    folder = _exported(runs, "hf")
    tokens, ours = _logits(runs.whole.folder)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        found = {"transformers": theirs(tokens).logits, "the export, read back,": _logits(folder)[1]}
    for whose, logits in found.items():
        if not (error := relative_error(logits, ours)) <= LOGITS_LIMIT:
            yield f"{whose} has logits that are off by {error:.2g}"


def exported_to_megatron(runs: Runs) -> Iterator[str]:
    folder = _exported(runs, "megatron")
    # Megatron has no state for an extension's rule, and wants some for each frozen tensor.
    has_state = not any(name.startswith(("frozen", "own optimizer")) for name in runs.combination.chosen)
    yield from _unequal(stored_state(folder), stored_state(runs.whole.folder, moments=has_state))
    yield from _unequal({"logits": _logits(folder)[1]}, {"logits": _logits(runs.whole.folder)[1]})


def planned(runs: Runs) -> Iterator[str]:
    """Under EP or a capacity the router decides a rank's loads. The plan is then for the worst, and only a bound."""
    combination, (real,) = runs.combination, runs.whole.rows("memory", FIRST)
    layout = combination.first.layout
    worst = ["--moe-planned-imbalance", str(layout.ep)] if layout.ep > 1 else []
    is_bound = layout.ep > 1 or "capacity" in combination.chosen
    config = megafp8.Config.from_args([*runs.flags(combination.first), *worst])
    if extension := extension_for(combination.chosen):
        config = config.replace(user_code=extension)
    plan = make_plan(checked(completed(config, layout.ranks)[0]), GPUS["h100"])
    peak, stages = plan.largest_rank.memory.peak_bytes, [rank.memory for rank in plan.ranks]
    resident = [real[field] for field in RESIDENT]
    if resident not in (offered := [[getattr(stage, field) for field in RESIDENT] for stage in stages]):
        yield f"the run's {', '.join(RESIDENT)} are {resident}, and the plan's stages have {offered}"
    host = max(stage.host_bytes for stage in stages)
    for name, expected in ("peak_bytes", peak), ("host_bytes", host):
        excess = real[name] - expected
        if excess > PEAK_LIMIT * expected or (-excess > PEAK_LIMIT * expected and not is_bound):
            yield f"the run's {name} is {real[name]:,}, and the plan's {expected:,}"


CHECKS: dict[str, Callable[[Runs], Iterator[str]]] = {
    "against one process, in FP32": against_one_process_in_fp32,
    "against one process, in its own types": against_one_process,
    "resumed exactly": resumed_exactly,
    "loaded at another layout": loaded_at_another_layout,
    "trained on at that layout": trained_on_at_another_layout,
    "exported to Hugging Face": exported_to_hugging_face,
    "exported to Megatron": exported_to_megatron,
    "planned": planned,
}


def _require_same_mathematics(runs: Runs, execution: Execution) -> None:
    if feature := runs.combination.why_not_as_one_process(execution.layout):
        raise LeftOut(f"{feature} depends on the layout")


def _exported(runs: Runs, to: str) -> Path:
    """A refusal must name an extension's blocks or a flag, and leave nothing behind."""
    folder = runs.folder / to
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            convert.main(words(runs.whole.folder, folder, "--to", to))
    except UserError as error:
        if folder.exists():
            raise
        if "has blocks from the extension" in str(error):
            raise LeftOut("refused by name, for an extension's layers") from None
        if re.search(r"cannot reproduce .*--[a-z]", str(error)):
            raise LeftOut("refused by name, since no family computes the model") from None
        raise
    return folder


def _logits(path: Path) -> tuple[Tensor, Tensor]:
    tokens = torch.randint(67, (2, 16), generator=torch.Generator().manual_seed(0))
    with contextlib.redirect_stderr(io.StringIO()):
        return tokens, megafp8.load_model(path)(tokens)


def _stored(run: Run, step: int, prefix: str = "") -> dict[str, Tensor]:
    """The bytes of every tensor in the checkpoint, with the codes of FP8 moments and the histories of amaxes."""
    checkpoint = run.checkpoint(step)
    tensors = {name: tensor for name, tensor in checkpoint.manifest["tensors"].items() if name.startswith(prefix)}
    return {
        name: checkpoint.read(name, Box.whole(each["shape"])).flatten().view(torch.uint8)
        for name, each in tensors.items()
    }


def _amaxes(run: Run, step: int) -> dict[str, Tensor]:
    return _stored(run, step, "amax_history/")


def _unequal(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> Iterator[str]:
    if ours.keys() != theirs.keys():
        yield f"the tensors differ: {sorted(ours.keys() ^ theirs.keys())}"
    elif names := [name for name in ours if not torch.equal(ours[name], theirs[name])]:
        yield f"{len(names)} of {len(ours)} tensors have other bits, such as {', '.join(names[:4])}"


def _unequal_values(what: str, ours: dict, theirs: dict) -> Iterator[str]:
    for name in sorted({*ours, *theirs} - {*CLOCKED}):
        if ours.get(name) != theirs.get(name):
            yield f"{what} has {name} {ours.get(name)}, and {theirs.get(name)} without the break"

"""The facts about a checkpoint that `megafp8 inspect` shows."""

import math
from collections.abc import Iterable

from megafp8.checkpoint.folder import saved_steps, step_folder
from megafp8.checkpoint.interface import Checkpoint
from megafp8.checkpoint.native import NativeCheckpoint
from megafp8.config import ModelConfig
from megafp8.config.flags import changed_flags, spelling


def describe(checkpoint: Checkpoint, verify: bool, tensors: bool) -> dict[str, object]:
    """JSON values. Without `verify`, no tensor is read."""
    path, progress, shapes = checkpoint.path, checkpoint.progress, checkpoint.shapes()

    def types(names: Iterable[str]) -> list[str]:
        return sorted({_type_name(checkpoint, name) for name in names})

    facts: dict[str, object] = {
        "format": checkpoint.format,
        "path": str(path),
        "bytes": sum(file.stat().st_size for file in path.rglob("*") if file.is_file()),
        "parameters": sum(map(math.prod, shapes.values())),
        "vocabulary": checkpoint.model.vocabulary,
        "flags": _flags(checkpoint.model),
        "weights": types(shapes),
    }
    if record := checkpoint.extension:
        facts["extension"] = record.title
    for slot, names in checkpoint.state_names().items():
        facts.setdefault(slot, types(names))
    if progress:
        if not checkpoint.has_state:
            facts["optimizer_state"] = f"none to restore: {checkpoint.why_no_state}"
        facts |= {"iteration": progress.iteration, "consumed_samples": progress.consumed_samples}
        if path == step_folder(path.parent, progress.iteration):
            facts["saved_steps"] = saved_steps(path.parent)
    if isinstance(checkpoint, NativeCheckpoint) and checkpoint.mean_of:
        shares: dict[str, float] = {}
        for source, share in checkpoint.mean_of:
            shares[source] = shares.get(source, 0.0) + share
        facts["mean_of"] = shares
    elif isinstance(checkpoint, NativeCheckpoint):
        facts["saved_at"] = ", ".join(f"{axis.upper()} {size}" for axis, size in checkpoint.layout.items())
    if (history := checkpoint.history) and progress and not history.is_inferred:
        facts |= {"consumed_tokens": progress.consumed_tokens, "id": history.id, "parent": history.parent or "none"}
    tokenizer = checkpoint.tokenizer()
    facts["tokenizer"] = f"{tokenizer[0].tokenizer_type}, {tokenizer[1].vocab_size:,} tokens" if tokenizer else "none"
    if checkpoint.notes:
        facts["notes"] = list(checkpoint.notes)
    if tensors:
        facts["tensors"] = {name: f"{_type_name(checkpoint, name)} {list(shape)}" for name, shape in shapes.items()}
    if verify:
        facts["verified"] = "every checksum" if checkpoint.verify() else "sizes only: the files have no checksums"
    return facts


def _type_name(checkpoint: Checkpoint, name: str) -> str:
    return str(checkpoint.dtype(name)).removeprefix("torch.")


def _flags(model: ModelConfig) -> str:
    """The words that describe this architecture on a command line."""
    values = changed_flags(model)
    return " ".join(spelling(name) + ("" if value is True else f" {value}") for name, value in values.items())

"""Write the weighted mean of checkpoints as a checkpoint of our own, one box at a time.

Each box is read from every source in turn, summed in FP64, and rounded once to FP32. The boxes are those in which the
first source is stored, so the steps of one run are each read exactly once, whatever their layout.
"""

import dataclasses
import math
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megafp8.checkpoint import manifest
from megafp8.checkpoint.alike import require_one_model, shared_tokenizer
from megafp8.checkpoint.contents import OwnedBox
from megafp8.checkpoint.growth import require_rows_for
from megafp8.checkpoint.history import History
from megafp8.checkpoint.interface import MASTER, Checkpoint, MismatchedState, Progress
from megafp8.checkpoint.lazy import new_chunk
from megafp8.checkpoint.new_folder import staged_folder
from megafp8.checkpoint.save import save_alone
from megafp8.config import TokenizerConfig
from megafp8.errors import UserError
from megafp8.tokenizer.tokenizers import Tokenizer

_LARGEST = torch.finfo(torch.float32).max
# The length that `eval` scores at, and the layers that an export in FP8 leaves in BF16.
_KEPT_FLAGS = ("seq_length", "bf16_layers")


@dataclasses.dataclass
class _FalseMasters(Exception):
    path: Path  # Of their source.


def write_average(
    sources: Sequence[Checkpoint],
    weights: Sequence[float],
    folder: Path,
    tokenizer: tuple[TokenizerConfig, Tokenizer] | None = None,
) -> list[str]:
    """Fill a new or empty folder, and return notes for the user. Without a `tokenizer`, it gets the sources' own."""
    first = sources[0]
    for other in sources[1:]:
        require_one_model(first, other)
    notes = [f"{source.path}: {note}" for source in sources for note in source.notes]
    if tokenizer is None:
        tokenizer, tokenizer_notes = shared_tokenizer(sources)
        notes += tokenizer_notes
    if tokenizer is None:
        notes.append("it has no tokenizer; to include one, name it with --tokenizer-type and --tokenizer-model")
    else:
        require_rows_for(first, tokenizer[1])

    parts = [
        OwnedBox(name, shape, box, tensor=torch.empty(0, dtype=torch.float32, device="meta"))
        for name, shape in first.shapes().items()
        for box in first.boxes(name)
    ]
    settings = _settings(sources, _history(sources, weights), tokenizer[0] if tokenizer else TokenizerConfig())
    files = tokenizer[1].files() if tokenizer else {}
    with_masters = {source.path for source in sources if source.has_masters}
    while True:
        try:
            with staged_folder(folder, last=manifest.NAME) as scratch:
                save_alone(scratch, parts, _means(sources, weights, parts, with_masters), settings, files)
            return notes
        except _FalseMasters as found:  # Only reading them shows it. Start again, so that none of them counts.
            with_masters.remove(found.path)
            notes.append(f"{found.path}: its weights are taken, since the optimizer's masters do not fit them")


def shares(weights: Sequence[float]) -> list[float]:
    """They add up to 1."""
    return [weight / math.fsum(weights) for weight in weights]


def _means(
    sources: Sequence[Checkpoint], weights: Sequence[float], parts: list[OwnedBox], with_masters: Collection[Path]
) -> Iterator[Tensor]:
    """Each part's values in FP32. Gains take the first source's form: under --apply-layernorm-1p they are less by 1."""
    # A power of two brings the weights near 1 and rounds nothing, as dividing them by their sum would.
    exponent = math.frexp(max(weights))[1]
    factors = [math.ldexp(weight, -exponent) for weight in weights]
    buffers = torch.empty(2, max(part.box.numel for part in parts), dtype=torch.float64)
    for part in parts:
        total, term = (buffer[: part.box.numel].view(part.box.size) for buffer in buffers)
        total.zero_()
        for source, factor in zip(sources, factors, strict=True):
            try:
                term.copy_(source.read(f"{MASTER}/{part.name}" if source.path in with_masters else part.name, part.box))
            except MismatchedState:
                raise _FalseMasters(source.path) from None
            source.release()
            _require_finite(term, part.name, source)
            if part.name.endswith("norm.weight"):
                term += source.model.apply_layernorm_1p - sources[0].model.apply_layernorm_1p
            total.add_(term, alpha=factor)
        yield new_chunk(part.box.size, torch.float32).copy_(total.div_(math.fsum(factors)))


def _require_finite(values: Tensor, name: str, source: Checkpoint) -> None:
    """As FP32. A mean lies between its terms, so it is then finite too."""
    for extreme in map(float, values.aminmax()):
        if not abs(extreme) <= _LARGEST:
            raise UserError(
                f"{name} in {source.path} holds {extreme}. Leave that checkpoint out, or take one from before its run "
                "diverged."
            )


def _history(sources: Sequence[Checkpoint], weights: Sequence[float]) -> History:
    """A mean is on no run's line. In place of a run's command, it records what it was made of."""
    command = {"sources": [str(source.path) for source in sources], "weights": shares(weights)}
    return History(stretch=f"{manifest.AVERAGE}{os.urandom(6).hex()}", step=0, command=command)


def _settings(sources: Sequence[Checkpoint], history: History, tokenizer: TokenizerConfig) -> dict[str, Any]:
    """Of a run's flags it keeps the dropouts, for --use-checkpoint-args, and those of `_KEPT_FLAGS`."""
    first = sources[0]
    dropouts = next((source.dropouts for source in sources if source.dropouts), None)
    flags = dataclasses.asdict(dropouts) if dropouts else None
    for name in _KEPT_FLAGS:
        if flags and (value := next(filter(None, ((source.flags or {}).get(name) for source in sources)), None)):
            flags[name] = value
    return {
        "history": dataclasses.asdict(history),
        "flags": flags,
        "model": dataclasses.asdict(first.model),
        "tokenizer": dataclasses.asdict(tokenizer),
        "progress": dataclasses.asdict(Progress()),
        "layout": dict.fromkeys(manifest.axes(first.model), 1),
        "has_moments": False,
        "extension": dataclasses.asdict(first.extension) if first.extension else None,
    }

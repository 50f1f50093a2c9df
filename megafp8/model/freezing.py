"""`--freeze`: which logical tensors do not train, and stacked parameters of which only some do."""

import itertools
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from megafp8.errors import UserError
from megafp8.fp8 import WeightMemo
from megafp8.model.parameter import Parameter
from megafp8.model.patterns import matches, require_matches


def is_frozen(name: str, patterns: Sequence[str]) -> bool:
    """`name` is a logical tensor's."""
    return matches(name, patterns)


def require_sound_patterns(patterns: Sequence[str], trained: Collection[str], expert_biases: Collection[str]) -> None:
    """`trained` names the whole model's tensors that would have gradients. A pattern may hold an expert bias too."""
    require_matches("--freeze", patterns, [*trained, *expert_biases], "tensor that would train")
    if all(is_frozen(name, patterns) for name in trained):
        raise UserError("--freeze leaves no tensor to train. Narrow it, or give --skip-train in its place.")


class Stack:
    """Stands in a linear layer for a parameter whose logical tensors do not all train, such as Q, K and V without K.

    Each is then a parameter of its own, and they are joined in a copy for each use.
    """

    scale = None  # Its parts are never held in FP8, since they must share a scale.
    trains = True

    def __init__(self, whole: Parameter, key: Callable[[str], object] = lambda name: name) -> None:
        """Neighbours whose names have one `key` stay one parameter. Its name, which FP8 moments go by, says which."""
        self.shape = whole.shape
        self.parts = []
        for _, alike in itertools.groupby(whole.pieces, key=lambda piece: key(piece.name)):
            pieces = list(alike)
            name = pieces[0].name if len(pieces) == 1 else f"{pieces[0].name}..{pieces[-1].name}"
            part = Parameter(name, pieces, whole.kind, whole.init, whole.data_parallel)
            part.info = whole.info  # So that a user's optimizer chooses as it would for the whole.
            self.parts.append(part)

    @property
    def memo(self) -> WeightMemo:
        return next((part for part in self.parts if part.trains), self.parts[0]).memo

    def read(self) -> Tensor:
        return torch.cat([part.read() for part in self.parts])


def stacked_unless_alike(parameter: Parameter, patterns: Sequence[str]) -> Parameter | Stack:
    return Stack(parameter) if len({is_frozen(piece.name, patterns) for piece in parameter.pieces}) > 1 else parameter


def parts_of(tensor: Parameter | Stack | None) -> list[Parameter]:
    if isinstance(tensor, Stack):
        return tensor.parts
    return [tensor] if tensor else []


def trained_rows(stack: Stack) -> list[tuple[Parameter, slice]]:
    starts = itertools.accumulate((part.shape[0] for part in stack.parts), initial=0)
    return [(part, slice(at, at + part.shape[0])) for part, at in zip(stack.parts, starts, strict=False) if part.trains]

"""An update rule: the named state that it keeps for each weight, and how it steps a flat run of weights."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from megafp8.kernels.definitions.state import Moment
from megafp8.model import Parameter


class Slot(NamedTuple):
    """One value of optimizer state for each weight. A checkpoint stores it as the tensors `NAME/WEIGHT`."""

    name: str
    dtype: torch.dtype


class Segment(NamedTuple):
    """Flat views of a run of one parameter's elements, in whole groups of 128."""

    parameter: Parameter
    offset: int  # Of the first element, in the parameter.
    weights: Tensor
    extra: Tensor | None  # The rest of the FP32 master; see `join_master`.
    grads: Tensor  # Empty if the parameter does not train.
    state: dict[str, Moment]  # By slot.


SegmentUpdate = Callable[[Segment], None]  # Takes one step's update on these weights.


class Update(NamedTuple):
    """The numbers of one step, for one parameter."""

    step: int  # Counted from 1, since the state was new.
    lr: float
    weight_decay: float
    grad_scale: float  # Turns the stored gradient into the true one, clipped.


class UpdateRule(Protocol):
    """It sees any run of a parameter's elements, and must give the same result however they are cut.

    What needs whole matrices is done before, in the gradients' buffers, as `optim/muon` does.
    """

    name: str

    def slots(self, parameter: Parameter) -> tuple[Slot, ...]: ...

    def update(self, segment: Segment, update: Update) -> None: ...

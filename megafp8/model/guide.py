"""How a stage says where its passes have got to, so that the device need hold only what is near."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from megafp8.model.parameter import Parameter
from megafp8.model.runtime import Tape


class Stop(NamedTuple):
    """A part of a stage whose tensors are needed together: the embedding, a block, or blocks recomputed as one."""

    parameters: Sequence[Parameter]
    block: int | None  # The number of its first block in the whole model. None for the embedding.


class Guide:
    """As it stands it does nothing, which suits a stage whose tensors all stay on the device."""

    def cross(self, place: int, tape: Tape | None) -> None:
        """A forward pass is about to enter the stop at this place, or has left the last if there is none there."""

    def note_saved(self, *tensors: Tensor) -> None:
        """The current stop keeps these for its backward pass. No later stop saves them or writes to them."""

    def enter_head(self, training: bool) -> None:
        """In training the head opens a backward pass, which goes on along the tape."""

    def leave_head(self) -> None:
        """After an evaluation."""


STAY = Guide()

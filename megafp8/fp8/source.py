"""A product's operand before it is cast: a stored matrix, or a kernel that can write it in any form."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from megafp8.kernels import Sink

Producer = Callable[[Sink], None]


@dataclass(slots=True)
class Source:
    """A `[tokens, features]` matrix: `x` if that is set, and otherwise what `producer` writes into a sink.

    A cast with one scale must know the amax first. Running the producer twice, to measure and then to cast, moves fewer
    bytes than storing the matrix in between.
    """

    shape: tuple[int, ...]
    like: Tensor  # Any tensor of the matrix's type and device.
    producer: Producer | None = None
    repeater: Producer | None = None  # For later runs, if the first has side effects.
    x: Tensor | None = None
    amax: Tensor | None = None  # The amax of `x`, if the kernel that wrote it has measured that.
    room: Tensor | None = None  # An input of the producer's that `x` may overwrite.
    casts_groups: bool = True  # False if the producer cannot give each 128 values of a row a scale.
    keeps: bool = False  # Set this, and the producer's next run also stores `x`.

    @classmethod
    def of(cls, x: Tensor, amax: Tensor | None = None) -> "Source":
        return cls(x.shape, x, x=x, amax=amax)

    def write(self, sink: Sink) -> None:
        """Run the producer. Once it has stored `x` it is dropped, with the inputs that it holds."""
        assert self.producer is not None
        if self.keeps:
            self.x = self.like.new_empty(*self.shape) if self.room is None else self.room
            self.producer(sink._replace(out=self.x))
            self.producer = self.repeater = None
        else:
            self.producer(sink)
            self.producer = self.repeater or self.producer

    def stored(self) -> Tensor:
        if self.x is None:
            self.keeps = True
            self.write(Sink())
        assert self.x is not None
        return self.x

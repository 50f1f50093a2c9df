"""A parameter, and the one description of it that everything else reads."""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from megafp8.extension.definition import ParameterInfo
from megafp8.fp8 import WeightMemo
from megafp8.kernels import Kernels
from megafp8.kernels.definitions.random import make_key
from megafp8.parallel import SOLO, Box, Grid, Group, Piece

# A linear layer's matrix; a gain or a bias; the embedding or the output matrix; the table of learned positions;
# or any parameter of a user's module.
Kind = Literal["matrix", "vector", "words", "positions", "extension"]
ProductHook = Callable[..., None]  # Takes the columns of the output's gradient, the input's, and any experts' runs.
BoxReader = Callable[[str, Box], Tensor]  # Gives this box of this logical tensor.


class Init(NamedTuple):
    """A constant, or random values with this standard deviation."""

    value: float = 0.0
    kind: Literal["constant", "normal", "uniform"] = "constant"
    given: Tensor | None = None  # The whole tensor, in place of the above.


class Parameter:
    """This rank's share of one or more logical tensors, stacked by rows. Rows past the last piece are zero padding.

    It starts without storage. Whoever owns the buffers sets `data` and `grad`, and the callbacks.
    """

    data: Tensor
    grad: Tensor

    def __init__(
        self,
        name: str,
        pieces: Sequence[Piece],
        kind: Kind,
        init: Init,
        data_parallel: Group,
        *,
        rows: int | None = None,
        trains: bool = True,
    ) -> None:
        """`data_parallel` is the ranks that hold this same share, and sum its gradient over their samples."""
        self.name = name
        self.kind = kind
        self.init = init
        self.data_parallel = data_parallel
        self.trains = trains  # If not, it has no gradient and no optimizer state.
        self.pieces: list[Piece] = []
        offset = 0
        for piece in pieces:
            self.pieces.append(Piece(piece.name, piece.shape, piece.box, offset, piece.replicas, piece.partial))
            offset += piece.box.numel
        self.shape = (rows or sum(piece.box.size[0] for piece in pieces), *pieces[0].box.size[1:])
        self.numel = math.prod(self.shape)
        # Its description for users, which is of the whole model's tensors.
        self.info = ParameterInfo(name, (sum(piece.shape[0] for piece in pieces), *pieces[0].shape[1:]), kind)
        self.decays = kind != "vector"
        self.tied: Group = SOLO  # The pipeline ranks that each hold a copy, and a share of the gradient.
        self.uses = 1  # Gradient contributions in a microbatch.
        self.in_fp8_gemm = False
        self.stays_fp32 = False  # Whatever the model's type. Only for a vector that does not train.
        self.scale: Tensor | None = None  # Set if `data` holds FP8 data.
        self.memo = WeightMemo()
        self.wait: Callable[[], object] = lambda: None  # Returns once `data` has arrived.
        self.on_complete: Callable[[], None] = lambda: None  # Called once the step's gradient is whole.
        self.on_product: ProductHook | None = None  # A linear layer calls it once `grad` has its product.
        self.completes_each_microbatch = False  # If so, `on_complete` is called for each microbatch's gradient.
        self.begin_step(1, rounding=None)

    def type_in(self, dtype: torch.dtype) -> torch.dtype:
        """That of `data`, in a model of this type, unless it is held in FP8."""
        return torch.float32 if self.stays_fp32 else dtype

    def read(self) -> Tensor:
        self.wait()
        return self.data

    def begin_step(self, microbatches: int, rounding: tuple[object, ...] | None) -> None:
        """`rounding` names the step's random bits, if BF16 gradients are to be summed with stochastic rounding."""
        self._remaining = microbatches * self.uses  # Contributions still to come.
        self._stale = True  # The buffer still holds the last step's gradient.
        self._rounding = rounding

    @property
    def is_complete(self) -> bool:
        """Whether the step's last contribution to the gradient has been made."""
        return not self._remaining

    def forget_gradient(self) -> None:
        """`grad` holds nothing of use, so the next contribution overwrites it."""
        self._stale = True

    def rounding_key(self) -> int | None:
        """For the random bits of the next addition to a BF16 sum; None if the step rounds to nearest."""
        return None if self._rounding is None else make_key(*self._rounding, self.name, self._remaining)

    def grad_total(self) -> Tensor:
        """The gradient so far, to be added to."""
        if self._stale:
            self._stale = False
            self.grad.zero_()
        return self.grad

    def add_product(self, product: Callable[[Tensor, bool], None], kernels: Kernels) -> None:
        """Add a GEMM's result, given as `product(out, accumulate)`. A step's first one overwrites the old gradient."""
        if self._stale or self.grad.dtype == torch.float32 or (key := self.rounding_key()) is None:
            product(self.grad, not self._stale)
        else:
            exact = torch.empty_like(self.grad, dtype=torch.float32)
            product(exact, False)
            kernels.add_stochastically(exact.view(-1), self.grad.view(-1), key)
        self._stale = False

    def grad_ready(self) -> None:
        """An operation has made its last contribution for this microbatch."""
        assert self.trains
        self._remaining -= 1
        if not self._remaining or (self.completes_each_microbatch and not self._remaining % self.uses):
            self.on_complete()

    def pass_over(self) -> None:
        """Count a contribution, in a microbatch that a dry run leaves out."""
        self._remaining -= 1

    def fill(self, flat: Tensor, offset: int, reader: BoxReader) -> None:
        """Fill `flat`, which stands for this parameter's elements from `offset` on, with zeros in the padding."""
        flat[max(0, self.pieces[-1].span.stop - offset) :].zero_()
        for piece in self.pieces_within(offset, flat.numel()):
            for box, view in piece.views(flat, offset):
                view.copy_(reader(piece.name, box))

    def pieces_within(self, offset: int, count: int) -> list[Piece]:
        """Those that have any of the `count` elements from `offset` on."""
        first = bisect.bisect_right(self.pieces, offset, key=lambda piece: piece.span.stop)
        return self.pieces[first : bisect.bisect_left(self.pieces, offset + count, key=lambda piece: piece.offset)]


def split(name: str, shape: tuple[int, ...], axis: int, group: Group, replicas: Group = SOLO) -> Piece:
    """This rank's share of a tensor split evenly along `axis`. Ranks in `replicas` get the same share."""
    parts, part = group.size // replicas.size, group.rank // replicas.size
    low, high = shape[axis] * part // parts, shape[axis] * (part + 1) // parts
    start, size = [0] * len(shape), list(shape)
    start[axis], size[axis] = low, high - low
    return Piece(name, shape, Box(tuple(start), tuple(size)), replicas=replicas, partial=replicas.size > 1)


def replicated(name: str, shape: tuple[int, ...], group: Group, partial: bool) -> Piece:
    """A tensor that every rank of `group` holds whole. If `partial`, each sees only a share of its gradient."""
    return Piece(name, shape, Box.whole(shape), replicas=group, partial=partial and group.size > 1)


def vector(name: str, width: int, value: float, grid: Grid, partial: bool) -> Parameter:
    """A gain or a bias that starts at `value`, and that every tensor-parallel rank holds whole."""
    return Parameter(name, [replicated(name, (width,), grid.tp, partial)], "vector", Init(value), grid.data)

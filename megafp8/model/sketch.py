"""Small summaries of the linear layers' weight gradients, so that two sets can be compared without keeping either.

Each row and each column of a gradient gets a random sign, and the matrix is folded, by adding, into at most 256 x 256.
That is linear, so the difference of two sketches is the sketch of the difference, and the ranks' sketches of their
shards add up to that of the whole. The cross terms cancel on average, so a sketch has its matrix's norm: exactly if
nothing was folded, and otherwise to a fraction of a percent, or a few percent if a few rows or columns hold all of it.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from megafp8.arithmetic import round_up
from megafp8.kernels.definitions.random import make_key, random_bits
from megafp8.model.experts.grouped import GroupedLinear
from megafp8.model.freezing import parts_of
from megafp8.model.linear import Linear
from megafp8.model.parameter import Parameter
from megafp8.parallel import SOLO, Grid, Group, Piece

SIDE = 256
HARMLESS_ERROR = 0.2  # Of a gradient in FP8 against BF16. In a sound model it is about 0.05 to 0.15.


class Sketches:
    """One for each linear layer that trains, in FP32. A rank's experts count as rows of one matrix of all experts."""

    def __init__(self, linears: Mapping[str, Linear | GroupedLinear], device: torch.device) -> None:
        self._linears = {name: linear for name, linear in linears.items() if linear.weight.trains}
        self.by_name = dict.fromkeys(self._linears, torch.empty(0))
        self._dense, self._routed = self._allocated(Linear, device), self._allocated(GroupedLinear, device)
        self._signs: dict[tuple[int, int, int], Tensor] = {}

    @contextmanager
    def taken(self) -> Iterator[None]:
        """Within the block, each weight's first product is sketched. In a step, that is its first microbatch's."""
        hooked = []
        for name, linear in self._linears.items():
            pieces = _pieces(linear)
            first = _experts_ranks(linear).rank * _height(linear)
            starts = itertools.accumulate((piece.shape[0] for piece in pieces), initial=first)
            first_rows = {piece.name: start for piece, start in zip(pieces, starts, strict=False)}
            for weight in parts_of(linear.weight):
                weight.on_product = functools.partial(self._add, weight, self.by_name[name], first_rows)
                hooked.append(weight)
        try:
            yield
        finally:
            for weight in hooked:
                weight.on_product = None

    def sum_over_ranks(self, grid: Grid) -> None:
        """Over those that share a microbatch. Experts mix the replicas' tokens, so theirs are summed over all."""
        # Not `expert_data` itself: where it is divided no step uses it, so it would connect now, on a full card.
        of_experts = grid.experts, grid.expert_shards, grid.expert_replicas
        for flat, groups in (self._dense, (grid.tp, grid.cp)), (self._routed, of_experts):
            for group in groups if len(flat) else ():
                group.all_reduce(flat).wait()

    def squares_against(self, reference: "Sketches") -> Tensor:
        """FP64 `[linears, 2]`: the squared norm of each one's difference from the reference's, and of that itself."""
        squares = self._dense.new_zeros(len(self.by_name), 2, dtype=torch.float64)
        for row, (name, ours) in zip(squares, self.by_name.items(), strict=True):
            theirs = reference.by_name[name]
            row.copy_(torch.stack([ours - theirs, theirs]).double().square_().sum(dim=(1, 2)))
        return squares

    def _allocated(self, kind: type, device: torch.device) -> Tensor:
        """One flat buffer, of which the sketches of this kind of layer are views."""
        shapes = {name: _sketch_shape(linear) for name, linear in self._linears.items() if isinstance(linear, kind)}
        sizes = [math.prod(shape) for shape in shapes.values()]
        flat = torch.zeros(sum(sizes), dtype=torch.float32, device=device)
        for (name, shape), part in zip(shapes.items(), flat.split(sizes), strict=True):
            self.by_name[name] = part.view(shape)
        return flat

    def _add(self, weight: Parameter, sketch: Tensor, first_rows: Mapping[str, int], *operands: object) -> None:
        """`first_rows` says where each logical matrix starts in the whole layer's, which stacks them."""
        weight.on_product = None
        for piece in weight.pieces:
            shard = weight.grad.view(-1)[piece.span].view(piece.box.size)
            row, column = piece.box.start
            by_rows = self._folded(shard, first_rows[piece.name] + row, sketch.shape[0], axis=0)
            sketch += self._folded(by_rows.t(), column, sketch.shape[1], axis=1).t()

    def _folded(self, x: Tensor, first: int, side: int, axis: int) -> Tensor:
        """FP32 `[side, columns]`. The rows of `x` are those from `first` on, along this axis of the whole matrix."""
        if (key := (axis, first, len(x))) not in self._signs:
            places = torch.arange(first, first + len(x), device=x.device)
            self._signs[key] = (random_bits(make_key("sketch", axis), places, 1) >> 31).float() * 2 - 1
        # Its size must not depend on `first`, since the planner takes one rank's memory for all.
        padded = x.new_empty(round_up(len(x), side), x.shape[1], dtype=torch.float32)
        padded[len(x) :].zero_()
        torch.mul(x, self._signs[key], out=padded[: len(x)])
        return padded.view(-1, side, x.shape[1]).sum(dim=0).roll(first % side, dims=0)


def relative_error(difference: float, reference: float) -> float:
    """From two squared norms. A gradient that is zero in both passes has no error."""
    if not reference:
        return math.inf if difference else 0.0
    return math.sqrt(difference / reference)


def _pieces(linear: Linear | GroupedLinear) -> list[Piece]:
    return [piece for weight in parts_of(linear.weight) for piece in weight.pieces]


def _height(linear: Linear | GroupedLinear) -> int:
    """Of the logical matrices that this rank has a share of."""
    return sum(piece.shape[0] for piece in _pieces(linear))


def _experts_ranks(linear: Linear | GroupedLinear) -> Group:
    """Those whose logical matrices follow one another in the whole layer's."""
    return linear.grid.ep if isinstance(linear, GroupedLinear) else SOLO


def _sketch_shape(linear: Linear | GroupedLinear) -> tuple[int, int]:
    return min(SIDE, _experts_ranks(linear).size * _height(linear)), min(SIDE, _pieces(linear)[0].shape[1])

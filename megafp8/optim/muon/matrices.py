"""Which of a bucket's elements are one matrix to Muon, and which rank orthogonalises it when."""

import heapq
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from megafp8.arithmetic import ceil_div
from megafp8.config.muon import MuonConfig
from megafp8.optim.bucket import Bucket
from megafp8.optim.muon.newton_schulz import Shape, step_flops
from megafp8.optim.offsets import Run, cut
from megafp8.parallel import SOLO, Grid, Group, Piece

WAVE = 1 << 26  # Elements that an owner takes at a time, unless one matrix has more.


class Task(NamedTuple):
    """What a `Matrix` costs depends on no more than this."""

    shape: Shape
    batch: int
    tp: int
    of_experts: bool

    @property
    def size(self) -> int:
        return self.batch * math.prod(self.shape)


class Matrix(NamedTuple):
    """One logical tensor, or several that are stacked by rows.

    Experts have thousands of small ones. So several neighbours of one shape may go to their owner as one.
    """

    bucket: Bucket
    span: slice  # In the bucket, of this tensor-parallel rank's share.
    pieces: list[Piece]
    tp: Group  # The ranks that have a share of it, or a copy.
    batch: int = 1  # The matrices that it stands for.

    @property
    def shape(self) -> Shape:
        first = self.pieces[: len(self.pieces) // self.batch]
        shapes = [piece.shape if self.tp.size > 1 else piece.box.size for piece in first]
        return sum(rows for rows, _ in shapes), shapes[0][1]

    @property
    def share_size(self) -> int:
        return self.span.stop - self.span.start

    def task(self, grid: Grid) -> Task:
        return Task(self.shape, self.batch, self.tp.size, grid.is_for_experts(self.bucket.parameters[0].data_parallel))


def matrices_of(bucket: Bucket, config: MuonConfig, grid: Grid) -> Iterator[Matrix]:
    for run in bucket.offsets.runs(slice(0, bucket.offsets.size)):
        if grid.is_for_experts(run.parameter.data_parallel):
            for _, alike in itertools.groupby(_each_alone(bucket, run, config, grid.etp), key=lambda each: each.shape):
                yield from _in_batches(list(alike), grid.expert_data.size)
        else:
            yield from _each_alone(bucket, run, config, grid.tp)


def _each_alone(bucket: Bucket, run: Run, config: MuonConfig, tp: Group) -> Iterator[Matrix]:
    """As in Megatron, gate and up are one matrix. Q, K and V are three, unless a flag says otherwise."""
    fused = re.compile(r"\.(gate|up|q|k|v)\.weight$" if config.muon_no_split_qkv else r"\.(gate|up)\.weight$")
    for _, alike in itertools.groupby(run.parameter.pieces, key=lambda piece: fused.sub("", piece.name)):
        pieces = list(alike)
        span = slice(run.span.start + pieces[0].span.start, run.span.start + pieces[-1].span.stop)
        is_joined = pieces[0].box.size != pieces[0].shape and config.muon_tp_mode != "blockwise"
        yield Matrix(bucket, span, pieces, tp if is_joined or pieces[0].replicas.size > 1 else SOLO)


def _in_batches(matrices: list[Matrix], copies: int) -> Iterator[Matrix]:
    """Of neighbours of one shape. Each rank that could own some gets a batch, and none is larger than a wave."""
    first = matrices[0]
    batches = max(copies * first.tp.size, ceil_div(len(matrices), max(1, WAVE // math.prod(first.shape))))
    for at in cut(slice(0, len(matrices)), ceil_div(len(matrices), batches)):
        members = matrices[at]
        span = slice(members[0].span.start, members[-1].span.stop)
        pieces = [piece for member in members for piece in member.pieces]
        yield first._replace(span=span, pieces=pieces, batch=len(members))


def deal(shapes: Sequence[Shape], owners: int, batches: Sequence[int] = ()) -> list[dict[int, list[int]]]:
    """Waves, each of which maps some owners to the numbers of their matrices. Equal shapes are neighbours.

    The dearest matrix that is left goes to the owner with the least work in the wave. If that one has no room for it, a
    new wave begins. So a wave holds matrices of like cost, and its owners finish within one matrix of each other.
    `batches` says how many matrices each shape stands for, unless that is always one.
    """
    counted = list(zip(shapes, batches or [1] * len(shapes), strict=True))
    sizes = [batch * math.prod(shape) for shape, batch in counted]
    costs = [batch * step_flops(shape) for shape, batch in counted]
    room = max([WAVE, *sizes])
    waves: list[dict[int, list[int]]] = []
    loads: list[tuple[int, int, int]] = []  # A heap of work, owner and elements.
    for index in sorted(range(len(shapes)), key=lambda at: (costs[at], shapes[at]), reverse=True):
        if not loads or loads[0][2] + sizes[index] > room:
            waves.append(defaultdict(list))
            loads = [(0, owner, 0) for owner in range(min(owners, len(shapes)))]
        work, owner, elements = loads[0]
        heapq.heapreplace(loads, (work + costs[index], owner, elements + sizes[index]))
        waves[-1][owner].append(index)
    return [{owner: _by_shape(own, shapes) for owner, own in wave.items()} for wave in waves]


def _by_shape(numbers: list[int], shapes: Sequence[Shape]) -> list[int]:
    return sorted(numbers, key=lambda at: (step_flops(shapes[at]), shapes[at]), reverse=True)

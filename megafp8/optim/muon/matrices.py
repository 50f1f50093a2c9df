"""Which of a bucket's elements are one matrix to Muon, and which rank orthogonalises it when."""

import heapq
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from megafp8.config.muon import MuonConfig
from megafp8.optim.bucket import Bucket
from megafp8.optim.muon.newton_schulz import Shape, step_flops
from megafp8.parallel import SOLO, Group, Piece

WAVE = 1 << 26  # Elements that an owner takes at a time, unless one matrix has more.


class Matrix(NamedTuple):
    """One logical tensor, or several that are stacked by rows."""

    bucket: Bucket
    span: slice  # In the bucket, of this tensor-parallel rank's share.
    pieces: list[Piece]
    tp: Group  # The ranks that have a share of it, or a copy.

    @property
    def shape(self) -> Shape:
        shapes = [piece.shape if self.tp.size > 1 else piece.box.size for piece in self.pieces]
        return sum(rows for rows, _ in shapes), shapes[0][1]

    @property
    def share_size(self) -> int:
        return self.span.stop - self.span.start


def matrices_of(bucket: Bucket, config: MuonConfig, tp: Group) -> Iterator[Matrix]:
    """As in Megatron, gate and up are one matrix. Q, K and V are three, unless a flag says otherwise."""
    fused = re.compile(r"\.(gate|up|q|k|v)\.weight$" if config.muon_no_split_qkv else r"\.(gate|up)\.weight$")
    for run in bucket.offsets.runs(slice(0, bucket.offsets.size)):
        for _, alike in itertools.groupby(run.parameter.pieces, key=lambda piece: fused.sub("", piece.name)):
            pieces = list(alike)
            span = slice(run.span.start + pieces[0].span.start, run.span.start + pieces[-1].span.stop)
            is_joined = pieces[0].box.size != pieces[0].shape and config.muon_tp_mode != "blockwise"
            yield Matrix(bucket, span, pieces, tp if is_joined or pieces[0].replicas.size > 1 else SOLO)


def deal(shapes: Sequence[Shape], owners: int) -> list[dict[int, list[int]]]:
    """Waves, each of which maps some owners to the numbers of their matrices. Equal shapes are neighbours.

    The dearest matrix that is left goes to the owner with the least work in the wave. If that one has no room for it, a
    new wave begins. So a wave holds matrices of like cost, and its owners finish within one matrix of each other.
    """
    sizes = [rows * columns for rows, columns in shapes]
    room = max([WAVE, *sizes])
    waves: list[dict[int, list[int]]] = []
    loads: list[tuple[int, int, int]] = []  # A heap of work, owner and elements.
    for index in sorted(range(len(shapes)), key=lambda at: (step_flops(shapes[at]), shapes[at]), reverse=True):
        if not loads or loads[0][2] + sizes[index] > room:
            waves.append(defaultdict(list))
            loads = [(0, owner, 0) for owner in range(min(owners, len(shapes)))]
        work, owner, elements = loads[0]
        heapq.heapreplace(loads, (work + step_flops(shapes[index]), owner, elements + sizes[index]))
        waves[-1][owner].append(index)
    return [dict(wave) for wave in waves]

"""An activation or a gradient on its way into a linear layer's products, with its tokens gathered from the ranks.

What travels is the smallest form that serves. FP8 data with one scale does for both the rows and the columns, since its
bytes can be transposed. Block scales run along the summed axis, so where columns are needed the original travels.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from megafp8.fp8 import Recipe, Source
from megafp8.fp8.gemm import Matrix, multiply
from megafp8.fp8.recipes import Role
from megafp8.kernels import Fp8Tensor, Kernels
from megafp8.kernels.fp8_tensor import block_scales
from megafp8.parallel import Group
from megafp8.parallel.rounds import GatherInRounds


class Operand:
    """All its tokens are on this rank. Each form is handed over once, so that it is freed after its product."""

    __slots__ = ("_columns", "_rows")

    def __init__(self, rows: Matrix | None, columns: Matrix | None) -> None:
        self._rows, self._columns = rows, columns

    def multiply(self, kernels: Kernels, weight: Matrix, out: Tensor, bias: Tensor | None, fast: bool) -> None:
        """`out = rows @ weight.T + bias`."""
        multiply(kernels, self.rows(), weight, out, bias, accumulate=False, fast=fast)

    def rows(self) -> Matrix:
        """`[tokens, features]`"""
        rows, self._rows = self._rows, None
        assert rows is not None
        return rows

    def columns(self) -> Matrix:
        """`[features, tokens]`, for the weight gradient."""
        columns, self._columns = self._columns, None
        assert columns is not None
        return columns


class GatheredCast(Operand):
    """FP8 data in one collective. All ranks have cast it with the same scale."""

    def __init__(self, recipe: Recipe, shard: Fp8Tensor, group: Group) -> None:
        self._recipe, self._scale, self._gather = recipe, shard.scales, group.all_gather(shard.data)

    def rows(self) -> Matrix:
        return Fp8Tensor(self._gather.wait(), self._scale)

    def columns(self) -> Matrix:
        return self._recipe.transposed(self.rows())


class GatheredOriginal(Operand):
    """The original in one collective. The forms that are wanted are cast from one read of it."""

    def __init__(self, recipe: Recipe, role: Role, shard: Tensor, group: Group, rows: bool, columns: bool) -> None:
        self._recipe, self._role, self._wanted = recipe, role, (rows, columns)
        self._gather = [group.all_gather(shard)]

    def rows(self) -> Matrix:
        self._arrive()
        return super().rows()

    def columns(self) -> Matrix:
        self._arrive()
        return super().columns()

    def _arrive(self) -> None:
        if self._gather:
            whole = Source.of(self._gather.pop().wait())
            self._rows, self._columns = self._recipe.cast(self._role, whole, None, *self._wanted)


class InRounds(Operand):
    """Shards that travel in rounds. Each one's product runs once it is here, while later ones are on their way."""

    def __init__(self, shards: list[Matrix], places: list[list[Tensor]], group: Group) -> None:
        self._shards, self._gather = shards, GatherInRounds(group, places)

    def multiply(self, kernels: Kernels, weight: Matrix, out: Tensor, bias: Tensor | None, fast: bool) -> None:
        parts = out.chunk(len(self._shards))
        for rank, rows in self._arrivals():
            multiply(kernels, rows, weight, parts[rank], bias, accumulate=False, fast=fast)

    def _arrivals(self) -> Iterator[tuple[int, Matrix]]:
        return ((rank, self._shards[rank]) for rank in self._gather.arrivals())


class InputInRounds(InRounds):
    """Only the rows are needed. So each rank casts its own shard, in any recipe, and sends the scales along."""

    def __init__(self, own: Matrix, group: Group) -> None:
        shards = [own if rank == group.rank else _empty_like(own) for rank in range(group.size)]
        # A shard's block scales are contiguous once they are transposed.
        places = [[shard] if isinstance(shard, Tensor) else [shard.data, shard.scales.t()] for shard in shards]
        super().__init__(shards, places, group)


class GradientInRounds(InRounds):
    """The columns are needed too, and they span the shards. So those land side by side, in a form that gives both."""

    def __init__(self, recipe: Recipe, own: Matrix, group: Group) -> None:
        """`own` is FP8 with a scale that all ranks share, or else the original."""
        data = own if isinstance(own, Tensor) else own.data
        whole = data.new_empty(group.size * len(data), data.shape[1])
        parts = list(whole.chunk(group.size))
        parts[group.rank].copy_(data)
        self._recipe = recipe
        self._whole, *shards = (x if isinstance(own, Tensor) else Fp8Tensor(x, own.scales) for x in (whole, *parts))
        super().__init__(shards, [[part] for part in parts], group)

    def columns(self) -> Matrix:
        """After `multiply`, which waits for every shard."""
        if isinstance(self._whole, Fp8Tensor):
            return self._recipe.transposed(self._whole)
        return self._cast(self._whole, rows=False).columns()

    def _arrivals(self) -> Iterator[tuple[int, Matrix]]:
        for rank, shard in super()._arrivals():
            yield rank, self._cast(shard, rows=True).rows() if isinstance(shard, Tensor) else shard

    def _cast(self, original: Tensor, rows: bool) -> Operand:
        return Operand(*self._recipe.cast("gradient", Source.of(original), amax=None, rows=rows, columns=not rows))


def _empty_like(x: Matrix) -> Matrix:
    if isinstance(x, Tensor):
        return torch.empty_like(x)
    rows, columns = x.shape
    scales = block_scales(rows, columns, x.block_rows, x.data.device) if x.block_rows else torch.empty_like(x.scales)
    return Fp8Tensor(torch.empty_like(x.data), scales, x.block_rows)

"""The one linear layer: cast, gather, multiply, reduce. It owns its traffic, and its recipe only casts.

Under sequence parallelism a column-parallel layer gathers its input and a row-parallel one scatters its output, and
their backward passes do the opposite. With `--tp-comm-overlap`, a transfer that a product depends on goes in rounds,
between the products of the shards. The rest are hidden whole, behind the weight gradients: see `Sublayer`.
"""

import torch
from torch import Tensor

from megafp8.fp8 import Amaxes, Recipe, Source
from megafp8.fp8.gemm import Matrix, multiply
from megafp8.fp8.recipes import Role
from megafp8.kernels import Fp8Tensor, Kernels
from megafp8.model.freezing import Stack, trained_rows
from megafp8.model.linear_base import LinearBase
from megafp8.model.operands import GatheredCast, GatheredOriginal, GradientInRounds, InputInRounds, Operand
from megafp8.model.parameter import Parameter
from megafp8.model.runtime import Runtime
from megafp8.parallel import SOLO, Grid, Group, Pending
from megafp8.parallel.rounds import scatter_in_rounds


def reduce_tokens(partial: Tensor, grid: Grid) -> Pending:
    """Sum over the tensor-parallel ranks. Under sequence parallelism each keeps only its own tokens."""
    return grid.tp.reduce_scatter(partial) if grid.sp.size > 1 else grid.tp.all_reduce(partial)


def add_bias_gradient(bias: Parameter | Stack, grad: Tensor, kernels: Kernels) -> None:
    if isinstance(bias, Stack):
        sums = grad.new_zeros(bias.shape, dtype=torch.float32)
        kernels.column_sums(grad, sums)
        for part, columns in trained_rows(bias):
            part.grad_total().add_(sums[columns])
            part.grad_ready()
    elif bias.trains:
        kernels.column_sums(grad, bias.grad_total())
        bias.grad_ready()


class Linear(LinearBase):
    """Column-parallel: the outputs are split over the ranks. Row-parallel: the inputs are, and the results summed."""

    def __init__(
        self,
        weight: Parameter | Stack,
        bias: Parameter | Stack | None,
        column: bool,
        recipe: Recipe,
        runtime: Runtime,
        fp8_wgrad: bool = True,
        overlaps: bool = False,
    ) -> None:
        """Only a column-parallel layer takes a `bias`; a row-parallel one's is added with the residual."""
        super().__init__(weight, bias, recipe, runtime, fp8_wgrad)
        self.column = column
        self.overlaps = overlaps
        self._input_group, self._output_group = (self.grid.sp, SOLO) if column else (SOLO, self.grid.sp)

    def forward(self, source: Source, amaxes: Amaxes, amax: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """The output, and the amax of the input's cast. Given that amax, it repeats an earlier call exactly."""
        group, recipe = self._input_group, self.recipe
        if self.overlaps and self.column:
            return self._forward_in_rounds(source, amaxes, "input" if amax is None else "input again")
        if amax is None:
            role: Role = "input"
            amax, weight = self._amax_and_weight(role, source, group, amaxes)
        else:
            role, weight = "input again", self._weight(transposed=False)
        operand = self._operand(recipe, role, source, amax, group, rows=True, columns=False)
        if self.overlaps:
            return self._scatter_in_rounds(operand.rows(), weight), amax
        out = self._like.new_empty(source.shape[0] * group.size, self.weight.shape[0])
        operand.multiply(self.kernels, weight, out, self.bias.read() if self.bias else None, fast=True)
        return out if self.column or self.grid.tp.size == 1 else reduce_tokens(out, self.grid).wait(), amax

    def input_again(self, source: Source, amax: Tensor | None) -> Operand:
        """The input as the weight gradient takes it. Its gather starts now."""
        if not self.weight.trains:
            return Operand(rows=None, columns=None)
        return self._operand(
            self._wgrad_recipe, "input again", source, amax, self._input_group, rows=False, columns=True
        )

    def backward(self, grad: Source, amaxes: Amaxes) -> "BackwardPass":
        """Cast the output's gradient and start to gather it. The two products are left for the caller to place."""
        group, recipe = self._output_group, self.recipe
        trains, sums_columns = self.weight.trains, bool(self.bias and self.bias.trains)
        shared = self._has_one_recipe
        if sums_columns or not shared:
            grad.keeps = True
        amax, weight = self._amax_and_weight("gradient", grad, group, amaxes)
        if self.overlaps and not self.column:
            own = (
                recipe.cast("gradient", grad, amax, rows=True, columns=False)[0] if recipe.one_scale else grad.stored()
            )
            assert own is not None
            rows: Operand = GradientInRounds(recipe, own, group)
        else:
            rows = self._operand(recipe, "gradient", grad, amax, group, rows=True, columns=shared and trains)
        columns = (
            rows
            if shared
            else self._operand(self._wgrad_recipe, "gradient", grad, None, group, rows=False, columns=True)
        )
        if self.bias and sums_columns:
            add_bias_gradient(self.bias, grad.stored(), self.kernels)
        x_grad = self._like.new_empty(grad.shape[0] * group.size, self.weight.shape[1])
        return BackwardPass(self, rows, columns, weight, x_grad)

    def _amax_and_weight(
        self, role: Role, source: Source, group: Group, amaxes: Amaxes
    ) -> tuple[Tensor | None, Matrix]:
        """FP8 data that is gathered must share a scale. The ranks agree on it while they ready the weight."""
        amax = self.recipe.amax(role, source, amaxes)
        agreement = None
        if group.size > 1 and amax is not None and self.recipe.measures:
            agreement = group.all_reduce_amax(amax)
        weight = self._weight(transposed=role == "gradient")
        if agreement:
            agreement.wait()
        return amax, weight

    def _operand(
        self, recipe: Recipe, role: Role, source: Source, amax: Tensor | None, group: Group, rows: bool, columns: bool
    ) -> Operand:
        if group.size == 1:
            return Operand(*recipe.cast(role, source, amax, rows, columns))
        if not recipe.one_scale:
            return GatheredOriginal(recipe, role, source.stored(), group, rows, columns)
        shard = recipe.cast(role, source, amax, rows=True, columns=False)[0]
        assert isinstance(shard, Fp8Tensor)
        return GatheredCast(recipe, shard, group)

    def _forward_in_rounds(self, source: Source, amaxes: Amaxes, role: Role) -> tuple[Tensor, Tensor | None]:
        """Each shard has a product of its own, and so may have a scale of its own.

        Only the weight gradient needs one scale for all of them. So the ranks agree on that behind the products. That
        replaces the shard's own amax, which a repeated call therefore finds again.
        """
        group, recipe = self._input_group, self.recipe
        amax = recipe.amax("input", source, amaxes)
        operand = InputInRounds(Operand(*recipe.cast(role, source, amax, rows=True, columns=False)).rows(), group)
        agreement = None
        if amax is not None and recipe.measures and role == "input":
            agreement = group.all_reduce_amax(amax)
        out = self._like.new_empty(source.shape[0] * group.size, self.weight.shape[0])
        weight, bias = self._weight(transposed=False), self.bias.read() if self.bias else None
        operand.multiply(self.kernels, weight, out, bias, fast=True)
        if agreement:
            agreement.wait()
        return out, amax

    def _scatter_in_rounds(self, rows: Matrix, weight: Matrix) -> Tensor:
        """The ranks' terms are added in FP32 and rounded once, where a ring would round at every hop."""
        group = self._output_group
        shards = rows.chunk(group.size) if isinstance(rows, Tensor) else rows.chunks(group.size)
        shape = shards[0].shape[0], self.weight.shape[0]

        def compute(rank: int, term: Tensor) -> None:
            multiply(self.kernels, shards[rank], weight, term, bias=None, accumulate=False, fast=True)

        terms = self._like.new_empty(group.size, *shape)
        scatter_in_rounds(group, compute, terms)
        out = self._like.new_empty(*shape)
        self.kernels.sum_shards(terms.flatten(1), out.view(-1))
        return out

    def _weight(self, transposed: bool) -> Matrix:
        data, scale = self.weight.read(), self.weight.scale
        return self.recipe.weight(data if scale is None else Fp8Tensor(data, scale), self.weight.memo, transposed)


class BackwardPass:
    """A linear layer's two backward products. Call each once, `input_gradient` first."""

    __slots__ = ("_columns", "_first_product", "_layer")

    def __init__(self, layer: Linear, rows: Operand, columns: Operand, weight: Matrix, x_grad: Tensor) -> None:
        self._layer, self._columns = layer, columns
        self._first_product = rows, weight, x_grad

    def input_gradient(self) -> Pending:
        """In a column-parallel layer this starts its sum over the ranks."""
        layer, (rows, weight, x_grad) = self._layer, self._first_product
        del self._first_product
        rows.multiply(layer.kernels, weight, x_grad, bias=None, fast=False)
        return reduce_tokens(x_grad, layer.grid) if layer.column else Pending(x_grad)

    def add_weight_gradient(self, x: Operand) -> None:
        """It does nothing for a frozen weight."""
        kernels, weight, columns = self._layer.kernels, self._layer.weight, self._columns
        del self._columns
        if not weight.trains:
            return
        left, right = columns.columns(), x.columns()
        del columns
        if isinstance(weight, Parameter):
            _add_product(weight, left, right, kernels)
            return
        for part, rows in trained_rows(weight):
            _add_product(part, left[rows] if isinstance(left, Tensor) else left.rows(rows), right, kernels)


def _add_product(weight: Parameter, left: Matrix, right: Matrix, kernels: Kernels) -> None:
    def product(out: Tensor, accumulate: bool) -> None:
        multiply(kernels, left, right, out, bias=None, accumulate=accumulate)

    weight.add_product(product, kernels)
    if weight.on_product:
        weight.on_product(left, right)
    weight.grad_ready()

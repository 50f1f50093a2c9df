"""A linear layer for each of a rank's experts, over rows that are sorted by expert. It is `Linear` without traffic.

The input and the gradient are cast whole, as any layer's are. Each expert's weights have scales of their own.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from megafp8.fp8 import Amaxes, Recipe, Source
from megafp8.fp8.gemm import ALIGNMENT, Matrix, multiply
from megafp8.fp8.grouped_gemm import add_or_copy, multiply_columns, multiply_rows
from megafp8.fp8.recipes import Blockwise, Role
from megafp8.fp8.stacked import stacked_weight
from megafp8.kernels import GROUP, Fp8Tensor
from megafp8.model.experts.runs import Runs
from megafp8.model.freezing import Stack, trained_rows
from megafp8.model.linear_base import LinearBase
from megafp8.model.operands import Operand
from megafp8.model.parameter import Parameter
from megafp8.model.runtime import Runtime

Rows = Source | Fp8Tensor  # A matrix to be cast, or what the layer's recipe has made of it, if that has `one_scale`.


class GroupedLinear(LinearBase):
    """The rows that pad a run must be zero in a gradient, and finite in an input."""

    def __init__(
        self,
        weight: Parameter | Stack,
        bias: Parameter | Stack | None,
        experts: int,
        recipe: Recipe,
        runtime: Runtime,
        fp8_wgrad: bool,
        owns_bias: bool,
    ) -> None:
        """`weight` is `[experts * out, in]`. Of the ranks whose outputs are terms of one sum, only one `owns_bias`."""
        super().__init__(weight, bias, recipe, runtime, fp8_wgrad)
        self.experts = experts
        self._owns_bias = owns_bias

    @property
    def alignment(self) -> int:
        """What each run's length must be a multiple of."""
        if isinstance(self.recipe, Blockwise):
            return GROUP
        return ALIGNMENT if self.recipe.one_scale or "grouped_rows" in self.kernels.sources else 1

    @property
    def takes_cast_input_again(self) -> bool:
        """True if FP8 rows will do for `input_again`. For `forward` they do whenever the recipe has `one_scale`."""
        return self.recipe.one_scale and self._has_one_recipe

    @property
    def takes_cast_gradient(self) -> bool:
        """True if FP8 rows will do for `backward`. A bias's gradient is summed from the original."""
        return self.takes_cast_input_again and not (self.bias and self.bias.trains)

    def forward(self, x: Rows, runs: Runs, amaxes: Amaxes) -> tuple[Tensor, Tensor | None]:
        """The output, and the amax of the input's cast if that was made here."""
        amax = self.recipe.amax("input", x, amaxes) if isinstance(x, Source) else None
        rows = _operand(self.recipe, "input", x, amax, rows=True, columns=False).rows()
        out = multiply_rows(self.kernels, rows, self._weight(transposed=False), runs, self._like, fast=True)
        if self.bias:
            biases = self.bias.read().view(self.experts, -1)
            if self._owns_bias:  # It is added as a product, which needs no copy of a bias for each row.
                multiply(self.kernels, runs.membership(out.dtype), biases.t(), out, bias=None, accumulate=True)
        return out, amax

    def input_again(self, x: Rows, amax: Tensor | None) -> Operand:
        """The input as the weight gradient takes it."""
        if not self.weight.trains:
            return Operand(rows=None, columns=None)
        return _operand(self._wgrad_recipe, "input again", x, amax, rows=False, columns=True)

    def backward(self, grad: Rows, runs: Runs, amaxes: Amaxes) -> "GroupedBackwardPass":
        """Cast the output's gradient, and add the bias's. The two products are left for the caller to place."""
        recipe, trains, shared = self.recipe, self.weight.trains, self._has_one_recipe
        bias = self.bias if self.bias and self.bias.trains else None
        amax = None
        if isinstance(grad, Source):
            grad.keeps |= bias is not None or not shared
            amax = recipe.amax("gradient", grad, amaxes)
        rows = columns = _operand(recipe, "gradient", grad, amax, rows=True, columns=shared and trains)
        if not shared:
            columns = _operand(self._wgrad_recipe, "gradient", grad, None, rows=False, columns=True)
        if bias:
            assert isinstance(grad, Source)
            self._add_bias_gradient(bias, grad.stored(), runs)
        return GroupedBackwardPass(self, rows, columns, runs)

    def input_gradient(self, grad_rows: Matrix, runs: Runs) -> Tensor:
        return multiply_rows(self.kernels, grad_rows, self._weight(transposed=True), runs, self._like, fast=False)

    def add_weight_gradient(self, grad_columns: Matrix, x_columns: Matrix, runs: Runs) -> None:
        def product(out: Tensor, accumulate: bool) -> None:
            matrices = out.unflatten(0, (self.experts, -1))
            multiply_columns(self.kernels, grad_columns, x_columns, runs, self._like, matrices, accumulate)

        for part in self._add_product(self.weight, product):
            if part.on_product:
                part.on_product(grad_columns, x_columns, runs)
            part.grad_ready()

    def _add_bias_gradient(self, bias: Parameter | Stack, grad: Tensor, runs: Runs) -> None:
        def product(out: Tensor, accumulate: bool) -> None:
            if self._owns_bias:
                members, sums = runs.membership(grad.dtype).t(), out.view(self.experts, -1)
                multiply(self.kernels, members, grad.t(), sums, bias=None, accumulate=accumulate)
            elif not accumulate:
                out.zero_()

        for part in self._add_product(bias, product):
            part.grad_ready()

    def _add_product(self, tensor: Parameter | Stack, product: Callable[[Tensor, bool], None]) -> Iterator[Parameter]:
        """Yields each parameter once it has been added to. If only some train, they take their rows of the whole."""
        if isinstance(tensor, Parameter):
            tensor.add_product(product, self.kernels)
            yield tensor
            return
        whole, trained = self._like.new_empty(tensor.shape, dtype=torch.float32), trained_rows(tensor)
        if trained:
            product(whole, False)
        for part, rows in trained:
            part.add_product(partial(add_or_copy, whole[rows]), self.kernels)
            yield part

    def _weight(self, transposed: bool) -> Matrix:
        return stacked_weight(self.recipe, self.weight.read(), self.experts, self.weight.memo, transposed)


class GroupedBackwardPass:
    """The two backward products. Call each once."""

    __slots__ = ("_columns", "_layer", "_rows", "_runs")

    def __init__(self, layer: GroupedLinear, rows: Operand, columns: Operand, runs: Runs) -> None:
        self._layer, self._rows, self._columns, self._runs = layer, rows, columns, runs

    def input_gradient(self) -> Tensor:
        return self._layer.input_gradient(self._rows.rows(), self._runs)

    def add_weight_gradient(self, x: Operand) -> None:
        """An idle expert's is zero. It does nothing for a frozen weight."""
        if self._layer.weight.trains:
            self._layer.add_weight_gradient(self._columns.columns(), x.columns(), self._runs)


def _operand(recipe: Recipe, role: Role, x: Rows, amax: Tensor | None, rows: bool, columns: bool) -> Operand:
    if isinstance(x, Source):
        return Operand(*recipe.cast(role, x, amax, rows, columns))
    return Operand(x if rows else None, recipe.transposed(x) if columns else None)

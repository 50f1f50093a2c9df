"""Each linear layer's own error: what FP8 does to its three products when their operands are exact.

An error in one layer spreads to the gradients of all the others, so the error of a gradient does not say where it was
made. Here nothing spreads. The pass runs in BF16, and each layer's products are taken again in FP8 on the side.

A plain norm would see only an outlier channel, which is cast well, and not the other channels, which it pushes out of
the format's range. So each element counts by what it does to the loss: an output's is multiplied by its gradient, and a
gradient's by the value that it is the gradient of. Scaling a channel up in one operand and down in the other, which
leaves the model as it was, then leaves these weights as they were too.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megafp8.fp8 import Amaxes, Recipe, Source, WeightMemo
from megafp8.fp8.gemm import Matrix, multiply
from megafp8.fp8.grouped_gemm import multiply_columns, multiply_rows
from megafp8.fp8.recipes import Forms, Role
from megafp8.fp8.stacked import stacked_weight
from megafp8.kernels import GROUP, Kernels
from megafp8.model.experts.runs import Runs
from megafp8.model.sketch import relative_error

PRODUCTS = 3  # The output, the input's gradient and the weight's gradient.


class Blame(NamedTuple):
    """Of one linear layer under one recipe. The names are those of `--json`."""

    output: float  # This and the next two are its products' own relative errors.
    input_gradient: float
    weight_gradient: float
    noise_share: float  # Its share of what the errors in all layers' outputs do to the loss.
    outlier: float  # How many times as large its input's largest channel is as the others, in root mean square.

    @property
    def own_error(self) -> float:
        return max(self.output, self.input_gradient, self.weight_gradient)


def own_squares(
    recipes: Sequence[Recipe], x: Tensor, weight: Tensor, grad: Tensor, kernels: Kernels, runs: Runs | None = None
) -> Tensor:
    """FP64 `[recipes, PRODUCTS + 1, 2]`, which may be added up over microbatches.

    For each product, the weighted squared norms of its error and of itself. Then those of the input's largest channel,
    and of a mean one of the rest. `x` is that input, `[tokens, in]`, and `grad` the output's gradient, `[tokens, out]`.
    With `runs` the tokens are sorted by expert, and `weight` stacks the experts' matrices.
    """
    if runs:
        x, grad, runs = _in_whole_blocks(x, grad, runs)
    squares = x.new_zeros(len(recipes), PRODUCTS + 1, 2, dtype=torch.float64)
    exact, *rounded = (_products(recipe, x, weight, grad, kernels, runs) for recipe in (Recipe(), *recipes))
    for index, (product, partner) in enumerate(zip(exact, (grad, x, weight), strict=True)):
        for row, products in zip(squares, rounded, strict=True):
            kernels.sum_squares(next(products).sub_(product).mul_(partner).view(-1), row[index, :1])
        kernels.sum_squares(product.mul_(partner).view(-1), squares[0, index, 1:])
    channels = x.float().square().sum(dim=0).sort().values
    squares[:, PRODUCTS, 0], squares[0, PRODUCTS, 1] = channels[-1], channels[:-1].mean()
    squares[1:, :, 1] = squares[0, :, 1]
    return squares


def blames(squares: np.ndarray) -> list[Blame]:
    """From one recipe's `own_squares` in every layer, `[layers, PRODUCTS + 1, 2]`."""
    found, all_noise = [], float(squares[:, 0, 0].sum())
    for pairs in squares.tolist():
        output, input_gradient, weight_gradient, outlier = (relative_error(*pair) for pair in pairs)
        found.append(Blame(output, input_gradient, weight_gradient, pairs[0][0] / (all_noise or 1.0), outlier))
    return found


def _in_whole_blocks(x: Tensor, grad: Tensor, runs: Runs) -> tuple[Tensor, Tensor, Runs]:
    """With each run padded as far as any recipe needs."""
    spans = runs.spans()
    wider = Runs.of_counts([span.stop - span.start for span in spans], GROUP, x.device)
    x, grad = (
        torch.cat([F.pad(each[span], (0, 0, 0, (span.start - span.stop) % GROUP)) for span in spans])
        for each in (x, grad)
    )
    return x, grad, wider


def _products(
    recipe: Recipe, x: Tensor, weight: Tensor, grad: Tensor, kernels: Kernels, runs: Runs | None
) -> Iterator[Tensor]:
    """In FP32, and in the order of `Blame`'s fields."""
    amaxes, memo, like = Amaxes(2, x.device), WeightMemo(), x.new_empty(0, dtype=torch.float32)

    def both_forms(role: Role, operand: Tensor) -> Forms:
        source = Source.of(operand)
        return recipe.cast(role, source, recipe.amax(role, source, amaxes), rows=True, columns=True)

    def with_weight(rows: Matrix | None, transposed: bool) -> Tensor:
        assert rows is not None
        if runs:
            matrices = stacked_weight(recipe, weight, len(runs.ends), memo, transposed)
            return multiply_rows(kernels, rows, matrices, runs, like, fast=False)
        matrix = recipe.weight(weight, memo, transposed)
        out = like.new_empty(rows.shape[0], matrix.shape[0])
        multiply(kernels, rows, matrix, out, bias=None, accumulate=False)
        return out

    (x_rows, x_columns), (grad_rows, grad_columns) = both_forms("input", x), both_forms("gradient", grad)
    yield with_weight(x_rows, transposed=False)
    yield with_weight(grad_rows, transposed=True)
    assert grad_columns is not None and x_columns is not None
    out = like.new_empty(weight.shape)
    if runs:
        by_expert = out.unflatten(0, (len(runs.ends), -1))
        multiply_columns(kernels, grad_columns, x_columns, runs, like, by_expert, accumulate=False)
    else:
        multiply(kernels, grad_columns, x_columns, out, bias=None, accumulate=False)
    yield out

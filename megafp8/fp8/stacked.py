"""Cast a stack of experts' matrices as a recipe would cast each of them alone, in a launch or two for all."""

import torch
from torch import Tensor

from megafp8.fp8.gemm import Matrix
from megafp8.fp8.recipes import Fp8Recipe, Recipe, WeightMemo
from megafp8.kernels import GROUP, Fp8Tensor


def stacked_weight(recipe: Recipe, weight: Tensor, count: int, memo: WeightMemo, transposed: bool) -> Matrix:
    """From `[count * out, in]`, the matrices or their transposes, in the form that `multiply_rows` takes."""
    if not isinstance(recipe, Fp8Recipe):
        matrices = weight.unflatten(0, (count, -1))
        return matrices.mT if transposed else matrices
    if recipe.cache:
        memo.cached = memo.cached or _cast(recipe, weight, count, memo, transposed=False)
        cast = _transposed(recipe, memo.cached, count) if transposed else memo.cached
    else:
        cast = _cast(recipe, weight, count, memo, transposed)
    if recipe.statistics.active and not transposed and not recipe.statistics.has_seen(recipe.name, "weight"):
        # The statistics ask only for the largest scale, and for which values became zero.
        recipe.statistics.record(recipe.name, "weight", weight, Fp8Tensor(cast.data, cast.scales.max().view(1)))
    return cast


def _cast(recipe: Fp8Recipe, weight: Tensor, count: int, memo: WeightMemo, transposed: bool) -> Fp8Tensor:
    shape = len(weight) // count, weight.shape[1]
    rows, columns = shape[::-1] if transposed else shape
    cast = Fp8Tensor.empty_stack(count, rows, columns, 0 if recipe.one_scale else GROUP, weight.device)
    outputs = (None, cast) if transposed else (cast, None)
    if not recipe.one_scale:
        recipe.kernels.quantize_blocks_stacked(weight, count, *outputs)
        return cast
    if memo.amax is None:
        memo.amax = weight.new_zeros(count, dtype=torch.float32)
        recipe.kernels.amax_stacked(weight, memo.amax)
    recipe.kernels.quantize_stacked(weight, memo.amax, *outputs)
    return cast


def _transposed(recipe: Fp8Recipe, cast: Fp8Tensor, count: int) -> Fp8Tensor:
    rows, columns = cast.shape[0] // count, cast.shape[1]
    turned = Fp8Tensor.empty_stack(count, columns, rows, cast.block_rows, cast.data.device)
    recipe.kernels.transpose_stacked(cast.data, count, turned.data)
    turned.scales.unflatten(0, (count, -1)).copy_(cast.scales.unflatten(0, (count, -1)).mT)
    return turned

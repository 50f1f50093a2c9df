"""What a dense linear layer and the experts' grouped one share: their tensors, and which recipe casts which operand."""

import torch
from torch import Tensor

from megafp8.fp8 import Recipe
from megafp8.fp8.recipes import Fp8Recipe
from megafp8.kernels import Sink
from megafp8.model.freezing import Stack, parts_of
from megafp8.model.operands import Operand
from megafp8.model.parameter import Parameter
from megafp8.model.runtime import Runtime


class LinearBase:
    """It keeps nothing between its passes. The caller forms the input again, and hands back the amax of its cast."""

    def __init__(
        self,
        weight: Parameter | Stack,
        bias: Parameter | Stack | None,
        recipe: Recipe,
        runtime: Runtime,
        fp8_wgrad: bool,
    ) -> None:
        """Without `fp8_wgrad`, the weight gradient's two operands are not cast, whatever the `recipe`."""
        self.weight = weight
        self.bias = bias
        self.recipe = recipe
        self.kernels = runtime.kernels
        self.grid = runtime.grid
        self.parameters = [*parts_of(weight), *parts_of(bias)]
        self._wgrad_recipe = Recipe() if isinstance(recipe, Fp8Recipe) and not fp8_wgrad else recipe
        self._like = torch.empty(0, dtype=runtime.dtype, device=runtime.device)

    def room_for_input(self, like: Tensor, amax: Tensor | None) -> tuple[Sink, Operand]:
        """The input as the weight gradient takes it, for a kernel that writes it in passing.

        `like` has its shape and type. Nothing is gathered, so a column-parallel layer cannot use this.
        """
        if not self.weight.trains:
            return Sink(), Operand(rows=None, columns=None)
        sink, columns = self._wgrad_recipe.room_for_columns(like.shape, like, amax)
        return sink, Operand(rows=None, columns=columns)

    @property
    def _has_one_recipe(self) -> bool:
        """True if `recipe` casts the operands of every product, so that one cast of the gradient serves both."""
        return self._wgrad_recipe is self.recipe or not self.weight.trains

"""How one linear layer casts its three operands: not at all, with one scale each, or with a scale a block.

FP8 tensor cores sum along the rows of both operands. So each operand is needed in two forms: as it is, and transposed.

    output          = input rows       x weight rows
    input gradient  = gradient rows    x weight columns
    weight gradient = gradient columns x input columns

A recipe only casts. Which tensors travel between ranks, and when, is the linear layer's business.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from megafp8.fp8.amaxes import Amaxes
from megafp8.fp8.gemm import Matrix
from megafp8.fp8.history import AmaxHistory
from megafp8.fp8.source import Source
from megafp8.fp8.statistics import Statistics
from megafp8.kernels import E4M3, GROUP, Fp8Tensor, Kernels, Sink
from megafp8.kernels.fp8_tensor import block_scales

# "input again" repeats an earlier cast of the input, so neither the history nor the statistics see it.
Role = Literal["input", "input again", "gradient"]
Forms = tuple[Matrix | None, Matrix | None]  # The rows and the columns, each None unless it was asked for.


@dataclass
class WeightMemo:
    """What is known about one value of a weight. Whoever changes the weight replaces its memo."""

    amax: Tensor | None = None
    cached: Fp8Tensor | None = None  # Only with the weight cache.
    transposed_scales: Tensor | None = None  # Of the cached cast.


class Recipe:
    """No FP8: operands stay as they are."""

    one_scale = False  # True if an operand has one scale, so that its FP8 data can be gathered and then transposed.

    @property
    def measures(self) -> bool:
        """True if an operand's amax must be known before it is cast."""
        return False

    def amax(self, role: Role, source: Source, amaxes: Amaxes) -> Tensor | None:
        """The magnitude that sets an operand's one scale. Casting with it again gives the same bits."""
        return None

    def cast(self, role: Role, source: Source, amax: Tensor | None, rows: bool, columns: bool) -> Forms:
        x = source.stored()
        return (x if rows else None), (x.t() if columns else None)

    def room_for_columns(self, shape: tuple[int, ...], like: Tensor, amax: Tensor | None) -> tuple[Sink, Matrix]:
        """For a kernel that writes the input again in passing: its sink, and the columns that this will hold."""
        out = like.new_empty(*shape)
        return Sink(out=out), out.t()

    def transposed(self, rows: Matrix) -> Matrix:
        """The columns of gathered rows, for a recipe with `one_scale`."""
        raise NotImplementedError

    def weight(self, weight: Matrix, memo: WeightMemo, transposed: bool) -> Matrix:
        """`[out, in]` or its transpose."""
        assert isinstance(weight, Tensor)
        return weight.t() if transposed else weight


class Fp8Recipe(Recipe):
    """What the FP8 recipes share: the weight cache and the statistics.

    The cache holds one byte a parameter. That is the plain cast, whose bytes the backward pass transposes. A weight
    that is held in FP8 is its own plain cast, so there it is the transpose.
    """

    def __init__(self, name: str, kernels: Kernels, statistics: Statistics, cache: bool, device: torch.device) -> None:
        self.name = name
        self.kernels = kernels
        self.statistics = statistics
        self.cache = cache
        self.device = device
        self._e4m3 = torch.empty(0, dtype=E4M3, device=device)  # Its `new_empty` is the quickest way to allocate.

    def weight(self, weight: Matrix, memo: WeightMemo, transposed: bool) -> Matrix:
        if isinstance(weight, Fp8Tensor):
            cast = self._transpose_of_held(weight, memo) if transposed else weight
        elif self.cache:
            cast = self._from_cache(weight, memo, transposed)
        else:
            cast = self._cast(weight, memo, transposed)
        # Every microbatch has the same cast. A weight that is held in FP8 is measured where its original is.
        if self.statistics.active and isinstance(weight, Tensor) and not self.statistics.has_seen(self.name, "weight"):
            self.statistics.record(self.name, "weight", weight, cast)
        return cast

    def _transpose_of_held(self, weight: Fp8Tensor, memo: WeightMemo) -> Fp8Tensor:
        cast = memo.cached or Fp8Tensor(self._transpose(weight.data), weight.scales)
        if self.cache:
            memo.cached = cast
        return cast

    def _from_cache(self, weight: Tensor, memo: WeightMemo, transposed: bool) -> Fp8Tensor:
        if memo.cached is None:
            memo.cached = self._cast(weight, memo, transposed=False)
        if not transposed:
            return memo.cached
        if memo.transposed_scales is None:
            memo.transposed_scales = self._transposed_scales(memo.cached)
        return Fp8Tensor(self._transpose(memo.cached.data), memo.transposed_scales, memo.cached.block_rows)

    def _transpose(self, data: Tensor) -> Tensor:
        rows, columns = data.shape
        out = data.new_empty(columns, rows)
        self.kernels.transpose(data, out)
        return out

    def _cast(self, weight: Tensor, memo: WeightMemo, transposed: bool) -> Fp8Tensor:
        raise NotImplementedError

    def _transposed_scales(self, cast: Fp8Tensor) -> Tensor:
        raise NotImplementedError


class PerTensor(Fp8Recipe):
    """One scale a tensor: from its own amax, or from a `history` of earlier steps'.

    Weights always use their own, since it is measured only once a step.
    """

    one_scale = True

    def __init__(
        self,
        name: str,
        kernels: Kernels,
        statistics: Statistics,
        cache: bool,
        device: torch.device,
        gradient_format: torch.dtype,
        history: AmaxHistory | None,
    ) -> None:
        super().__init__(name, kernels, statistics, cache, device)
        self.history = history
        self._slots = {role: history.slot(f"{name}.{role}") for role in ("input", "gradient")} if history else {}
        # A cast is used before this layer casts the same operand again, so each operand keeps one place for its scale.
        input_scale, gradient_scale, self._weight_scale = (
            torch.empty(1, dtype=torch.float32, device=device) for _ in range(3)
        )
        # For each of the two: an empty tensor of its format, to allocate like, and its scale.
        self._input = self._e4m3, input_scale
        self._gradient = self._e4m3.to(gradient_format), gradient_scale

    @property
    def measures(self) -> bool:
        return self.history is None or not self.history.primed

    def amax(self, role: Role, source: Source, amaxes: Amaxes) -> Tensor:
        if self.history and self.history.primed:
            return self._slots[role].amax
        if source.amax is not None:
            return source.amax
        amax = amaxes.take()
        if source.x is None:
            source.write(Sink(amax_out=amax))
        else:
            self.kernels.amax(source.x, amax)
        return amax

    def cast(self, role: Role, source: Source, amax: Tensor | None, rows: bool, columns: bool) -> Forms:
        assert amax is not None
        tokens, features = source.shape
        like, scale = self._gradient if role == "gradient" else self._input
        data = like.new_empty(tokens, features) if rows else None
        turned = like.new_empty(features, tokens) if columns else None
        cast = None if data is None else Fp8Tensor(data, scale)
        transposed = None if turned is None else Fp8Tensor(turned, scale)
        amax_out = self._slots[role].current if role in self._slots else None
        observed = self.statistics.active and rows and role != "input again"
        if source.x is None:
            source.keeps |= observed
            source.write(Sink(amax_out=amax_out, amax=amax, cast=cast, transposed=transposed))
        else:
            self.kernels.quantize(source.x, amax, scale, data, turned, amax_out)
        if observed and cast:
            self.statistics.record(self.name, role, source.stored(), cast, may_saturate=not self.measures)
        return cast, transposed

    def room_for_columns(self, shape: tuple[int, ...], like: Tensor, amax: Tensor | None) -> tuple[Sink, Matrix]:
        fp8_like, scale = self._input
        columns = Fp8Tensor(fp8_like.new_empty(shape[1], shape[0]), scale)
        return Sink(amax=amax, transposed=columns), columns

    def transposed(self, rows: Matrix) -> Matrix:
        assert isinstance(rows, Fp8Tensor)
        return Fp8Tensor(self._transpose(rows.data), rows.scales)

    def _cast(self, weight: Tensor, memo: WeightMemo, transposed: bool) -> Fp8Tensor:
        if memo.amax is None:
            memo.amax = weight.new_zeros(1, dtype=torch.float32)
            self.kernels.amax(weight, memo.amax)
        rows, columns = weight.shape
        scale = self._weight_scale
        # The last three arguments of `quantize` are its optional outputs: the data, its transpose and `amax_out`.
        if transposed:
            data = self._e4m3.new_empty(columns, rows)
            self.kernels.quantize(weight, memo.amax, scale, None, data, None)
        else:
            data = self._e4m3.new_empty(rows, columns)
            self.kernels.quantize(weight, memo.amax, scale, data, None, None)
        return Fp8Tensor(data, scale)

    def _transposed_scales(self, cast: Fp8Tensor) -> Tensor:
        return cast.scales


class Blockwise(Fp8Recipe):
    """E4M3 with exact scales: one for 128 values of an activation or gradient, or 128 x 128 of a weight.

    Groups run along the summed axis, so both forms of an activation or gradient are cast from the original.
    """

    def cast(self, role: Role, source: Source, amax: Tensor | None, rows: bool, columns: bool) -> Forms:
        tokens, features = source.shape
        cast = Fp8Tensor.empty(tokens, features, 1, self.device) if rows else None
        transposed = Fp8Tensor.empty(features, tokens, 1, self.device) if columns else None
        observed = self.statistics.active and rows and role != "input again"
        if source.x is None and source.casts_groups:
            source.keeps |= observed
            source.write(Sink(cast=cast, transposed=transposed))
        else:
            self.kernels.quantize_blocks(source.stored(), cast, transposed)
        if observed and cast:
            self.statistics.record(self.name, role, source.stored(), cast)
        return cast, transposed

    def room_for_columns(self, shape: tuple[int, ...], like: Tensor, amax: Tensor | None) -> tuple[Sink, Matrix]:
        columns = Fp8Tensor.empty(shape[1], shape[0], 1, self.device)
        return Sink(transposed=columns), columns

    def _cast(self, weight: Tensor, memo: WeightMemo, transposed: bool) -> Fp8Tensor:
        rows, columns = weight.shape
        # The last two arguments of `quantize_blocks` are its optional outputs: the cast and its transpose.
        if transposed:
            cast = Fp8Tensor.empty(columns, rows, GROUP, self.device)
            self.kernels.quantize_blocks(weight, None, cast)
        else:
            cast = Fp8Tensor.empty(rows, columns, GROUP, self.device)
            self.kernels.quantize_blocks(weight, cast, None)
        return cast

    def _transposed_scales(self, cast: Fp8Tensor) -> Tensor:
        rows, columns = cast.shape
        return block_scales(columns, rows, GROUP, self.device).copy_(cast.scales.t())

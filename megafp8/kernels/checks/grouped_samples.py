"""Sample calls of the casts of stacked matrices, and of the grouped products. `SampleCalls` has them too."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from megafp8.arithmetic import round_up
from megafp8.kernels.arguments import Arguments
from megafp8.kernels.definitions import stacked
from megafp8.kernels.fp8_tensor import E4M3, GROUP, Fp8Tensor

FP32, BF16 = torch.float32, torch.bfloat16
CPU = torch.device("cpu")
COUNT = 3  # Matrices in a stack.
RUNS = 16, 272, 48  # The least that a run can be, one of several tiles, and one that starts inside a tile.
Calls = Iterator[Arguments]


class GroupedSamples:
    rows: int
    columns: int
    dtype: torch.dtype

    def normal(self, *shape: int, dtype: torch.dtype | None = None, spread: float = 1.0) -> Tensor:
        raise NotImplementedError

    def uneven(self, rows: int, columns: int) -> Tensor:
        raise NotImplementedError

    def fp8(self, rows: int, columns: int, format: torch.dtype, block_rows: int) -> Fp8Tensor:
        raise NotImplementedError

    def stack(self, rows: int, columns: int) -> Tensor:
        """Its matrices differ in size, so that a scale read from the wrong one shows."""
        x = self.uneven(COUNT * rows, columns)
        x[:rows] *= 3
        x[2 * rows :] /= 2
        return x

    def stack_room(self, rows: int, columns: int, block_rows: int) -> Fp8Tensor:
        scales = Fp8Tensor.empty_stack(COUNT, rows, columns, block_rows, CPU).scales.zero_()
        return Fp8Tensor(self.normal(COUNT * rows, columns, dtype=E4M3), scales, block_rows)

    def stack_outputs(self, block_rows: int) -> Iterator[tuple[Fp8Tensor | None, Fp8Tensor | None]]:
        for plain, turned in (True, False), (False, True), (True, True):
            yield (
                self.stack_room(self.rows, self.columns, block_rows) if plain else None,
                self.stack_room(self.columns, self.rows, block_rows) if turned else None,
            )

    def amax_stacked(self) -> Calls:
        yield self.stack(self.rows, self.columns), torch.tensor([0.0, 1e6, 0.5])

    def quantize_stacked(self) -> Calls:
        for outputs in self.stack_outputs(block_rows=0) if self.rows else ():
            yield self.stack(self.rows, self.columns), torch.tensor([40.0, 0.0, 2.5]), *outputs

    def quantize_blocks_stacked(self) -> Calls:
        for outputs in self.stack_outputs(block_rows=GROUP):
            yield self.stack(self.rows, self.columns), COUNT, *outputs

    def transpose_stacked(self) -> Calls:
        data = self.normal(COUNT * self.rows, self.columns, dtype=E4M3)
        yield data, COUNT, self.normal(COUNT * self.columns, self.rows, dtype=E4M3)

    def grouped_rows(self) -> Calls:
        """A forward product, and the input's gradient. Like the next three, it exists only in BF16."""
        for m, n, k in self._product_sizes():
            for b in self._dense(COUNT, n, k), self._dense(COUNT, k, n).mT:
                yield self._dense(m, k), b, _ends(), self._dense(m, n)

    def grouped_rows_fp8(self) -> Calls:
        for m, n, k in self._product_sizes():
            b = Fp8Tensor.empty_stack(COUNT, n, k, 0, CPU)
            stacked.quantize_stacked(self.stack(n, k), torch.tensor([150.0, 50.0, 30.0]), b, transposed=None)
            for fast in True, False:
                yield self.fp8(m, k, E4M3, 0), b, _ends(), self._dense(m, n), fast

    def grouped_columns(self) -> Calls:
        for m, n, k in self._product_sizes():
            yield self._dense(m, n).t(), self._dense(m, k).t(), _ends(), self._dense(COUNT, n, k)

    def grouped_columns_fp8(self) -> Calls:
        for m, n, k in self._product_sizes():
            yield self.fp8(n, m, E4M3, 0), self.fp8(k, m, E4M3, 0), _ends(), self._dense(COUNT, n, k)

    def _product_sizes(self) -> list[tuple[int, int, int]]:
        return [(sum(RUNS), round_up(self.rows, 16), round_up(self.columns, 16))] if self.dtype == BF16 else []

    def _dense(self, *shape: int) -> Tensor:
        return self.normal(*shape).clone(memory_format=torch.contiguous_format)


def _ends() -> Tensor:
    return torch.tensor(list(itertools.accumulate(RUNS)), dtype=torch.int32)

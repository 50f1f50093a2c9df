"""Where each expert's rows lie in a matrix that is sorted by expert.

Each run is padded with zero rows to a non-zero multiple of an alignment, and the last one reaches the matrix's end. So
the matrix has no unset row, and a kernel that takes it whole, for its amax or its activation, need not know of runs.
Only a loop that casts nothing and has no backward pass is also given runs without padding, which may be empty.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from megafp8.arithmetic import round_up
from megafp8.parallel.copies import to_device


class Runs:
    def __init__(self, ends: Tensor, rows: int, alignment: int, host_ends: Sequence[int] | None = None) -> None:
        """`ends` is int32 `[experts]`, on the device. Its last is `rows`. Give `host_ends` too where they are known."""
        self.ends = ends
        self.rows = rows
        self.alignment = alignment
        self._host_ends = host_ends

    @classmethod
    def of_counts(cls, counts: Sequence[int], alignment: int, device: torch.device, rows: int = 0) -> "Runs":
        """From each expert's number of tokens. The matrix has at least `rows`, a multiple of the alignment."""
        ends = list(itertools.accumulate(round_up(max(count, 1), alignment) for count in counts))
        ends[-1] = max(ends[-1], rows)
        return cls(to_device(np.array(ends, np.int32), device), ends[-1], alignment, ends)

    @staticmethod
    def most_rows(tokens: int, experts: int, alignment: int) -> int:
        """What suffices however the tokens fall."""
        return (tokens // alignment + experts) * alignment

    def spans(self) -> list[slice]:
        """Only a loop over the experts needs them. The first call reads the device, unless the host knew them."""
        if self._host_ends is None:
            self._host_ends = self._even_ends() if self.ends.is_meta else self.ends.tolist()
        return [slice(start, stop) for start, stop in itertools.pairwise([0, *self._host_ends])]

    def membership(self, dtype: torch.dtype) -> Tensor:
        """`[rows, experts]`: 1 where a row is in an expert's run, and otherwise 0."""
        device = self.ends.device
        owners = torch.bucketize(torch.arange(self.rows, dtype=torch.int32, device=device), self.ends, right=True)
        return (owners.unsqueeze(1) == torch.arange(len(self.ends), device=device)).to(dtype)

    def _even_ends(self) -> list[int]:
        count, units = len(self.ends), self.rows // self.alignment
        return [units * (index + 1) // count * self.alignment for index in range(count)]

import math

import pytest
import torch

from megafp8.fp8 import statistics
from megafp8.kernels import E4M3, E5M2, Fp8Tensor, Kernels
from megafp8.kernels.definitions.casts import decoded
from megafp8.parallel import SOLO

CPU = torch.device("cpu")


def figures(x, cast, may_saturate=True):
    sums = statistics.Statistics()
    sums.begin(["layer", "another"], Kernels.select(CPU, "auto", experts=False), CPU)
    sums.record("layer", "input", x, cast, may_saturate)
    (row,) = sums.collect(SOLO)
    assert not sums.active
    return row


def test_shares_count_the_values_lost_at_either_end():
    x = torch.tensor([[0, 1e-4, -1e-4, 1e-4], [1, 224, 230, -300]])  # At a scale of 2, E4M3 spans 0.001 to 224.
    row = figures(x, Fp8Tensor((2 * x).clamp(-448, 448).to(E4M3), torch.tensor([0.5])))
    assert row._asdict() == dict(layer="layer", tensor="input", amax=300, scale=2, underflow=3 / 8, saturated=1 / 8)


@pytest.mark.parametrize(("format", "largest", "next_step"), [(E4M3, 448, 480), (E5M2, 57344, 65536)])
def test_a_value_saturates_from_half_of_its_own_formats_last_step(format, largest, next_step):
    middle = (largest + next_step) / 2
    x = torch.tensor([[largest, middle - 1, middle + 1, -middle - 1]])
    assert figures(x, Fp8Tensor(x.clamp(-largest, largest).to(format), torch.ones(1))).saturated == 2 / 4


def test_the_ceiling_is_not_rounded_to_the_tensors_type():
    x = torch.tensor([[462, 464]], dtype=torch.bfloat16)  # In BF16 the ceiling, 463.5, would be 464.
    assert figures(x, Fp8Tensor(x.clamp(max=448).to(E4M3), torch.tensor([0.999]))).saturated == 1 / 2


def test_a_tensor_in_parts_and_blocks_has_the_share_that_decoding_it_gives(monkeypatch):
    monkeypatch.setattr(statistics, "COMPARED_AT_ONCE", 1000)
    random = torch.Generator().manual_seed(0)
    x = (torch.randn(300, 200, generator=random) ** 5 * (torch.rand(300, 200, generator=random) > 0.1)).bfloat16()
    cast = Fp8Tensor.empty(300, 200, 1, CPU)
    Kernels.select(CPU, "reference").quantize_blocks(x, cast, None)
    lost = (x != 0) & (decoded(cast, slice(0, 300), slice(0, 200)) == 0)
    row = figures(x, cast, may_saturate=False)
    assert row.underflow == int(lost.sum()) / x.numel() > 0.05 and row.amax == x.abs().max()


def test_a_tensor_that_is_not_finite_shows_as_that():
    row = figures(
        torch.tensor([[1, math.nan, 0]]), Fp8Tensor(torch.full((1, 3), math.nan).to(E4M3), torch.tensor([math.nan]))
    )
    assert all(map(math.isnan, (row.amax, row.scale, row.underflow, row.saturated)))

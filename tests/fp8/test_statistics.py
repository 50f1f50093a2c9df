import pytest
import torch

from megafp8.fp8.statistics import Statistics
from megafp8.kernels import E4M3, E5M2, Fp8Tensor
from megafp8.parallel.grid import Control


def test_shares_count_the_values_lost_at_either_end():
    x = torch.tensor([[0, 1e-4, -1e-4, 1e-4], [1, 224, 230, -300]])  # At a scale of 2, E4M3 spans 0.001 to 224.
    statistics = Statistics()
    statistics.record("layer", "input", x, Fp8Tensor((2 * x).clamp(-448, 448).to(E4M3), torch.tensor([0.5])))
    (row,) = statistics.collect(Control())
    assert row == dict(
        layer="layer", tensor="input", amax=300, scale=pytest.approx(2), underflow=3 / 8, saturated=1 / 8
    )
    assert statistics.collect(Control()) == []


@pytest.mark.parametrize(("format", "largest", "next_step"), [(E4M3, 448, 480), (E5M2, 57344, 65536)])
def test_a_value_saturates_from_half_of_its_own_formats_last_step(format, largest, next_step):
    middle = (largest + next_step) / 2
    x = torch.tensor([[largest, middle - 1, middle + 1, -middle - 1]])
    statistics = Statistics()
    statistics.record("layer", "gradient", x, Fp8Tensor(x.clamp(-largest, largest).to(format), torch.ones(1)))
    assert statistics.collect(Control())[0]["saturated"] == 2 / 4

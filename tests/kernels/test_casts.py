"""The FP8 casts of every backend, against the formats' own arithmetic and on hostile data."""

import math

import pytest
import torch

from megafp8.kernels import E4M3, E5M2, GROUP, Fp8Tensor
from megafp8.kernels.table import DEFINITIONS
from tests.kernels.harness import CPU, hostile_groups

FORMATS = {E4M3: (3, 7, 127), E5M2: (2, 15, 124)}  # Mantissa bits, exponent bias, and the number of finite magnitudes.
EVERY_BF16 = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).view(256, 256)


def magnitudes(format):
    """The value of each finite code without its sign, from the OCP specification."""
    mantissa_bits, bias, count = FORMATS[format]
    fields = (divmod(code, 1 << mantissa_bits) for code in range(count))
    values = [((e > 0) + m / (1 << mantissa_bits)) * 2.0 ** (max(e, 1) - bias) for e, m in fields]
    return torch.tensor(values, dtype=torch.float64)


def nearest_codes(x, format):
    """Ties go to the even code, and anything too large to the last."""
    table, size = magnitudes(format), x.double().abs()
    middles = (table[1:] + table[:-1]) / 2
    down, up = (torch.bucketize(size, middles, right=right) for right in (False, True))
    return (down.where(down % 2 == 0, up) + 128 * x.signbit()).to(torch.uint8)


def assert_is_cast_of(x, data):
    assert torch.equal(data.float().isnan(), x.isnan())
    assert torch.equal(data.view(torch.uint8)[~x.isnan()], nearest_codes(x, data.dtype)[~x.isnan()])


@pytest.mark.parametrize("format", FORMATS)
def test_all_65536_bf16_values_round_to_the_nearest_code(kernels, format):
    data, turned, scale = torch.empty(256, 256, dtype=format), torch.empty(256, 256, dtype=format), torch.empty(1)
    for amax in torch.finfo(format).max, 3.0, 2.0**-100:
        scaled = EVERY_BF16.float() * (torch.tensor(torch.finfo(format).max) / torch.tensor(amax))
        kernels.quantize(EVERY_BF16, torch.tensor([amax]), scale, data, None, None)
        kernels.quantize(EVERY_BF16, torch.tensor([amax]), scale, None, turned, None)
        assert_is_cast_of(scaled, data)
        assert_is_cast_of(scaled, turned.t())


@pytest.mark.parametrize("format", FORMATS)
def test_all_256_codes_decode_to_their_values(kernels, format):
    table, out = magnitudes(format), torch.empty(2, 128)
    rest = [math.nan] if format == E4M3 else [math.inf, math.nan, math.nan, math.nan]
    wanted = torch.cat([table, torch.tensor(rest)]).float() * torch.tensor([[1], [-1]])
    kernels.dequantize(Fp8Tensor(torch.arange(256).byte().view(format).view(2, 128), torch.ones(1)), out)
    torch.testing.assert_close(out, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("format", FORMATS)
def test_fp32_values_beside_a_tie_are_rounded_only_once(kernels, format):
    table = magnitudes(format).float()
    ties = (table[1:] + table[:-1]) / 2
    x = torch.stack([ties.nextafter(table[:-1]), ties, ties.nextafter(table[1:])])
    data = torch.empty_like(x, dtype=format)
    kernels.quantize(x, table[-1:], torch.empty(1), data, None, None)
    assert_is_cast_of(x, data)


def cast(kernels, x, block_rows, format=E4M3):
    """As the recipes do it. Returns the cast, and its decoded values."""
    if block_rows:
        result = Fp8Tensor.empty(*x.shape, block_rows, CPU)
        kernels.quantize_blocks(x, result, None)
    else:
        result, amax = Fp8Tensor(torch.empty_like(x, dtype=format), torch.empty(1)), torch.zeros(1)
        kernels.amax(x, amax)
        kernels.quantize(x, amax, result.scales, result.data, None, None)
    decoded = torch.empty(x.shape)
    kernels.dequantize(result, decoded)
    return result, decoded


SCALINGS = [(0, E4M3), (0, E5M2), (1, E4M3), (GROUP, E4M3)]


@pytest.mark.parametrize(("block_rows", "format"), SCALINGS)
def test_extreme_finite_tensors_get_finite_scales_and_keep_their_greatest_value(kernels, block_rows, format):
    for rest, outlier in (0, 0), (1e-38, 1e-38), (0, 1e-40), (1, 1e38), (-1, torch.finfo(torch.bfloat16).min):
        x = torch.full((3, 130), rest, dtype=torch.bfloat16)
        x[1, 129] = outlier
        result, decoded = cast(kernels, x, block_rows, format)
        assert result.scales.isfinite().all() and (result.scales > 0).all() and decoded.isfinite().all()
        assert float(decoded[1, 129]) == pytest.approx(float(x[1, 129]), rel=0.125, abs=2.0**-136)


@pytest.mark.slow
@pytest.mark.parametrize("poison", [math.inf, -math.inf, math.nan, -math.nan])
@pytest.mark.parametrize(("block_rows", "format"), SCALINGS)
def test_saturation_never_hides_a_value_that_is_not_finite(kernels, block_rows, format, poison):
    x = torch.ones(130, 130)
    x[129, 1] = poison
    spoiled = torch.zeros(130, 130, dtype=torch.bool)
    spoiled[{0: 0, 1: 129, GROUP: 128}[block_rows] :, : GROUP if block_rows else None] = True
    assert torch.equal(cast(kernels, x, block_rows, format)[1].isnan(), spoiled)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_running_amax_never_forgets_a_nan(kernels, sign):
    amax_out = torch.tensor([math.copysign(math.nan, sign)])
    kernels.amax(torch.full((3, 5), math.inf), amax_out)
    assert amax_out.isnan()


@pytest.mark.parametrize("seed", range(3))
def test_groups_decode_within_half_a_step_and_as_the_definition_has_them(kernels, seed):
    x = hostile_groups(seed)
    (ours, decoded), (theirs, wanted) = (cast(table, x, 1) for table in (kernels, DEFINITIONS))
    torch.testing.assert_close((ours.scales, decoded), (theirs.scales, wanted), rtol=0, atol=0, equal_nan=True)
    finite = x.isfinite().all(dim=1)
    assert decoded[~finite].isnan().all()
    x, decoded = x[finite].double(), decoded[finite].double()
    # Half a step is 1/16 of a normal code, and 2^-10 among the subnormal ones. No scale is under 2^-126.
    scale = (x.abs().amax(dim=1, keepdim=True) / 448).clamp(min=2.0**-126)
    assert ((decoded - x).abs() <= 1.00001 * torch.maximum(x.abs() / 16, scale * 2.0**-10)).all()
    assert (decoded[x == 0] == 0).all() and (decoded * x >= 0).all()


@pytest.mark.parametrize("block_rows", [1, GROUP])
def test_the_transposed_cast_is_the_cast_of_the_transpose(kernels, block_rows):
    x = hostile_groups(7).t().contiguous()
    turned = Fp8Tensor.empty(*x.shape[::-1], block_rows, CPU)
    x = x if block_rows == 1 else x.nan_to_num(0, 0, 0)  # One tile holds it all.
    kernels.quantize_blocks(x, None, turned)
    wanted = cast(DEFINITIONS, x.t(), block_rows)[0]
    found, wanted = ((each.data.float(), each.scales) for each in (turned, wanted))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)

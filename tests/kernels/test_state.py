"""Adam's stored state, through every backend's `adam`: the codes on hostile data, and their effect on long runs."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

from megafp8.kernels import E4M3, GROUP
from megafp8.kernels.definitions.adam import AdamStep
from megafp8.kernels.definitions.random import make_key
from megafp8.kernels.definitions.state import Moment, decode_moment, join_master, split_master
from tests.kernels.harness import ON_CPU, ON_GPU, hostile_groups

FP32, BF16, TINY = torch.float32, torch.bfloat16, 2.0**-126
LONG_RUNS = pytest.mark.parametrize("backend", [ON_CPU[0], "simulated", ON_GPU], indirect=True)


def zeros(count, dtype):
    return Moment(torch.zeros(count, dtype=dtype), torch.zeros(count // GROUP, 2) if dtype.itemsize == 1 else None)


def through_moments(kernels, grads, second_type=torch.uint8, key=0):
    """With both betas at zero, a step encodes the gradient and its square. Returns them decoded."""
    count, step = grads.numel(), AdamStep(1, 0, 0, 1e-8, 0, 1, 1)
    first, second = zeros(count, E4M3), zeros(count, second_type)
    kernels.adam(torch.zeros(count), None, grads.flatten(), first, second, step, key, 0)
    return (decode_moment(moment).view_as(grads).double() for moment in (first, second))


@pytest.mark.parametrize("seed", range(3))
def test_the_first_moment_keeps_its_signs_and_zeros_and_is_within_half_a_code(kernels, seed):
    x = hostile_groups(seed)
    decoded, _ = through_moments(kernels, x)
    finite = x.isfinite().all(dim=1)
    assert not decoded[~finite].isfinite().all(dim=1).any()
    x, decoded = x[finite].double(), decoded[finite]
    top = x.abs().amax(dim=1, keepdim=True)
    assert (decoded[x == 0] == 0).all() and (decoded * x >= 0).all()
    torch.testing.assert_close(decoded.abs().amax(dim=1, keepdim=True), top, rtol=1e-6, atol=0)
    # A wide group has plain E4M3's bound. A narrower one is stretched until its least value is 2.3 of the least code.
    allowed = torch.maximum(x.abs() / 16, top * 2.0**-10 / 448).where(x.abs() > 0, 0) * 1.001 + 2.0**-149
    stretched = x.abs().where(x != 0, math.inf).amin(dim=1, keepdim=True) * 100352 > top
    assert ((decoded - x).abs() <= allowed.where(~stretched, x.abs() / 4 + 2.0**-149)).all()


def test_a_narrow_group_of_first_moments_is_finer_than_plain_e4m3(kernels):
    x = torch.linspace(1, 2, GROUP)
    decoded, _ = through_moments(kernels, x)
    assert (decoded / x - 1).abs().max() < 1 / 64  # Plain E4M3 is off by up to 1/16.


@pytest.mark.parametrize("seed", range(3))
def test_the_second_moment_is_within_a_step_and_never_becomes_zero(kernels, seed):
    grads = hostile_groups(seed, octaves=60)
    _, decoded = through_moments(kernels, grads, key=seed)
    finite = grads.isfinite().all(dim=1)
    assert not decoded[~finite].isfinite().all(dim=1).any()
    x, decoded = grads[finite].square().double(), decoded[finite]
    assert torch.equal(decoded == 0, x == 0)
    top = x.amax(dim=1, keepdim=True)
    raised = torch.maximum(x, top * 2.0**-32)
    step = (top / raised.where(x > 0, top).amin(dim=1, keepdim=True)).log2() / 254
    assert ((decoded / raised.clamp(min=TINY)).log2().abs() <= step + 1e-5)[x > 0].all()


@pytest.mark.parametrize("second_type", [torch.uint8, BF16])
def test_the_second_moment_is_right_on_average(kernels, second_type):
    """1,024 draws of each value. With a step of 9%, their mean has a deviation of at most 0.14%."""
    octaves = 16 * torch.rand(GROUP, generator=torch.Generator().manual_seed(0))  # An even spacing would hit the codes.
    grads = (-octaves).exp2().expand(1024, GROUP).contiguous()
    _, decoded = through_moments(kernels, grads, second_type)
    ratios = decoded / grads.double().square()
    assert (ratios.mean(dim=0) - 1).abs().max() < (0.006 if second_type == torch.uint8 else 0.0005)
    assert abs(ratios.mean() - 1) < 0.0004  # Rounding evenly in the logarithm would add 0.0006.


def test_a_bf16_weight_and_its_remainder_hold_every_master_exactly(kernels):
    generator = torch.Generator().manual_seed(0)
    upper = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    lower = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])[torch.randint(6, upper.shape, generator=generator)]
    masters = (upper + lower.int()).view(FP32)
    weights, extra = torch.empty_like(masters, dtype=BF16), torch.empty_like(masters, dtype=torch.int16)
    split_master(masters, weights, extra)
    moments = zeros(len(masters), FP32), zeros(len(masters), FP32)
    kernels.adam(weights, extra, torch.zeros_like(masters), *moments, AdamStep(1, 0.9, 0.9, 1e-8, 1, 1, 1), 0, 0)
    torch.testing.assert_close(join_master(weights, extra), masters, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(weights.isnan(), masters.isnan())
    assert torch.equal(*(x[~masters.isnan() & (lower != 0x8000)] for x in (weights, masters.bfloat16())))


@functools.cache
def recorded_gradients(steps=800):
    """Of a small language model as it learns noisy counting: rows of rare and common tokens, and of both layers."""
    generator = torch.Generator().manual_seed(0)
    shapes = (64, GROUP), (GROUP, GROUP), (64, GROUP)
    embedding, hidden, head = weights = [(0.05 * torch.randn(s, generator=generator)).requires_grad_() for s in shapes]
    optimizer, recorded = torch.optim.Adam(weights, 1e-3), []
    for _ in range(steps):
        tokens = torch.multinomial(1 / torch.arange(1.0, 65), 64, replacement=True, generator=generator)
        targets = (tokens + torch.randint(1, 4, (64,), generator=generator)) % 64
        x = F.rms_norm(embedding[tokens], (GROUP,))
        optimizer.zero_grad()
        F.cross_entropy((x + F.gelu(x @ hidden.t())) @ head.t(), targets).backward()
        optimizer.step()
        recorded.append(torch.cat([weight.grad[:: len(weight) // 4].flatten() for weight in weights]))
    return torch.stack(recorded)


def replayed(kernels, gradients, beta2, types):
    """Each step's update at a learning rate of 1, and the last second moment."""
    first, second = (zeros(gradients.shape[1], dtype) for dtype in types)
    updates = torch.zeros_like(gradients)
    for t, (update, grads) in enumerate(zip(updates, gradients, strict=True), 1):
        step = AdamStep(1, 0.9, beta2, 1e-8, 1 / (1 - 0.9**t), (1 - beta2**t) ** -0.5, 1)
        kernels.adam(update, None, grads, first, second, step, make_key(t), 0)
    return -updates, decode_moment(second)


def exact_adam(gradients, beta2):
    mean = square = 0
    updates = []
    for t, grads in enumerate(gradients.double(), 1):
        mean, square = 0.9 * mean + 0.1 * grads, beta2 * square + (1 - beta2) * grads.square()
        updates.append(mean / (1 - 0.9**t) / ((square / (1 - beta2**t)).sqrt() + 1e-8))
    return torch.stack(updates), square


@LONG_RUNS
@pytest.mark.parametrize("beta2", [0.95, 0.999])
def test_fp8_moments_follow_exact_adam_through_800_recorded_steps(kernels, beta2):
    updates, square = replayed(kernels, recorded_gradients(), beta2, (E4M3, torch.uint8))
    wanted, wanted_square = exact_adam(recorded_gradients(), beta2)
    assert (updates - wanted).norm() / wanted.norm() < 0.06
    assert abs((square / wanted_square).median() - 1) < 0.02
    assert updates.abs().max() < 1.2 * wanted.abs().max()


@pytest.mark.slow
@LONG_RUNS
@pytest.mark.parametrize("types", [(E4M3, torch.uint8), (BF16, BF16)], ids=["fp8", "bf16"])
def test_the_second_moment_follows_shrinking_gradients_down(kernels, types):
    """A step takes 0.1% off it, far less than one code. Rounded to nearest, it would stay many times too large."""
    gradients = torch.randn(3000, 4 * GROUP, generator=torch.Generator().manual_seed(0))
    gradients[500:, ::2] /= 10
    _, square = replayed(kernels, gradients, 0.999, types)
    assert abs((square / exact_adam(gradients, 0.999)[1])[::2].median() - 1) < 0.05

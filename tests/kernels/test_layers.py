"""The layers' kernels on the inputs where fused kernels have gone wrong, against float64 autograd."""

import math

import pytest
import torch
import torch.nn.functional as F

from megafp8.kernels import E4M3, E5M2, Fp8Tensor, Sink
from megafp8.kernels.definitions.prologues import ACTIVATIONS
from megafp8.kernels.definitions.random import make_key
from tests.kernels.harness import CPU, same_bytes

CURVES = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "squared_relu": lambda x: x.relu().square(),
    "swiglu": lambda x: F.silu(x.chunk(2, dim=1)[0]) * x.chunk(2, dim=1)[1],
}


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(math.prod(shape)))


def assert_close(found, wanted, error=2e-6):
    torch.testing.assert_close(found.double(), wanted.detach(), rtol=error, atol=error)


@pytest.mark.parametrize("shift", [0, 1e4, -1e4])
def test_the_loss_has_autograds_gradient_for_any_token_weights(kernels, shift):
    """The first target is ignored, and one logit is masked out."""
    logits, weights, targets = 3 * normal(8, 15) + shift, normal(8), torch.tensor([-100, 0, 14, 3, 3, 9, 1, 7])
    weights[0], logits[2, 5] = 0, -math.inf
    leaf = logits.double().requires_grad_()
    wanted = F.cross_entropy(leaf, targets, reduction="none")
    wanted.backward(weights.double())
    maxima, sums, picked = statistics = torch.empty(3, 8)
    kernels.loss_statistics(logits, targets, statistics)
    kernels.loss_gradient(logits, targets, maxima, sums, weights)
    assert_close((maxima - picked + sums.log())[1:], wanted[1:])
    assert_close(logits, leaf.grad)


@pytest.mark.parametrize("poison", [math.inf, math.nan])
def test_a_logit_that_is_not_finite_spoils_its_own_loss_only(kernels, poison):
    logits, statistics = normal(3, 2100), torch.empty(3, 3)
    logits[1, 2099] = poison
    kernels.loss_statistics(logits, torch.zeros(3, dtype=torch.int64), statistics)
    assert statistics.isfinite().all(dim=0).tolist() == [True, False, True]


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activations_hold_far_into_both_tails(kernels, kind):
    sizes = torch.cat([torch.linspace(0, 12, 97), torch.tensor([1e-30, 30, 88, 89, 104, 1e3, 1e6])])
    x = torch.stack([sizes, -sizes])
    x = torch.cat([x, torch.full_like(x, 0.5)], dim=1) if kind == "swiglu" else x
    leaf = x.double().requires_grad_()
    wanted = CURVES[kind](leaf)
    wanted.sum().backward()
    out, again = torch.empty(2, *wanted.shape)
    kernels.activation_forward(x, kind, Sink(out), None)
    kernels.activation_backward(torch.ones_like(out), x, kind, Sink(x), Sink(again))
    assert_close(out, wanted)
    assert torch.equal(again, out)
    assert_close(x, leaf.grad, 4e-6)


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_an_activation_passes_a_nan_to_its_maximum(kernels, kind):
    x, amax_out = normal(3, 16), torch.zeros(1)
    x[1, 2] = math.nan
    kernels.activation_forward(x, kind, Sink(amax_out=amax_out), None)
    assert amax_out.isnan()


@pytest.mark.parametrize("centred", [False, True])
def test_norms_bear_rows_of_zeros_constants_and_a_large_mean(kernels, centred):
    """The mean of squares less the square of the mean would keep no digit of the last row's variance."""
    x = torch.stack([torch.zeros(200), torch.full((200,), 4.0), normal(200) * 1e-12, normal(200) + 4096])
    (gain, bias), grad = normal(2, 200), normal(4, 200)
    leaves = [each.double().requires_grad_() for each in (x, gain, bias)]
    norm = F.layer_norm if centred else F.rms_norm
    wanted = norm(leaves[0], (200,), *leaves[1 : 2 + centred], eps=1e-5)
    wanted.backward(grad.double())
    out, x_grad, (gain_grad, bias_grad) = torch.empty(4, 200), torch.empty(4, 200), torch.zeros(2, 200)
    kernels.norm_forward(x, None, gain, bias if centred else None, 0.0, 1e-5, Sink(out), None)
    kernels.norm_backward(grad, x, gain, 0.0, 1e-5, None, x_grad, gain_grad, bias_grad if centred else None, None)
    for found, right in (out, wanted), (x_grad, leaves[0].grad), (gain_grad, leaves[1].grad):
        assert_close(found, right, 3e-3 if centred else 1e-4)  # FP32 knows a mean of 4096 to 2^-11.


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("head_size", "pairs"), [(32, 16), (48, 8), (7, 3)])
def test_the_qkv_gradient_is_autograds_through_rope(kernels, head_size, pairs, interleaved):
    """RoPE is written here as a product of complex numbers. Ten tokens are two samples of five."""
    angles, leaf = normal(5, pairs).double(), torch.zeros(10, 5, head_size, dtype=torch.float64, requires_grad=True)
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    turned = torch.complex(leaf[:, :4, first], leaf[:, :4, second]) * (1j * angles).exp().repeat(2, 1)[:, None]
    out = leaf.clone()
    out[:, :4, first], out[:, :4, second] = turned.real, turned.imag
    grad, found = normal(10, 5, head_size), torch.empty(10, 5 * head_size)
    out.backward(grad.double())
    parts = [part.flatten(1).clone() for part in grad.split([3, 1, 1], dim=1)]
    table = torch.cat([angles.cos(), angles.sin()], dim=1).float()
    kernels.qkv_gradient(*parts, table, head_size, interleaved, Sink(found))
    assert_close(found, leaf.grad.flatten(1))


def producers(kernels, x):
    """Each fused kernel on `x`, `[136, 512]` and perhaps saved: the width of its result, and a call with a sink."""
    gain, bias, grad, table = (
        normal(512).bfloat16(),
        normal(1, 512)[0].bfloat16(),
        normal(136, 256).bfloat16(),
        normal(8, 64),
    )
    return [
        (512, lambda sink: kernels.norm_forward(x, None, gain, None, 0.0, 1e-5, sink, None)),
        (512, lambda sink: kernels.norm_forward(x, None, gain, bias, 1.0, 1e-5, sink, None)),
        (512, lambda sink: kernels.activation_backward(grad, x, "swiglu", sink, Sink())),
        (256, lambda sink: kernels.activation_backward(grad, x, "swiglu", Sink(), sink)),
        (128, lambda sink: kernels.activation_forward(grad, "swiglu", sink, None)),
        (256, lambda sink: kernels.activation_forward(grad, "gelu", sink, None)),
        (512, lambda sink: kernels.qkv_gradient(grad, grad[:, :128], grad[:, 128:], table, 64, False, sink)),
    ]


@pytest.mark.parametrize("format", [E4M3, E5M2, "groups"], ids=str)
def test_fusing_the_casts_into_a_kernel_changes_no_bit(kernels, format):
    def room(rows, columns):
        if format == "groups":
            return Fp8Tensor.empty(rows, columns, 1, CPU)
        return Fp8Tensor(torch.empty(rows, columns, dtype=format), torch.empty(1))

    amax = None if format == "groups" else torch.tensor([2.0])
    for width, produce in producers(kernels, normal(136, 512).bfloat16()):
        out = torch.empty(136, width, dtype=torch.bfloat16)
        fused, apart = (
            Sink(amax_out=torch.zeros(1), amax=amax, cast=room(136, width), transposed=room(width, 136))
            for _ in range(2)
        )
        produce(fused)
        produce(Sink(out))
        kernels.amax(out, apart.amax_out)
        if amax is None:
            kernels.quantize_blocks(out, apart.cast, apart.transposed)
        else:
            kernels.quantize(out, amax, apart.cast.scales, apart.cast.data, None, None)
            kernels.quantize(out, amax, apart.transposed.scales, None, apart.transposed.data, None)
        assert same_bytes(fused, apart)


def test_saving_and_decoding_inside_a_kernel_changes_no_bit(kernels):
    x, branch, gain = normal(136, 512).bfloat16(), normal(512, 136).t().bfloat16().contiguous(), normal(512).bfloat16()
    by_norm, by_activation, apart = (Fp8Tensor.empty(136, 512, 1, CPU) for _ in range(3))
    kernels.norm_forward(x, branch, gain, None, 0.0, 1e-5, Sink(), by_norm)
    kernels.activation_forward(branch, "swiglu", Sink(), by_activation)
    kernels.quantize_blocks(branch, apart, None)
    assert same_bytes(by_norm, apart) and same_bytes(by_activation, apart)

    def results(source):
        outs, gain_grad, amax_out = [], torch.zeros(512), torch.zeros(1)
        for width, produce in producers(kernels, source)[:4]:
            outs.append(x.new_empty(136, width))
            produce(Sink(outs[-1]))
        x_grad = torch.empty_like(x)
        kernels.norm_backward(x, source, gain, 0.0, 1e-5, None, x_grad, gain_grad, None, amax_out)
        assert amax_out == x_grad.abs().max()
        return *outs, x_grad, gain_grad

    kernels.dequantize(apart, decoded := torch.empty_like(x))
    assert same_bytes(results(apart), results(decoded))


def test_dropout_masks_belong_to_tokens_and_look_independent(kernels):
    def mask(key, token_ids):
        out = torch.empty(len(token_ids), 256)
        kernels.dropout(torch.ones_like(out), None, None, 0.25, key, token_ids, out)
        return out

    ids = torch.arange(256)
    first, other = mask(make_key(0), ids), mask(make_key(1), ids)
    assert torch.equal(mask(make_key(0), ids[100:].flip(0)), first[100:].flip(0))
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    first, other = (first - 1) * 3**0.5, (other - 1) * 3**0.5  # Mean 0 and variance 1.
    for terms in first, first * other, first[1:] * first[:-1], first[:, 1:] * first[:, :-1]:
        assert abs(terms.mean()) < 4 / 256  # Four deviations.

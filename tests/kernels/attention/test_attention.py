"""The attention that runs without a GPU, against the whole score matrix in float64."""

import weakref

import pytest
import torch

from megafp8.kernels import Kernels, _native
from megafp8.kernels.attention.cpu import CpuAttention
from megafp8.kernels.attention.definition import BlockedAttention, Mask
from megafp8.kernels.backends import discovery
from tests.reference import attention
from tests.runs import relative_error

STARTS = torch.tensor([0, 1, 130, 131, 290, 300, 556, 600], dtype=torch.int32)
MASKS = {
    "causal": Mask(),
    "window": Mask(140),
    "itself alone": Mask(0),
    "documents": Mask(None, STARTS, 256),
    "window and documents": Mask(20, STARTS, 256),
}


DEFINITION = BlockedAttention(Kernels.select(torch.device("cpu"), "reference"))
NATIVE = [f"{name} {mode}" for name in _native.instruction_sets() for mode in ("fp32", "bf16")]


@pytest.fixture(params=["definition", *NATIVE])
def backend(request, monkeypatch):
    if request.param == "definition":
        return DEFINITION
    for variable, value in zip(("MEGAFP8_CPU", "MEGAFP8_CPU_GEMM"), request.param.split(), strict=True):
        monkeypatch.setenv(variable, value)
    workspace = discovery.new_workspace(torch.device("cpu")).fill_(0xFF)  # NaN, should it be read before it is written.
    return CpuAttention(discovery.cpu_attention(workspace), None)


def run(backend, qkv, grad, counts, mask, dropout=0.0, key=0):
    out, backward = backend(*qkv.split(counts, dim=2), mask, dropout, key, True)
    return out, torch.cat(backward(grad), dim=2)


def errors(backend, counts, mask, dtype=torch.float32, magnify=1.0):
    random = torch.Generator().manual_seed(0)
    qkv = (torch.randn(2, 300, sum(counts), 24, generator=random) * magnify).to(dtype)
    grad = torch.randn(2, 300, counts[0], 24, generator=random).to(dtype)
    out, qkv_grad = run(backend, qkv, grad, counts, mask)
    exact = qkv.double().requires_grad_()
    expected = attention(*exact.split(counts, dim=2), mask.window, mask.starts)
    expected.backward(grad.double())
    return relative_error(out, expected.detach()), relative_error(qkv_grad, exact.grad)


@pytest.mark.slow
@pytest.mark.parametrize("counts", [[2, 2, 2], [6, 2, 2]], ids=["plain", "grouped"])
@pytest.mark.parametrize("mask", MASKS)
def test_output_and_gradients_match(backend, counts, mask):
    assert max(errors(backend, counts, MASKS[mask])) < 1e-6
    assert max(errors(backend, counts, MASKS[mask], torch.bfloat16)) < 2**-8


def test_bf16_holds_its_accuracy_when_scores_are_in_the_hundreds(backend):
    assert max(errors(backend, [4, 2, 2], Mask(), torch.bfloat16, magnify=10.0)) < 2**-8


def test_the_backward_pass_lets_go_of_its_inputs_as_the_planner_assumes(backend):
    qkv = torch.ones(1, 8, 6, 8)
    storage = weakref.ref(qkv.untyped_storage())
    out, backward = backend(*qkv.chunk(3, dim=2), Mask(), 0.1, 0, True)
    del qkv
    assert storage() is not None
    backward(out)
    assert storage() is None


def test_dropout_follows_its_key_and_keeps_the_mean(backend):
    qkv = torch.cat([torch.zeros(2, 300, 8, 8), torch.ones(2, 300, 4, 8)], dim=2)  # Even weights, on values of 1.
    first, again, other = (run(backend, qkv, qkv[:, :, 8:], [4] * 3, Mask(), 0.25, key)[0] for key in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    late = first[:, 100:, :, 0]
    assert late.mean() == pytest.approx(1, abs=0.005)
    variance = (0.25 / 0.75 / torch.arange(101, 301)).mean().item()
    for axis in range(3):  # Samples, queries and heads all draw their own masks.
        assert late.diff(dim=axis).var() == pytest.approx(2 * variance, rel=0.2)


@pytest.mark.parametrize("backend", NATIVE, indirect=True)
@pytest.mark.parametrize(("length", "head_size"), [(1, 8), (65, 5), (470, 33)])
def test_the_native_kernel_drops_the_same_weights_as_the_definition_on_any_threads(backend, length, head_size):
    random = torch.Generator().manual_seed(1)
    qkv, grad = (torch.randn(2, length, heads, head_size, generator=random) for heads in (8, 4))
    arguments, threads = (qkv, grad, [4, 2, 2], Mask(400), 0.3, 7), torch.get_num_threads()
    found = run(backend, *arguments)
    for ours, theirs in zip(found, run(DEFINITION, *arguments), strict=True):
        assert relative_error(ours, theirs) < 1e-6
    try:
        torch.set_num_threads(3)
        assert all(map(torch.equal, found, run(backend, *arguments)))
    finally:
        torch.set_num_threads(threads)


def test_a_sequence_too_long_for_the_workspace_goes_to_the_definition():
    cramped = CpuAttention(discovery.cpu_attention(torch.empty(4096, dtype=torch.uint8)), DEFINITION)
    assert max(errors(cramped, [2, 2, 2], Mask())) < 1e-6

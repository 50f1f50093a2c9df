"""What the simulator cannot show: streams, races between blocks, and tensors of a real model's size."""

import pytest
import torch

from megafp8.kernels.checks.comparison import copied, mismatch
from megafp8.kernels.checks.samples import SampleCalls
from megafp8.kernels.table import definition_of
from tests.kernels.harness import ON_GPU, OPERATIONS, same_bytes

pytestmark = [
    pytest.mark.parametrize("backend", [ON_GPU], indirect=True),
    pytest.mark.parametrize("operation", OPERATIONS),
]


def preferred(backend, operation):
    offers = (offer for offer in backend.offers if offer.operation == operation)
    return next(offers, None) or pytest.skip("this card has no FP8 GEMMs")


def test_a_kernel_runs_in_the_current_stream_and_never_waits(backend, operation):
    """A graph records only the work in its own stream, and its capture fails at a wait."""
    kernel = preferred(backend, operation).kernel
    for call in getattr(SampleCalls(torch.bfloat16, 32, 256), operation)():
        direct, recorded, graph = copied(call, backend.device), copied(call, backend.device), torch.cuda.CUDAGraph()
        kernel(*direct)
        with torch.cuda.graph(graph):
            kernel(*recorded)
        assert same_bytes(recorded, call)
        graph.replay()
        assert same_bytes(recorded, direct)


def test_a_kernel_that_fills_the_card_is_right_and_repeats_exactly(backend, operation):
    offer = preferred(backend, operation)
    for call in getattr(SampleCalls(torch.bfloat16, 1104, 4096), operation)():
        first, second = copied(call, backend.device), copied(call, backend.device)
        offer.kernel(*first)
        offer.kernel(*second)
        assert same_bytes(first, second)
        # Fast accumulation keeps about 13 bits of a running sum, and here there are 4,096 terms.
        error = 2.0**-5 if operation == "gemm_fp8" and call[-1] else offer.error
        assert mismatch(offer.kernel, definition_of(operation), call, backend.device, error) == ""

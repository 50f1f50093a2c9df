"""Every kernel against its definition."""

import pytest
import torch

from megafp8.kernels import Sink
from megafp8.kernels.arguments import map_tensors
from megafp8.kernels.checks.comparison import copied, mismatch
from megafp8.kernels.checks.samples import SampleCalls
from megafp8.kernels.table import definition_of
from tests.kernels.harness import (
    CPU,
    GEMMS,
    ON_CPU,
    ON_GPU,
    OPERATIONS,
    SHAPES,
    backend_named,
    problems,
    same_bytes,
    table_of,
)

POINTWISE = [operation for operation in OPERATIONS if operation not in GEMMS]


@pytest.mark.slow
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("name", [*ON_CPU, "simulated", "simulated-reversed", ON_GPU])
def test_a_kernel_matches_its_definition(name, operation, threads):
    threads(1)
    assert problems(backend_named(name), operation) == []


@pytest.mark.parametrize("operation", GEMMS)
@pytest.mark.parametrize("mode", ["fp32", "bf16"])
def test_each_cpu_gemm_mode_matches_across_its_tiles_on_any_number_of_threads(mode, operation, threads):
    backend = backend_named(ON_CPU[0], mode)
    assert problems(backend, operation, SHAPES[:4]) == []
    [offer] = [offer for offer in backend.offers if offer.operation == operation]
    for shape in (5, 2200), (1170, 16):  # Several passes deep, and several blocks high and wide.
        for call in getattr(SampleCalls(torch.bfloat16, *shape), operation)():
            assert_threads_change_no_bit(offer.kernel, call, threads)
            assert mismatch(offer.kernel, definition_of(operation), call, CPU, offer.error) == ""


def assert_threads_change_no_bit(kernel, call, threads):
    alone, shared = copied(call, CPU), copied(call, CPU)
    for count, arguments in (2, shared), (1, alone):
        threads(count)
        kernel(*arguments)
    assert same_bytes(alone, shared)


@pytest.mark.slow
@pytest.mark.parametrize("operation", POINTWISE)
@pytest.mark.parametrize("name", ON_CPU)
def test_a_second_thread_changes_no_bit(name, operation, threads):
    backend = backend_named(name)
    kernel = getattr(table_of(backend), operation)
    for call in getattr(SampleCalls(torch.bfloat16, 261, 517, 1), operation)():  # Enough to be shared out.
        assert_threads_change_no_bit(kernel, call, threads)
        assert mismatch(kernel, definition_of(operation), call, CPU) == ""


@pytest.mark.parametrize("operation", POINTWISE)
def test_a_rank_with_no_tokens_changes_no_total(backend, operation):
    kernel = getattr(table_of(backend), operation)
    for call in getattr(SampleCalls(torch.bfloat16, 0, 16), operation)():
        there = copied(call, backend.device)
        kernel(*there)
        for scale in single_scales(operation, there):  # They decode nothing.
            scale.zero_()
        assert same_bytes(there, call)


def single_scales(operation, call):
    sinks = [sink for sink in call if isinstance(sink, Sink) and sink.amax is not None]
    forms = [form for sink in sinks for form in (sink.cast, sink.transposed) if form]
    return [call[2]] if operation == "quantize" else [form.scales for form in forms]


def relaid(call, device, change):
    """A copy of the call with each tensor changed. One that is passed twice stays one tensor."""
    made = {}
    return map_tensors(
        lambda x: made[id(x)] if id(x) in made else made.setdefault(id(x), change(x.to(device, copy=True))), call
    )


def assert_layout_changes_nothing(backend, operation, rows, change):
    kernel = getattr(table_of(backend), operation)
    for call in getattr(SampleCalls(torch.bfloat16, rows, 144), operation)():
        plain, changed = copied(call, backend.device), relaid(call, backend.device, change)
        kernel(*plain)
        kernel(*changed)
        assert same_bytes(plain, changed)


@pytest.mark.parametrize("operation", POINTWISE)
def test_transposed_and_sliced_tensors_give_the_same_result(backend, operation):
    def scattered(x):
        room = x.new_empty(2 * x.numel())[::2]
        return room.view(x.shape[::-1]).t().copy_(x)

    assert_layout_changes_nothing(backend, operation, 6, scattered)


def test_an_expanded_gradient_is_read_like_its_copy(backend):
    kernels, x = table_of(backend), torch.randn(6, 16, generator=torch.Generator().manual_seed(0)).to(backend.device)
    for grad in x[:1].expand(6, 16), x[:, :1].expand(6, 16):
        results = torch.empty(2, 6, 16, device=backend.device)
        kernels.activation_backward(grad, x, "gelu", Sink(results[0]), Sink())
        kernels.activation_backward(grad.contiguous(), x, "gelu", Sink(results[1]), Sink())
        assert torch.equal(*results)


@pytest.mark.parametrize(
    "operation", [name for name in POINTWISE if name not in ("adam", "sum_squares", "add_stochastically")]
)
def test_rows_beyond_2_to_the_31_elements_are_found(backend, operation, tmp_path):
    """Every matrix of a few rows gets a row stride of 2^30, over a sparse file."""
    size, starts = 2**33 + 2**20, iter(range(0, 2**20, 4096))
    if backend.device == CPU:
        memory = torch.from_file(str(tmp_path / "sparse"), shared=True, size=size, dtype=torch.uint8)
        (tmp_path / "sparse").unlink()
    else:
        memory = torch.empty(size, dtype=torch.uint8, device=backend.device)

    def far_apart(x):
        if x.dim() != 2 or not 3 <= len(x) <= 5:
            return x
        return memory[next(starts) :].view(x.dtype).as_strided(x.shape, (2**30, 1)).copy_(x)

    rows = 1 if operation.endswith("stacked") else 3  # A stack has three matrices.
    assert_layout_changes_nothing(backend, operation, rows, far_apart)
    assert next(starts) > 0

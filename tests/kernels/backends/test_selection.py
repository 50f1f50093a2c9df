"""The start-up check: which kernel each operation gets, on each kind of card, and when one is wrong or missing."""

import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from megafp8.errors import UserError
from megafp8.kernels import Kernels
from megafp8.kernels.arguments import tensors_in
from megafp8.kernels.backends import discovery
from megafp8.kernels.backends.discovery import BLOCKS, Offer
from megafp8.kernels.checks.comparison import mismatch
from megafp8.kernels.checks.samples import SampleCalls
from megafp8.kernels.definitions.grouped import GROUPED
from megafp8.kernels.table import DEFINITIONS, check, definition_of
from tests.kernels import cards, toolchain
from tests.kernels.harness import CPU, NEEDS_GPU, ON_CPU, OPERATIONS, backend_named, problems
from tests.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
EXPERTS = "route", "sort_pairs", "amax_stacked"  # One operation of each kind.


def alone(value):
    return [value]


def only(backend, *operations):
    return backend._replace(offers=[offer for offer in backend.offers if offer.operation in operations])


def doubled_amax(x, amax_out):
    DEFINITIONS.amax(2 * x, amax_out)


def with_wrong_amax():
    return backend_named(ON_CPU[0])._replace(offers=[Offer("amax", "native", doubled_amax)])


def amax_of_three(kernels):
    kernels.amax(torch.full((2, 2), 3.0), amax_out := torch.zeros(1))
    return float(amax_out)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def test_every_operation_passes_its_check_on_this_device(device):
    kernels = Kernels.select(torch.device(device), "native")
    assert kernels.summary.startswith("native (")
    assert [each for each in kernels.checks if each.problem] == []
    lacking = set() if kernels.has_fp8_gemm else {"gemm_fp8", BLOCKS}
    assert {each.operation for each in kernels.checks} - set(GROUPED) == set(OPERATIONS) - lacking


def test_a_dense_run_neither_checks_the_experts_kernels_nor_fails_by_them(monkeypatch):
    backend = backend_named(ON_CPU[0])
    broken = [offer._replace(kernel=lambda *arguments: None) for offer in backend.offers if offer.operation in EXPERTS]
    monkeypatch.setattr(discovery, "find", lambda *_: backend._replace(offers=[*only(backend, "amax").offers, *broken]))
    assert [each.operation for each in Kernels.select(CPU, "native", experts=False).checks] == ["amax"]
    with pytest.raises(UserError, match=r"route \(native\).*sort_pairs \(native\).*amax_stacked \(native\)"):
        Kernels.select(CPU, "native")


@pytest.mark.parametrize("operation", OPERATIONS)
def test_the_check_notices_a_kernel_that_does_nothing_or_spoils_its_last_value(operation):
    def spoils(*arguments):
        before = [x.clone() for x in tensors_in(arguments)]
        definition_of(operation)(*arguments)
        written = next(x for x, old in zip(tensors_in(arguments), before, strict=True) if (x != old).any())
        written[(-1,) * written.dim()] = -1.5 * written.double().abs().max().clamp(max=200) - 1

    for kernel in spoils, lambda *arguments: None:
        assert "differ" in check(Offer(operation, "native", kernel, discovery.BF16_ERROR), CPU).problem


def test_the_comparison_notices_truncation_and_a_write_beside_a_view():
    def truncates(x, branch, gain, bias, offset, eps, sink, saved):
        wide = sink._replace(out=sink.out.float())
        DEFINITIONS.norm_forward(x.float(), None, gain.float(), bias, offset, eps, wide, saved)
        sink.out.copy_((wide.out.view(torch.int32) & -0x10000).view(torch.float32))
        DEFINITIONS.amax(wide.out.bfloat16(), sink.amax_out.zero_())

    def strays(x, total):
        DEFINITIONS.column_sums(x, total)
        total.as_strided((1,), (1,), total.storage_offset() + len(total)).zero_()

    samples = SampleCalls(torch.bfloat16, 20, 144, margin=2)
    assert "in tensor 3 " in mismatch(truncates, DEFINITIONS.norm_forward, next(samples.norm_forward()), CPU)
    assert "1 values differ" in mismatch(strays, DEFINITIONS.column_sums, next(samples.column_sums()), CPU)


def test_a_wrong_kernel_is_replaced_by_its_definition_with_a_warning():
    with pytest.warns(RuntimeWarning, match=r"amax \(native\) on rank 0: 1 values differ"):
        kernels = Kernels.checked(with_wrong_amax(), False, alone)
    assert amax_of_three(kernels) == 3
    assert kernels.summary.endswith("failed their check: amax")


def test_kernels_native_stops_at_a_wrong_kernel():
    with pytest.raises(UserError, match=r"--kernels native: .*amax.*--kernels auto"):
        Kernels.checked(with_wrong_amax(), True, alone)


def test_a_kernel_is_judged_only_in_the_types_of_the_run(monkeypatch):
    def wrong_in_fp16(x, amax_out):
        (doubled_amax if x.dtype == torch.float16 else DEFINITIONS.amax)(x, amax_out)

    monkeypatch.setattr(discovery, "find", lambda *_: discovery.Backend(CPU, [Offer("amax", "native", wrong_in_fp16)]))
    Kernels.select(CPU, "native", dtype=torch.bfloat16)
    for dtype in torch.float16, None:
        with pytest.raises(UserError, match="amax"):
            Kernels.select(CPU, "native", dtype=dtype)


def check_with_a_fault_on_rank_1():
    def gathered(value):
        dist.all_gather_object(everyone := [None, None], value)
        return everyone

    calls = []

    def kernel(*arguments):
        calls.append(1)
        (doubled_amax if dist.get_rank() else DEFINITIONS.amax)(*arguments)

    with warnings.catch_warnings(record=True) as heard:
        kernels = Kernels.checked(discovery.Backend(CPU, [Offer("amax", "native", kernel)]), False, gathered)
    calls.clear()
    return amax_of_three(kernels), calls, ["on rank 1" in str(each.message) for each in heard]


def test_all_ranks_fall_back_together():
    assert run_ranks(2, check_with_a_fault_on_rank_1) == [(3, [], [True])] * 2


def test_without_the_extension_auto_says_so_and_native_stops(monkeypatch):
    monkeypatch.setitem(sys.modules, "megafp8.kernels._native", None)
    kernels = Kernels.select(CPU, "auto")
    assert "the extension was not built" in kernels.summary and amax_of_three(kernels) == 3
    with pytest.raises(UserError, match=r"install a C\+\+ compiler"):
        Kernels.select(CPU, "native")


def test_an_instruction_set_that_the_processor_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("MEGAFP8_CPU", "neon")
    with pytest.raises(UserError, match=r"MEGAFP8_CPU is neon, but this machine offers .*portable"):
        Kernels.select(CPU, "auto")


@pytest.mark.parametrize(
    ("capability", "cuda", "built", "products"),
    [
        (cards.HOPPER, "13.0", True, "; gemm_fp8: cuBLASLt; gemm_fp8_blocks: cuBLASLt"),
        (cards.HOPPER, "13.0", False, "; gemm_fp8: torch._scaled_mm; gemm_fp8_blocks: F.scaled_mm"),
        (cards.HOPPER, "12.8", True, "; gemm_fp8: cuBLASLt; gemm_fp8_blocks: decoded to BF16"),
        (cards.ADA, "13.0", True, "; gemm_fp8: cuBLASLt; gemm_fp8_blocks: decoded to BF16"),
        (cards.AMPERE, "13.0", True, ""),
    ],
)
def test_each_card_gets_the_products_that_it_has(capability, cuda, built, products):
    with cards.card(capability, cuda):
        backend = cards.gpu_backend(cards.extension() if built else None)
        kernels = Kernels.checked(only(backend, "gemm", "gemm_fp8", BLOCKS), False, alone)
    assert kernels.summary.endswith(f"; gemm: torch.mm{products}")
    assert kernels.has_fp8_gemm == bool(products)


def test_when_cublaslt_refuses_pytorchs_product_takes_over():
    def refuses(*arguments):
        raise RuntimeError("cuBLASLt: choosing an algorithm failed with status 15")

    backend = only(backend_named("simulated"), "gemm_fp8", BLOCKS)
    offers = [offer._replace(kernel=refuses) if offer.source == "cuBLASLt" else offer for offer in backend.offers]
    with pytest.warns(RuntimeWarning, match="status 15"):
        kernels = Kernels.checked(backend._replace(offers=offers), False, alone)
    assert "gemm_fp8: torch._scaled_mm; gemm_fp8_blocks: F.scaled_mm" in kernels.summary
    for operation in "gemm_fp8", BLOCKS:
        assert check(Offer(operation, "", kernels.gemm_fp8, discovery.BF16_ERROR), CPU).problem == ""


@pytest.fixture
def refused_product():
    """A product for which the simulated cuBLASLt finds no algorithm, though it passes its check."""
    depth = toolchain.counter(toolchain.simulator(toolchain.PLAIN), "refused_depth")
    depth.value = 304
    yield next(SampleCalls(torch.bfloat16, 16, 304).gemm_fp8())
    depth.value = 0


def test_a_shape_that_cublaslt_cannot_plan_goes_to_pytorch_and_is_not_asked_about_again(refused_product):
    kernels = Kernels.checked(only(backend_named("simulated"), "gemm_fp8"), False, alone)
    asked = toolchain.counter(toolchain.simulator(toolchain.PLAIN), "heuristic_count")
    with pytest.warns(RuntimeWarning, match=r"no algorithm.*\[16, 304\].*torch._scaled_mm"):
        assert mismatch(kernels.gemm_fp8, DEFINITIONS.gemm_fp8, refused_product, CPU, discovery.BF16_ERROR) == ""
    asked.value = 0
    kernels.gemm_fp8(*refused_product)
    assert asked.value == 0
    kernels.gemm_fp8(*next(SampleCalls(torch.bfloat16, 16, 336).gemm_fp8()))
    assert asked.value == 1  # Other shapes stay with cuBLASLt.


def test_kernels_native_stops_at_such_a_shape(refused_product):
    kernels = Kernels.checked(only(backend_named("simulated"), "gemm_fp8"), True, alone)
    with pytest.raises(UserError, match=r"--kernels native: .*no algorithm.*--kernels auto"):
        kernels.gemm_fp8(*refused_product)


@pytest.fixture
def apex(monkeypatch):
    """A stand-in with apex's signatures."""

    def fused_layer_norm_affine(input, weight, bias, normalized_shape, eps=1e-6, memory_efficient=False):
        return F.layer_norm(input, normalized_shape, weight, bias, eps)

    def fused_rms_norm_affine(input, weight, normalized_shape, eps=1e-6, memory_efficient=False):
        return F.rms_norm(input, normalized_shape, weight, eps)

    module = SimpleNamespace(
        fused_layer_norm_affine=fused_layer_norm_affine, fused_rms_norm_affine=fused_rms_norm_affine
    )
    monkeypatch.setitem(sys.modules, "apex.normalization.fused_layer_norm", module)
    monkeypatch.setitem(sys.modules, "fused_layer_norm_cuda", SimpleNamespace())


def assert_apex_is_chosen_and_right(backend):
    backend = only(backend, "norm_forward", "norm_backward")
    assert "norm_forward: apex; norm_backward: apex" in Kernels.checked(backend, True, alone).summary
    for operation in "norm_forward", "norm_backward":
        assert problems(backend, operation, [(37, 130, 3)]) == []


def test_apex_takes_the_norms_when_asked(apex):
    with cards.card():
        assert_apex_is_chosen_and_right(cards.gpu_backend(cards.extension(), "apex"))


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=NEEDS_GPU)])
def test_the_real_apex_takes_the_norms_when_asked(device):
    pytest.importorskip("fused_layer_norm_cuda")
    assert_apex_is_chosen_and_right(discovery.find(torch.device(device, 0), "apex"))


def test_apex_without_its_cuda_part_is_refused_with_the_fix(apex, monkeypatch):
    monkeypatch.setitem(sys.modules, "fused_layer_norm_cuda", None)
    with cards.card(), pytest.raises(UserError, match="APEX_CUDA_EXT=1"):
        cards.gpu_backend(None, "apex")


@pytest.mark.parametrize(("mode", "message"), [("auto", "needs a GPU"), ("reference", "contradicts")])
def test_apex_is_never_silently_ignored(mode, message):
    with pytest.raises(UserError, match=message):
        Kernels.select(CPU, mode, norm_backend="apex")

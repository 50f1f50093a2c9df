"""The GPU's FP8 products against float64, and our cuBLASLt declarations against NVIDIA's header and library."""

import ctypes
import re

import pytest
import torch

from megafp8.engine.runtime import make_runtime
from megafp8.kernels import E4M3, E5M2, GROUP, Fp8Tensor, Kernels
from megafp8.kernels.backends.discovery import BLOCKS
from megafp8.kernels.checks.comparison import copied
from megafp8.parallel.control import Control
from megafp8.parallel.grid import Grid
from tests.kernels import cards, toolchain
from tests.kernels.harness import CPU, ON_GPU, backend_named, problems
from tests.runs import LLAMA, config

HEADER = toolchain.ROOT / "csrc/cuda/cublaslt.h"
PREFIXES = {"DataType": "CUDA_", "ScaleMode": "CUBLASLT_MATMUL_MATRIX_SCALE_"}
PREFIXES |= {"Attribute": "CUBLASLT_MATMUL_DESC_", "Preference": "CUBLASLT_MATMUL_PREF_"}
COMPARISON = """
#include <cublasLt.h>
#include <type_traits>
#include "%s"

// Two functions are called alike if each argument is an address on both sides, or a number of one size.
template <class R, class... A, class S, class... B>
constexpr bool alike(R (*)(A...), S (*)(B...)) {
  return sizeof(R) == sizeof(S) && ((sizeof(A) == sizeof(B) && std::is_pointer_v<A> == std::is_pointer_v<B>) && ...);
}
#define COMPARE(name, ...) static_assert(alike(cublasLt##name, (Status (*)(__VA_ARGS__)) nullptr), #name);
namespace cublaslt {
CUBLASLT_FUNCTIONS(COMPARE)
using Theirs = cublasLtMatmulHeuristicResult_t;
static_assert(sizeof(HeuristicResult) == sizeof(Theirs) && alignof(HeuristicResult) == alignof(Theirs));
static_assert(offsetof(Theirs, algo) == 0 && sizeof(Theirs::algo) == sizeof(HeuristicResult::algo));
static_assert(CUBLAS_STATUS_SUCCESS == 0);
%s
}
"""


def enumerators(name):
    return {
        key: int(value)
        for key, value in re.findall(r"(\w+) = (\d+)", re.search(f"enum {name}[^}}]*", HEADER.read_text())[0])
    }


def test_every_constant_and_signature_is_that_of_nvidias_header(tmp_path):
    theirs = {name: prefix + name for enum, prefix in PREFIXES.items() for name in enumerators(enum)}
    theirs |= {name: f"CUBLAS_{name}" for name in ("COMPUTE_32F", "OP_T", "STATUS_NOT_SUPPORTED")}
    theirs |= {name: f"CUBLASLT_{name}" for name in ("EPILOGUE_BIAS", "REDUCTION_SCHEME_COMPUTE_TYPE")}
    theirs["ANY_REDUCTION_SCHEME"] = "CUBLASLT_REDUCTION_SCHEME_MASK"
    assert set(theirs) == set(re.findall(r"(\w+) = \d", HEADER.read_text()))
    claims = "\n".join(f"static_assert(long({name}) == long({official}));" for name, official in theirs.items())
    (tmp_path / "compare.cpp").write_text(COMPARISON % (HEADER, claims))
    includes = f"-I{toolchain.cublas() / 'include'}", *toolchain.cuda_includes()
    toolchain.run("g++", "-std=c++17", "-fsyntax-only", *includes, tmp_path / "compare.cpp")


def test_the_real_library_takes_each_setting_in_the_size_that_the_stand_in_demands():
    """Descriptors need no driver."""
    real = ctypes.CDLL(str(min(toolchain.cublas().glob("lib*/libcublasLt.so.*"))))
    stand_in = toolchain.simulator(toolchain.PLAIN)
    assert all(hasattr(real, f"cublasLt{name}") for name in re.findall(r"  X\((\w+),", HEADER.read_text()))
    operation, preference, zeros = ctypes.c_void_p(), ctypes.c_void_p(), bytes(8)
    assert real.cublasLtMatmulDescCreate(ctypes.byref(operation), 68, 0) == 0
    assert real.cublasLtMatmulPreferenceCreate(ctypes.byref(preference)) == 0
    for enum, target, setter, size_of in (
        ("Attribute", operation, real.cublasLtMatmulDescSetAttribute, stand_in.attribute_bytes),
        ("Preference", preference, real.cublasLtMatmulPreferenceSetAttribute, stand_in.preference_bytes),
    ):
        for name, number in enumerators(enum).items():
            accepted = [size for size in (1, 2, 4, 8) if setter(target, number, zeros, ctypes.c_size_t(size)) == 0]
            assert accepted == [size_of(number)], name


def operand(rows, depth, format, block_rows, generator):
    """Random FP8 data under scales that all differ, and the float64 values that they stand for."""
    data = (torch.randn(rows, depth, generator=generator) * 20).to(format)
    scales = Fp8Tensor.empty(rows, depth, block_rows, CPU).scales if block_rows else torch.empty(4)[1:2]  # Unaligned.
    scales.copy_((4 * torch.rand(scales.shape, generator=generator) - 6).exp2())
    spread = scales[torch.arange(rows) // block_rows][:, torch.arange(depth) // GROUP] if block_rows else scales
    return Fp8Tensor(data, scales, block_rows), data.double() * spread.double()


OPERANDS = [(E4M3, E4M3, 0, 0), (E5M2, E4M3, 0, 0), (E4M3, E5M2, 0, 0)]
OPERANDS += [(E4M3, E4M3, *blocks) for blocks in ((1, 1), (1, GROUP), (GROUP, 1))]


@pytest.mark.parametrize(("format_a", "format_b", "blocks_a", "blocks_b"), OPERANDS)
@pytest.mark.parametrize("backend", ["simulated", ON_GPU], indirect=True)
def test_every_offer_multiplies_uneven_operands_as_float64_does(backend, format_a, format_b, blocks_a, blocks_b):
    """M, N and K all differ, and K is five blocks, so that the scales of 128 x 128 blocks are padded."""
    generator = torch.Generator().manual_seed(0)
    (a, left), (b, right) = (
        operand(144, 528, format_a, blocks_a, generator),
        operand(272, 528, format_b, blocks_b, generator),
    )
    product, start = left @ right.t(), torch.randn(144, 272, generator=generator).bfloat16() * 100
    offers = [offer for offer in backend.offers if offer.operation == (BLOCKS if blocks_a else "gemm_fp8")]
    if not offers:
        pytest.skip("this card has no FP8 GEMMs")
    for out, bias, accumulate, wanted in (
        (torch.full_like(start, torch.nan), start[0].clone(), False, product + start[0]),
        (torch.full(start.shape, torch.nan), None, False, product),
        (start.float(), None, True, product + start),
        (start, None, True, product + start),
    ):
        for offer in offers:
            call = copied((a, b, out, bias, accumulate, not (accumulate or blocks_a)), backend.device)
            offer.kernel(*call)
            assert (call[2].cpu() - wanted).norm() < 0.004 * wanted.norm(), offer.source  # BF16's rounding.


def test_a_shape_is_planned_once_for_each_way_to_accumulate():
    generator, library = torch.Generator().manual_seed(0), toolchain.simulator(toolchain.PLAIN)
    plans, fast = (toolchain.counter(library, name) for name in ("heuristic_count", "fast_count"))
    kernel = next(offer.kernel for offer in backend_named("simulated").offers if offer.source == "cuBLASLt")
    (a, left), (b, right), out = (
        operand(16, 80, E4M3, 0, generator),
        operand(48, 80, E4M3, 0, generator),
        torch.empty(16, 48),
    )
    plans.value = fast.value = 0
    for factor, is_fast in (1, True), (2, True), (4, False), (8, False):
        kernel(a._replace(scales=a.scales * factor), b, out, None, False, is_fast)
        torch.testing.assert_close(out, (factor * left @ right.t()).float())  # A plan keeps no old scale.
    assert (plans.value, fast.value) == (2, 2)


def test_only_the_plans_that_were_used_last_are_kept(monkeypatch):
    library, most = toolchain.simulator(toolchain.PLAIN), 4096
    plans, live = (toolchain.counter(library, name) for name in ("heuristic_count", "descriptor_count"))
    monkeypatch.setattr(toolchain.counter(library, "skips_arithmetic"), "value", 1)
    kernel = next(offer.kernel for offer in backend_named("simulated").offers if offer.source == "cuBLASLt")
    x, out = Fp8Tensor(torch.empty(16 * (most + 9), 176, dtype=E4M3), torch.ones(1)), torch.empty(16 * (most + 9), 16)

    def newly_planned(runs):
        before = plans.value
        kernel(x.rows(slice(16 * runs)), x.rows(slice(16)), out[: 16 * runs], None, False, False)
        return plans.value - before

    assert newly_planned(1)
    for runs in range(2, most + 9):
        assert newly_planned(runs) and not newly_planned(1)
    assert live.value == 4 * most  # A product's descriptor, and its three matrices'.
    assert not newly_planned(10) and newly_planned(9)
    monkeypatch.setattr(toolchain.counter(library, "refused_depth"), "value", 176)
    with pytest.raises(ValueError, match="no algorithm"):
        newly_planned(2)
    assert live.value == 4 * most


@pytest.mark.parametrize(("dtype", "schemes"), [(torch.float32, 7), (torch.bfloat16, 2)])
def test_cublaslt_is_offered_32_mib_and_every_split_sum_that_stays_in_fp32(dtype, schemes):
    generator, library = torch.Generator().manual_seed(0), toolchain.simulator(toolchain.PLAIN)
    kernel = next(offer.kernel for offer in backend_named("simulated").offers if offer.source == "cuBLASLt")
    (a, _), (b, _) = (operand(16, 112, E4M3, 0, generator) for _ in range(2))
    kernel(a, b, torch.empty(16, 16, dtype=dtype), None, False, False)
    assert toolchain.counter(library, "offered_bytes").value >= 32 << 20
    assert toolchain.counter(library, "allowed_schemes").value == schemes


def test_a_run_on_a_gpu_keeps_16_bit_products_sums_in_fp32(monkeypatch):
    matmul, switches = torch.backends.cuda.matmul, [f"allow_{t}_reduced_precision_reduction" for t in ("bf16", "fp16")]
    for switch in switches:
        setattr(matmul, switch, True)
    monkeypatch.setattr(Grid, "connect", lambda *arguments: None)
    monkeypatch.setattr(Kernels, "select", lambda *arguments: None)
    make_runtime(config(LLAMA, "--attention-backend unfused"), torch.device("cuda", 0), Control())
    assert [getattr(matmul, switch) for switch in switches] == [False, False]


def test_a_torch_that_cannot_add_to_fp32_in_place_gets_the_same_sums():
    with cards.card():
        assert problems(cards.gpu_backend(None, adds_in_place=False), "gemm", [(9, 64, 0)]) == []

"""The kernels that this installation can offer for a device, before any has been checked."""

import importlib
import os
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from megafp8.errors import UserError
from megafp8.kernels.arguments import Kernel
from megafp8.kernels.backends import gpu_grouped
from megafp8.kernels.backends.apex_norms import ApexNorms
from megafp8.kernels.backends.gpu_gemm import GpuGemm, scaled_mm, scaled_mm_blocks
from megafp8.kernels.checks.comparison import FP32_ERROR
from megafp8.kernels.checks.validator import Checker, python_checker
from megafp8.kernels.definitions import casts

# Partial sums, the CPU's GEMM tiles and cuBLASLt's scratch take turns in it. On Hopper some of cuBLASLt's algorithms
# want a whole 32 MiB, and our call keeps a few bytes at the end for itself.
WORKSPACE_BYTES = (32 << 20) + 1024
BLOCKS = "gemm_fp8_blocks"  # `gemm_fp8` with block scales, which is offered and checked apart.
BF16_ERROR = 2.0**-8  # Of a product that passes through BF16, TF32 or the 13-bit sums of FP8 tensor cores.
INSTRUCTION_SETS = {"avx512": "AVX-512", "avx2": "AVX2", "portable": "portable"}
NOT_BUILT = "the extension was not built; install a C++ compiler and reinstall"
NO_CUDA = "the extension was built without CUDA; put nvcc on the PATH and reinstall with pip's -v, which shows errors"


class Offer(NamedTuple):
    operation: str
    source: str
    kernel: Kernel
    error: float = FP32_ERROR  # How far it may be from the definition, relative to an output's greatest magnitude.
    may_refuse: bool = False  # It raises ValueError for a shape that it cannot take, and writes nothing.


class Backend(NamedTuple):
    device: torch.device
    offers: list[Offer]  # The preferred ones first.
    summary: str = ""
    missing: str = ""  # Why there are no native kernels, and the fix.
    workspace: Tensor | None = None
    checker: Checker = python_checker  # The validator's look-up of a call's signature.


class CpuKernels(NamedTuple):
    by_name: dict[str, Kernel]
    instruction_set: str
    bf16_gemms: bool  # True if products multiply BF16 pairs, and do not widen them first.


def find(device: torch.device, norm_backend: str) -> Backend:
    if norm_backend != "native" and device.type != "cuda":
        raise UserError(f"--norm-backend {norm_backend} needs a GPU, but the device is {device}. Drop the flag.")
    native = None
    missing = ""
    try:
        native = importlib.import_module("megafp8.kernels._native")
    except ModuleNotFoundError:
        missing = NOT_BUILT
    except ImportError as error:
        missing = f"the extension does not load ({error}); reinstall"
    if device.type == "cuda":
        return on_gpu(device, native, missing, norm_backend)
    return _on_cpu(native) if native else Backend(device, [], missing=missing)


def new_workspace(device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # The table may outlive that mode.
        return torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def has_fp8_gemm(device: torch.device) -> bool:
    """Elsewhere than on a GPU it is emulated."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)


def has_block_scales(device: torch.device) -> bool:
    """cuBLASLt takes FP32 block scales only on Hopper, and from version 12.9."""
    version = tuple(map(int, (torch.version.cuda or "0").split(".")))
    return torch.cuda.get_device_capability(device)[0] == 9 and version >= (12, 9)


def on_gpu(device: torch.device, native: ModuleType | None, missing: str, norm_backend: str) -> Backend:
    """Without the CUDA kernels, the GEMMs still run on tensor cores, through PyTorch."""
    workspace = None
    kernels: dict[str, Kernel] = {}
    if native and native.cuda:
        workspace = new_workspace(device)
        kernels = native.kernels_at(native.cuda, workspace)
    cublaslt = kernels.pop("gemm_fp8", None)
    offers = []
    if norm_backend == "apex":
        apex = ApexNorms()
        offers += [Offer(kernel.__name__, "apex", kernel) for kernel in (apex.norm_forward, apex.norm_backward)]
    offers += [Offer(operation, "native", kernel) for operation, kernel in kernels.items()]
    products = GpuGemm(device, kernels.get("dequantize", casts.dequantize))
    offers.append(Offer("gemm", "torch.mm", products.gemm, BF16_ERROR))
    if has_fp8_gemm(device):
        offers += _fp8_products(device, cublaslt, products)
    return Backend(
        device,
        offers,
        summary=f"native (CUDA, {torch.cuda.get_device_name(device)})",
        missing="" if kernels else (missing or NO_CUDA),
        workspace=workspace,
        checker=native.checker if native else python_checker,
    )


def _fp8_products(device: torch.device, cublaslt: Kernel | None, products: GpuGemm) -> list[Offer]:
    """Those with one scale and then those with block scales, the preferred ones first."""
    offers = []
    if cublaslt:
        offers.append(Offer("gemm_fp8", "cuBLASLt", cublaslt, BF16_ERROR, may_refuse=True))
    offers.append(Offer("gemm_fp8", "torch._scaled_mm", scaled_mm, BF16_ERROR))
    if has_block_scales(device):
        if cublaslt:
            offers.append(Offer(BLOCKS, "cuBLASLt", cublaslt, BF16_ERROR, may_refuse=True))
        offers.append(Offer(BLOCKS, "F.scaled_mm", scaled_mm_blocks, BF16_ERROR))
    offers.append(Offer(BLOCKS, "decoded to BF16", products.decoded, BF16_ERROR))
    return offers


def grouped_offers(device: torch.device) -> list[Offer]:
    """Only a model with experts asks for them, so that no other pays for their check or depends on it."""
    found = gpu_grouped.kernels_for(torch.cuda.get_device_capability(device)[0]) if device.type == "cuda" else []
    return [Offer(kernel.__name__, source, kernel, BF16_ERROR) for kernel, source in found]


def cpu_attention(workspace: Tensor | None) -> Kernel | None:
    """The extension's attention, for a table of CPU kernels that has this workspace."""
    if workspace is None or workspace.device.type != "cpu":
        return None
    native = importlib.import_module("megafp8.kernels._native")
    return _cpu_kernels(native, workspace).by_name["attention"]


def _cpu_kernels(native: ModuleType, workspace: Tensor) -> CpuKernels:
    addresses = native.instruction_sets()
    instruction_set = _switch("MEGAFP8_CPU", list(addresses))
    prefers_bf16 = instruction_set == "avx512" and native.has_bf16_instructions()
    bf16_gemms = _switch("MEGAFP8_CPU_GEMM", ["bf16", "fp32"] if prefers_bf16 else ["fp32", "bf16"]) == "bf16"
    by_name = native.kernels_at(addresses[instruction_set], workspace, pairs=bf16_gemms)
    return CpuKernels(by_name, instruction_set, bf16_gemms)


def _on_cpu(native: ModuleType) -> Backend:
    workspace = new_workspace(torch.device("cpu"))
    found = _cpu_kernels(native, workspace)
    offers = [Offer(name, "native", kernel) for name, kernel in found.by_name.items() if name != "attention"]
    offers.append(Offer(BLOCKS, "native", found.by_name["gemm_fp8"]))
    facts = [INSTRUCTION_SETS[found.instruction_set], _threads_text(native)]
    if found.bf16_gemms:
        facts.append("BF16 GEMMs")
    summary = f"native ({', '.join(facts)})"
    return Backend(workspace.device, offers, summary, workspace=workspace, checker=native.checker)


def _threads_text(native: ModuleType) -> str:
    if not native.threaded:
        return "no OpenMP"
    count = torch.get_num_threads()
    return "1 thread" if count == 1 else f"{count} threads"


def _switch(variable: str, choices: list[str]) -> str:
    """The value of an environment variable, which defaults to the first choice."""
    value = os.environ.get(variable) or choices[0]
    if value not in choices:
        raise UserError(f"{variable} is {value}, but this machine offers {', '.join(choices)}. Unset it.")
    return value

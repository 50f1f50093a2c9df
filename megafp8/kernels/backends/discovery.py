"""The kernels that this installation can offer for a device, before any has been checked."""

import importlib
import os
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from megafp8.errors import UserError
from megafp8.kernels.arguments import Kernel, signature
from megafp8.kernels.backends.apex_norms import ApexNorms
from megafp8.kernels.backends.gpu_gemm import GpuGemm, scaled_mm, scaled_mm_blocks
from megafp8.kernels.checks.comparison import FP32_ERROR
from megafp8.kernels.checks.validator import Signature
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
    signature: Signature = signature


def find(device: torch.device, norm_backend: str) -> Backend:
    if norm_backend != "native" and device.type != "cuda":
        raise UserError(f"--norm-backend {norm_backend} needs a GPU, but the device is {device}. Drop the flag.")
    native, missing = None, ""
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
    workspace, kernels = None, {}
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
        blocks = has_block_scales(device)
        candidates = [
            ("gemm_fp8", "cuBLASLt", cublaslt),
            ("gemm_fp8", "torch._scaled_mm", scaled_mm),
            (BLOCKS, "cuBLASLt", cublaslt if blocks else None),
            (BLOCKS, "F.scaled_mm", scaled_mm_blocks if blocks else None),
            (BLOCKS, "decoded to BF16", products.decoded),
        ]
        for operation, source, kernel in candidates:
            if kernel:
                offers.append(Offer(operation, source, kernel, BF16_ERROR, may_refuse=kernel is cublaslt))
    summary = f"native (CUDA, {torch.cuda.get_device_name(device)})"
    key = native.signature if native else signature
    return Backend(device, offers, summary, "" if kernels else missing or NO_CUDA, workspace, key)


def cpu_attention(workspace: Tensor | None) -> Kernel | None:
    """The extension's attention, for a table of CPU kernels that has this workspace."""
    if workspace is None or workspace.device.type != "cpu":
        return None
    return _cpu_kernels(importlib.import_module("megafp8.kernels._native"), workspace)[0]["attention"]


def _cpu_kernels(native: ModuleType, workspace: Tensor) -> tuple[dict[str, Kernel], str, bool]:
    """Also the instruction set, and whether products take BF16 pairs."""
    available = native.instruction_sets()
    name = _switch("MEGAFP8_CPU", list(available))
    modes = ["bf16", "fp32"] if name == "avx512" and native.has_bf16_instructions() else ["fp32", "bf16"]
    in_bf16 = _switch("MEGAFP8_CPU_GEMM", modes) == "bf16"
    return native.kernels_at(available[name], workspace, in_bf16), name, in_bf16


def _on_cpu(native: ModuleType) -> Backend:
    workspace = new_workspace(torch.device("cpu"))
    kernels, name, in_bf16 = _cpu_kernels(native, workspace)
    del kernels["attention"]
    offers = [
        Offer(operation, "native", kernel) for operation, kernel in {**kernels, BLOCKS: kernels["gemm_fp8"]}.items()
    ]
    count = torch.get_num_threads()
    threads = "no OpenMP" if not native.threaded else "1 thread" if count == 1 else f"{count} threads"
    summary = f"native ({INSTRUCTION_SETS[name]}, {threads}{', BF16 GEMMs' if in_bf16 else ''})"
    return Backend(workspace.device, offers, summary, "", workspace, native.signature)


def _switch(variable: str, choices: list[str]) -> str:
    """The value of an environment variable, which defaults to the first choice."""
    value = os.environ.get(variable) or choices[0]
    if value not in choices:
        raise UserError(f"{variable} is {value}, but this machine offers {', '.join(choices)}. Unset it.")
    return value

"""What `megafp8 doctor` finds on one rank: versions, the device, extensions, kernels and attention."""

import platform
import warnings
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

import torch

from megafp8.config import Config
from megafp8.data import indices
from megafp8.kernels import Kernels
from megafp8.kernels.attention.check import Needs
from megafp8.kernels.attention.selection import survey
from megafp8.version import VERSION

OPTIONAL = ("flash-attn", "flash-attn-3", "flash-attn-4", "apex", "tensorboard", "wandb", "pyarrow")
ATTENTION_SHAPE = """--hidden-size 256 --num-attention-heads 2 --group-query-attention --num-query-groups 1
    --micro-batch-size 2 --seq-length 256 --attention-dropout 0"""
ATTENTION_KINDS = {"causal": "", "dropout": "--attention-dropout 0.1", "documents": "--reset-attention-mask"}


class Finding(NamedTuple):
    topic: str
    text: str
    failed: bool = False  # Something gives wrong results or none. What is only absent or slow has not failed.


def examine(device: torch.device) -> list[Finding]:
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # The findings say the same.
        kernels = Kernels.select(device, "auto")
        return [*_installation(device), *_kernels(kernels), *_attention(device, kernels)]


def _installation(device: torch.device) -> Iterator[Finding]:
    versions = [f"megafp8 {VERSION}", f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    if device.type == "cuda":
        versions += [f"CUDA {torch.version.cuda}", f"cuDNN {torch.backends.cudnn.version()}"]
        if torch.distributed.is_nccl_available():
            versions.append(f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}")
    yield Finding("versions", ", ".join(versions))
    yield Finding("device", _described(device))
    found = {name: _version(name) for name in OPTIONAL}
    yield Finding("installed", ", ".join(f"{name} {version}" for name, version in found.items() if version) or "none")
    yield Finding("absent", ", ".join(name for name, version in found.items() if not version) or "none")
    yield Finding("indices", "native" if indices.native else "numpy, which is slower; reinstall with a C++ compiler")


def _described(device: torch.device) -> str:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return f"{card.name}, compute capability {card.major}.{card.minor}, {card.total_memory / 2**30:.1f} GiB"
    if torch.cuda.is_available():
        reason = "as asked"
    elif torch.version.cuda:
        reason = "torch finds no GPU or no driver"
    else:
        reason = "this torch was built without CUDA"
    return f"{platform.machine()} CPU ({reason})"


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _kernels(kernels: Kernels) -> Iterator[Finding]:
    summary = kernels.summary
    if not kernels.has_fp8_gemm:
        summary += "; this GPU has no FP8 GEMMs"
    yield Finding("kernels", summary)
    passed: dict[str, list[str]] = {}
    for operation, source, problem in kernels.checks:
        if problem:
            yield Finding("kernels", f"{operation} ({source}): {problem}", failed=True)
        else:
            passed.setdefault(source, []).append(operation)
    for source, operations in passed.items():
        yield Finding("kernels", f"{source}, as defined: {', '.join(operations)}")


def _attention(device: torch.device, kernels: Kernels) -> Iterator[Finding]:
    for kind, flags in ATTENTION_KINDS.items():
        config = Config.from_args(f"{ATTENTION_SHAPE} {flags}".split())
        verdicts = list(survey(Needs.of(config, torch.bfloat16), device, kernels))
        ready = ", then ".join(verdict.name for verdict in verdicts if verdict.attention)
        yield Finding("attention", f"{kind}: {ready or 'only blocked PyTorch, which is slow'}")
        # A library's absence or refusal is the same for every kind, so the report holds it once.
        for verdict in verdicts:
            if verdict.reason:
                yield Finding("attention", f"{verdict.name} {verdict.reason}", failed=verdict.wrong)

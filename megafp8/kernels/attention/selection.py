"""Choose the attention backend for a run."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch

from megafp8.config import Config
from megafp8.errors import UserError
from megafp8.kernels.attention.check import Needs, Trial
from megafp8.kernels.attention.cpu import CpuAttention
from megafp8.kernels.attention.definition import Attention, BlockedAttention, DryAttention
from megafp8.kernels.attention.libraries import LIBRARIES, Library, LibraryAttention
from megafp8.kernels.backends.discovery import cpu_attention
from megafp8.kernels.table import Kernels

PLAIN = ("unfused", "local")  # The values of --attention-backend that ask for the definition.
LARGEST_HEAD = 256  # Of the kernels that take only 16-bit types.


class Verdict(NamedTuple):
    """One library's: it is ready, or there is a reason why not."""

    name: str
    attention: Attention | None = None
    reason: str = ""
    wrong: bool = False  # It ran, and gave other numbers than the definition.


def select_attention(config: Config, device: torch.device, dtype: torch.dtype, kernels: Kernels) -> Attention:
    choice = config.compute.attention_backend
    definition = BlockedAttention(kernels)
    if device.type == "meta":
        return DryAttention()
    if choice in PLAIN:
        return definition
    if generation(device) is None:
        attention = _on_cpu(Needs.of(config, dtype), kernels, strict=config.compute.kernels == "native") or definition
        if choice != "auto":
            attention.name += f" (--attention-backend {choice} has no effect without a GPU)"
        return attention
    reasons = []
    for verdict in survey(Needs.of(config, dtype), device, kernels, choice):
        if verdict.attention:
            return verdict.attention
        reasons.append(f"{verdict.name} {verdict.reason}")
        if verdict.wrong:
            warnings.warn(f"{reasons[-1]}. It will not be used.", RuntimeWarning, stacklevel=2)
    if choice != "auto":
        raise UserError(f"--attention-backend {choice}: {'; '.join(reasons)}. Pass --attention-backend auto.")
    definition.name += f", which is slow, since {'; '.join(reasons)}"
    return definition


def _on_cpu(needs: Needs, kernels: Kernels, strict: bool) -> Attention | None:
    verdict = next(survey(needs, torch.device("cpu"), kernels), None)
    if verdict and verdict.wrong:
        message = f"native attention {verdict.reason}"
        if strict:
            raise UserError(f"--kernels native: {message}. Reinstall, or pass --kernels auto to run without it.")
        warnings.warn(f"{message}. It will not be used.", RuntimeWarning, stacklevel=3)
    return verdict.attention if verdict else None


def survey(needs: Needs, device: torch.device, kernels: Kernels, choice: str = "auto") -> Iterator[Verdict]:
    """Try each library that `choice` allows, the preferred ones first. A CPU has only the extension's kernel."""
    if (major := generation(device)) is None:
        if kernel := cpu_attention(kernels.workspace):
            kv_heads = min(2, needs.kv_heads)  # Few tokens and heads, since here the definition would take seconds.
            heads = kv_heads * min(2, needs.heads // needs.kv_heads)
            trial = Trial(needs._replace(batch=1, length=None, heads=heads, kv_heads=kv_heads), device)
            yield _judged("native", CpuAttention(kernel, BlockedAttention(kernels)), trial, kernels)
        return
    for library in LIBRARIES:
        if choice in ("auto", library.choice):
            if reason := obstacle(library, needs, major):
                yield Verdict(library.name, reason=reason)
            else:
                yield _tried(library, needs, device, kernels)


def generation(device: torch.device) -> int | None:
    """The major compute capability of a GPU: 8 is Ampere or Ada, and 9 is Hopper."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else None


def obstacle(library: Library, needs: Needs, major: int) -> str:
    """What is known to rule a library out, without running it."""
    obstacles = {
        f"does not run on compute capability {major}": major not in library.generations,
        "needs --bf16 or --fp16": needs.dtype == torch.float32 and not library.fp32,
        f"takes no head wider than {LARGEST_HEAD}": needs.head_size > LARGEST_HEAD and not library.fp32,
        "cannot mask documents": needs.documents and not library.masks,
        "cannot honour --window-size": needs.window is not None and not library.masks,
        "needs --attention-dropout 0": needs.dropout and not library.dropout,
        f"needs an --attention-dropout that is a multiple of 1/{library.dropout_steps}, such as 0.125": (
            not library.takes_rate(needs.dropout)
        ),
        "cannot honour --deterministic-mode": needs.deterministic and not library.deterministic,
        "needs a fixed sequence length": needs.length is None and not library.any_length,
    }
    return next((reason for reason, holds in obstacles.items() if holds), "")


def _tried(library: Library, needs: Needs, device: torch.device, kernels: Kernels) -> Verdict:
    # The check needs autograd, even for a caller that does not. PyTorch explains a refusal in a dozen warnings.
    with torch.inference_mode(False), warnings.catch_warnings(action="ignore"):
        try:
            attention = LibraryAttention(library, needs.deterministic)
            return _judged(library.name, attention, Trial(needs, device), kernels)
        except ModuleNotFoundError as error:
            own = (error.name or "").startswith("flash_attn")
            return Verdict(library.name, reason="is not installed" if own else f"needs the package {error.name}")
        except Exception as error:  # The libraries refuse by assertions, and by exceptions of their compilers' own.
            first_line = str(error).strip().partition("\n")[0].rstrip(".")
            return Verdict(library.name, reason=f"does not run here ({type(error).__name__}: {first_line})")


def _judged(name: str, attention: Attention, trial: Trial, kernels: Kernels) -> Verdict:
    if problem := trial.mismatch(attention, BlockedAttention(kernels)):
        return Verdict(name, reason=f"failed its check: {problem}", wrong=True)
    return Verdict(name, attention)

"""The kernel table: for each operation, the kernel that this run uses.

A backend offers one or more kernels for an operation, in its order of preference. At start-up every rank compares each
offer with the operation's definition, and the ranks exchange what they found. An operation gets the first offer that
passed on all of them, or else its definition, so every rank computes with the same kernels.
"""

import inspect
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from megafp8.errors import UserError
from megafp8.kernels.arguments import Arguments, Kernel, signature
from megafp8.kernels.backends import discovery
from megafp8.kernels.backends.discovery import BLOCKS, Backend, Offer
from megafp8.kernels.checks import dispatch_rules, grouped_rules, routing_rules, rules
from megafp8.kernels.checks.comparison import mismatch
from megafp8.kernels.checks.samples import SampleCalls
from megafp8.kernels.checks.validator import Checker, python_checker, validated
from megafp8.kernels.definitions import (
    adam,
    casts,
    dispatch,
    gemm,
    gradients,
    grouped,
    loss,
    pointwise,
    prologues,
    routing,
    stacked,
)
from megafp8.kernels.fp8_tensor import Fp8Tensor

Operation = TypeVar("Operation", bound=Callable[..., None])
Agree = Callable[[Any], list[Any]]  # Gathers a value from every rank.
Dtypes = tuple[torch.dtype, ...]
# Two blocks wide, with a ragged edge for every tile. Both sides are whole packs, so a GPU runs a real step's variants.
CHECKED_SHAPE = (24, 144)
RULES = [rules, grouped_rules, dispatch_rules, routing_rules]  # One has a rule of each operation's name.


class Check(NamedTuple):
    """How one kernel compared with its definition on this rank's device."""

    operation: str
    source: str
    problem: str  # Empty if they agree.


class Findings(NamedTuple):
    """What one rank tells the others about its backend."""

    missing: str  # Why it has no native kernels, if it has none.
    checks: list[Check]


class Kernels:
    """Each attribute is called exactly like its definition."""

    def __init__(self, pick: Callable[[Kernel], Kernel], summary: str, has_fp8_gemm: bool = True) -> None:
        """`pick` maps a definition to the kernel that stands for it."""
        self.summary = summary
        self.has_fp8_gemm = has_fp8_gemm  # False on a GPU without FP8 tensor cores.
        self.checks: list[Check] = []
        self.sources: dict[str, str] = {}  # Whose kernel each operation has, unless it runs on its definition.
        self.workspace: Tensor | None = None  # The only memory that the kernels keep.

        def kernel(definition: Operation) -> Operation:
            return cast(Operation, pick(definition))

        self.amax = kernel(casts.amax)
        self.quantize = kernel(casts.quantize)
        self.transpose = kernel(casts.transpose)
        self.quantize_blocks = kernel(casts.quantize_blocks)
        self.dequantize = kernel(casts.dequantize)
        self.gemm = kernel(gemm.gemm)
        self.gemm_fp8 = kernel(gemm.gemm_fp8)
        self.amax_stacked = kernel(stacked.amax_stacked)
        self.quantize_stacked = kernel(stacked.quantize_stacked)
        self.quantize_blocks_stacked = kernel(stacked.quantize_blocks_stacked)
        self.transpose_stacked = kernel(stacked.transpose_stacked)
        self.grouped_rows = kernel(grouped.grouped_rows)
        self.grouped_rows_fp8 = kernel(grouped.grouped_rows_fp8)
        self.grouped_columns = kernel(grouped.grouped_columns)
        self.grouped_columns_fp8 = kernel(grouped.grouped_columns_fp8)
        self.norm_forward = kernel(prologues.norm_forward)
        self.norm_backward = kernel(prologues.norm_backward)
        self.activation_forward = kernel(prologues.activation_forward)
        self.activation_backward = kernel(prologues.activation_backward)
        self.rope = kernel(pointwise.rope)
        self.qkv_gradient = kernel(pointwise.qkv_gradient)
        self.dropout = kernel(pointwise.dropout)
        self.column_sums = kernel(pointwise.column_sums)
        self.route = kernel(routing.route)
        self.route_backward = kernel(routing.route_backward)
        self.sinkhorn = kernel(routing.sinkhorn)
        self.sort_pairs = kernel(dispatch.sort_pairs)
        self.permute = kernel(dispatch.permute)
        self.gather_rows = kernel(dispatch.gather_rows)
        self.combine = kernel(dispatch.combine)
        self.combine_backward = kernel(dispatch.combine_backward)
        self.loss_statistics = kernel(loss.loss_statistics)
        self.loss_gradient = kernel(loss.loss_gradient)
        self.sum_squares = kernel(gradients.sum_squares)
        self.sum_shards = kernel(gradients.sum_shards)
        self.add_stochastically = kernel(gradients.add_stochastically)
        self.adam = kernel(adam.adam)

    @classmethod
    def select(
        cls,
        device: torch.device,
        mode: str,
        agree: Agree | None = None,
        norm_backend: str = "native",
        dtype: torch.dtype | None = None,
        experts: bool = True,
    ) -> "Kernels":
        """The table for `device` under `--kernels MODE`. `agree` gathers a value from every rank.

        Given the run's `dtype`, a kernel is not rejected for failing in a type that the run does not use. A dense model
        turns `experts` off. Their operations then stay on the definitions, so it neither pays for their check nor fails
        by it.
        """
        if device.type == "meta":
            table = cls.of(lambda definition: lambda *arguments: None, device, "none")
            table.workspace = None if mode == "reference" else discovery.new_workspace(device)
            return table
        if mode == "reference":
            if norm_backend != "native":
                raise UserError(f"--norm-backend {norm_backend} contradicts --kernels reference. Drop one of them.")
            return cls.of(lambda definition: definition, device, "PyTorch definitions")
        dtypes = tuple(each for each in rules.FLOATS if dtype is None or each in (dtype, torch.float32))
        backend = discovery.find(device, norm_backend)
        if not experts:
            backend = backend._replace(offers=[offer for offer in backend.offers if not _is_for_experts(offer)])
        elif torch.bfloat16 in dtypes:
            backend = backend._replace(offers=[*backend.offers, *discovery.grouped_offers(device)])
        return cls.checked(backend, strict=mode == "native", agree=agree or _alone, dtypes=dtypes)

    @classmethod
    def of(
        cls, pick: Callable[[Kernel], Kernel], device: torch.device, summary: str, checker: Checker = python_checker
    ) -> "Kernels":
        """The kernels that `pick` gives, behind the validator."""
        device = torch.empty(0, device=device).device  # With its index.

        def guarded(definition: Kernel) -> Kernel:
            name = definition.__name__
            rule = next(getattr(module, name) for module in RULES if hasattr(module, name))
            return validated(pick(definition), rule, definition, device, checker)

        return cls(guarded, summary, discovery.has_fp8_gemm(device))

    @classmethod
    def checked(cls, backend: Backend, strict: bool, agree: Agree, dtypes: Dtypes = rules.FLOATS) -> "Kernels":
        """For each operation, the first offer that matches its definition on every rank, or else the definition."""
        checks = [check(offer, backend.device, dtypes) for offer in backend.offers]
        by_rank: list[Findings] = agree(Findings(backend.missing, checks))
        missing = next((findings.missing for findings in by_rank if findings.missing), "")
        passing, failures = _sift(backend.offers, by_rank)
        _report(missing, list(failures.values()), strict)

        sources = {operation: offers[0].source for operation, offers in passing.items()}
        kernels = {operation: _first_that_accepts(offers, strict) for operation, offers in passing.items()}
        summary = _summary(backend, missing, sources, failed=list(failures))
        table = cls.of(lambda definition: _kernel_for(definition, kernels), backend.device, summary, backend.checker)
        table.checks = checks
        table.sources = sources
        table.workspace = backend.workspace
        return table

    def wrapped(self, wrap: Callable[[str, Kernel], Kernel]) -> "Kernels":
        """A copy whose every kernel is `wrap(name, kernel)`, for counting or tracing."""

        def pick(definition: Kernel) -> Kernel:
            name = definition.__name__
            return wrap(name, getattr(self, name))

        table = Kernels(pick, self.summary, self.has_fp8_gemm)
        table.checks = self.checks
        table.sources = self.sources
        table.workspace = self.workspace
        return table


DEFINITIONS = Kernels(lambda definition: definition, "PyTorch definitions, without the validator")


def definition_of(operation: str) -> Kernel:
    return getattr(DEFINITIONS, "gemm_fp8" if operation == BLOCKS else operation)


@torch.no_grad()
def check(offer: Offer, device: torch.device, dtypes: Dtypes = rules.FLOATS) -> Check:
    """Hold a kernel to its definition in each of these types."""
    definition = definition_of(offer.operation)
    problem = ""
    try:
        for call in _sample_calls(offer.operation, dtypes):
            problem = mismatch(offer.kernel, definition, call, device, offer.error)
            if problem:
                break
    except (RuntimeError, TypeError, ValueError) as error:  # How PyTorch and the extension refuse a call.
        problem = f"{type(error).__name__}: {error}".splitlines()[0]
    return Check(offer.operation, offer.source, problem)


def _sample_calls(operation: str, dtypes: Dtypes) -> Iterator[Arguments]:
    for dtype in dtypes:
        samples = SampleCalls(dtype, *CHECKED_SHAPE)
        yield from getattr(samples, operation)()


def _is_for_experts(offer: Offer) -> bool:
    return inspect.getmodule(definition_of(offer.operation)) in (routing, dispatch, stacked)


def _alone(value: Any) -> list[Any]:
    return [value]


def _sift(offers: list[Offer], by_rank: list[Findings]) -> tuple[dict[str, list[Offer]], dict[str, str]]:
    """By operation: the offers that passed on every rank, and the first failure of one preferred to them.

    A failure further down the list is not reported, since the run does not lose its best kernel by it.
    """
    passing: dict[str, list[Offer]] = {}
    failures: dict[str, str] = {}
    for offer in offers:
        operation = offer.operation
        passed = Check(operation, offer.source, problem="")
        if all(passed in findings.checks for findings in by_rank):
            passing.setdefault(operation, []).append(offer)
        if operation in passing:
            continue
        for rank, findings in enumerate(by_rank):
            for found in findings.checks:
                if found.operation == operation and found.source == offer.source and found.problem:
                    failures.setdefault(operation, f"{operation} ({offer.source}) on rank {rank}: {found.problem}")
    return passing, failures


def _summary(backend: Backend, missing: str, sources: dict[str, str], failed: list[str]) -> str:
    parts = [f"PyTorch definitions: {missing}" if missing else backend.summary]
    parts += [f"{operation}: {source}" for operation, source in sources.items() if source != "native"]
    if failed:
        parts.append(f"failed their check: {', '.join(failed)}")
    return "; ".join(parts)


def _report(missing: str, failures: list[str], strict: bool) -> None:
    if missing and strict:
        raise UserError(f"--kernels native: {missing}. Or pass --kernels auto, which runs without it.")
    if failures:
        message = f"kernels do not match their definitions: {'; '.join(failures)}"
        if strict:
            raise UserError(f"--kernels native: {message}. Reinstall, or pass --kernels auto to run without them.")
        warnings.warn(f"{message}. Every rank will use slower ones instead.", RuntimeWarning, stacklevel=4)


def _first_that_accepts(offers: list[Offer], strict: bool) -> Kernel:
    """cuBLASLt plans each shape when it first meets it, and may find no algorithm. That shape goes to the last."""
    first = offers[0]
    if not first.may_refuse or len(offers) == 1:
        return first.kernel
    spare = offers[-1]
    refused: set[Hashable] = set()

    def kernel(*arguments: Any) -> None:
        if refused and signature(arguments) in refused:
            return spare.kernel(*arguments)
        try:
            return first.kernel(*arguments)
        except ValueError as error:
            a, b = arguments[:2]
            message = f"{error}: {list(a.shape)} x {list(b.shape)}"
        if strict:
            raise UserError(f"--kernels native: {message}. Pass --kernels auto, which gives it to {spare.source}.")
        warnings.warn(f"{message}. It goes to {spare.source} instead.", RuntimeWarning, stacklevel=2)
        refused.add(signature(arguments))
        return spare.kernel(*arguments)

    return kernel


def _kernel_for(definition: Kernel, kernels: dict[str, Kernel]) -> Kernel:
    """`gemm_fp8` may have one kernel for a single scale and another for block scales. Its operands then decide."""
    kernel = kernels.get(definition.__name__, definition)
    for_blocks = kernels.get(BLOCKS, definition)
    if definition is not gemm.gemm_fp8 or kernel == for_blocks:
        return kernel

    def by_scales(a: Fp8Tensor, *rest: Any) -> None:
        chosen = for_blocks if a.block_rows else kernel
        chosen(a, *rest)

    return by_scales

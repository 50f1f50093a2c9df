"""The kernel table: for each operation, the kernel that this run uses."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from megafp8.errors import UserError
from megafp8.kernels.arguments import Kernel, signature
from megafp8.kernels.backends import discovery
from megafp8.kernels.backends.discovery import BLOCKS, Backend, Offer
from megafp8.kernels.checks import rules
from megafp8.kernels.checks.comparison import mismatch
from megafp8.kernels.checks.samples import Samples
from megafp8.kernels.checks.validator import Signature, validated
from megafp8.kernels.definitions import adam, casts, gemm, gradients, loss, pointwise, prologues
from megafp8.kernels.fp8_tensor import Fp8Tensor

Operation = TypeVar("Operation", bound=Callable[..., None])
Agree = Callable[[Any], list[Any]]  # Gathers a value from every rank.
Dtypes = tuple[torch.dtype, ...]
# Two blocks wide, with a ragged edge for every tile. Both sides are whole packs, so a GPU runs a real step's variants.
CHECKED_SHAPE = (24, 144)


class Check(NamedTuple):
    """How one kernel compared with its definition on this rank's device."""

    operation: str
    source: str
    problem: str  # Empty if they agree.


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
        self.norm_forward = kernel(prologues.norm_forward)
        self.norm_backward = kernel(prologues.norm_backward)
        self.activation_forward = kernel(prologues.activation_forward)
        self.activation_backward = kernel(prologues.activation_backward)
        self.rope = kernel(pointwise.rope)
        self.qkv_gradient = kernel(pointwise.qkv_gradient)
        self.dropout = kernel(pointwise.dropout)
        self.column_sums = kernel(pointwise.column_sums)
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
    ) -> "Kernels":
        """The table for `device` under `--kernels MODE`. `agree` gathers a value from every rank.

        Given the run's `dtype`, a kernel is not rejected for failing in a type that the run does not use.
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
        return cls.checked(backend, mode == "native", agree or (lambda value: [value]), dtypes)

    @classmethod
    def of(
        cls, pick: Callable[[Kernel], Kernel], device: torch.device, summary: str, key: Signature = signature
    ) -> "Kernels":
        """The kernels that `pick` gives, behind the validator."""
        device = torch.empty(0, device=device).device  # With its index.
        return cls(
            lambda definition: validated(
                pick(definition), getattr(rules, definition.__name__), definition, device, key
            ),
            summary,
            discovery.has_fp8_gemm(device),
        )

    @classmethod
    def checked(cls, backend: Backend, strict: bool, agree: Agree, dtypes: Dtypes = rules.FLOATS) -> "Kernels":
        """For each operation, the first offer that matches its definition on every rank, or else the definition."""
        checks = [check(offer, backend.device, dtypes) for offer in backend.offers]
        reports = agree((backend.missing, checks))
        missing = next((reason for reason, _ in reports if reason), "")
        passing: dict[str, list[Offer]] = {}
        failures: dict[str, str] = {}
        for offer in backend.offers:
            name, passed = offer.operation, Check(offer.operation, offer.source, "")
            if all(passed in found for _, found in reports):
                passing.setdefault(name, []).append(offer)
            for rank, (_, found) in enumerate(reports):
                for problem in (c.problem for c in found if c[:2] == passed[:2] and c.problem and name not in passing):
                    failures.setdefault(name, f"{name} ({offer.source}) on rank {rank}: {problem}")
        chosen = {name: offers[0] for name, offers in passing.items()}
        _report(missing, list(failures.values()), strict)
        summary = f"PyTorch definitions: {missing}" if missing else backend.summary
        summary += "".join(f"; {name}: {o.source}" for name, o in chosen.items() if o.source != "native")
        summary += f"; failed their check: {', '.join(failures)}" if failures else ""
        kernels = {name: _first_that_accepts(offers, strict) for name, offers in passing.items()}
        table = cls.of(lambda definition: _kernel_for(definition, kernels), backend.device, summary, backend.signature)
        table.checks, table.workspace = checks, backend.workspace
        table.sources = {name: offer.source for name, offer in chosen.items()}
        return table

    def wrapped(self, wrap: Callable[[str, Kernel], Kernel]) -> "Kernels":
        """A copy whose every kernel is `wrap(name, kernel)`, for counting or tracing."""
        table = Kernels(lambda d: wrap(d.__name__, getattr(self, d.__name__)), self.summary, self.has_fp8_gemm)
        table.checks, table.sources, table.workspace = self.checks, self.sources, self.workspace
        return table


DEFINITIONS = Kernels(lambda definition: definition, "PyTorch definitions, without the validator")


def definition_of(operation: str) -> Kernel:
    return getattr(DEFINITIONS, "gemm_fp8" if operation == BLOCKS else operation)


@torch.no_grad()
def check(offer: Offer, device: torch.device, dtypes: Dtypes = rules.FLOATS) -> Check:
    """Hold a kernel to its definition in each of these types."""
    definition = definition_of(offer.operation)
    calls = (call for dtype in dtypes for call in getattr(Samples(dtype, *CHECKED_SHAPE), offer.operation)())
    try:
        problem = next(
            filter(None, (mismatch(offer.kernel, definition, call, device, offer.error) for call in calls)), ""
        )
    except (RuntimeError, TypeError, ValueError) as error:  # How PyTorch and the extension refuse a call.
        problem = f"{type(error).__name__}: {error}".splitlines()[0]
    return Check(offer.operation, offer.source, problem)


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
            message = f"{error}: {' x '.join(str(list(x.shape)) for x in arguments[:2])}"
        if strict:
            raise UserError(f"--kernels native: {message}. Pass --kernels auto, which gives it to {spare.source}.")
        warnings.warn(f"{message}. It goes to {spare.source} instead.", RuntimeWarning, stacklevel=2)
        refused.add(signature(arguments))
        return spare.kernel(*arguments)

    return kernel


def _kernel_for(definition: Kernel, kernels: dict[str, Kernel]) -> Kernel:
    kernel, blocks = (kernels.get(name, definition) for name in (definition.__name__, BLOCKS))
    if definition is not gemm.gemm_fp8 or kernel == blocks:
        return kernel

    def by_scales(a: Fp8Tensor, *rest: Any) -> None:
        (blocks if a.block_rows else kernel)(a, *rest)

    return by_scales

"""The backends under test, by name, and the calls that each of their operations is held to."""

import functools
import os
from unittest.mock import patch

import pytest
import torch

from megafp8.kernels import GROUP, Kernels, _native
from megafp8.kernels.arguments import tensors_in
from megafp8.kernels.backends import discovery
from megafp8.kernels.backends.discovery import BLOCKS, Backend
from megafp8.kernels.checks.comparison import copied, mismatch
from megafp8.kernels.checks.rules import FLOATS
from megafp8.kernels.checks.samples import SampleCalls
from megafp8.kernels.definitions.grouped import GROUPED
from megafp8.kernels.table import DEFINITIONS, definition_of
from tests.kernels import cards

CPU = cards.CPU
NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
ON_CPU = list(_native.instruction_sets())
ON_GPU = pytest.param("cuda", marks=NEEDS_GPU)
# Every backend has these. The grouped products are only Hopper's: see backends/test_gpu_grouped.py.
OPERATIONS = [*(name for name, value in vars(DEFINITIONS).items() if callable(value) and name not in GROUPED), BLOCKS]
GEMMS = ["gemm", "gemm_fp8", BLOCKS]
# Rows, columns, and the margin that misaligns them: one column, one row, ragged tiles, and several tiles of packs.
SHAPES = [(7, 1, 0), (1, 7, 1), (9, 64, 0), (37, 130, 3), (136, 264, 8)]
# Rows wider than a block's registers hold, and more rows than a wave of blocks takes at once.
ROW_SHAPES = [(2, 16392, 0), (3, 4099, 1), (300, 24, 0)]


def backend_named(name, gemm_mode=""):
    if name == "reference":
        return Backend(CPU, [])
    if name == "cuda":
        return discovery.find(torch.device("cuda", torch.cuda.current_device()), "native")
    if name.startswith("simulated"):
        with cards.card():
            return cards.gpu_backend(cards.extension(reverse=name.endswith("reversed")))
    with patch.dict(os.environ, MEGAFP8_CPU=name, MEGAFP8_CPU_GEMM=gemm_mode):
        return discovery.find(CPU, "native")


def table_of(backend):
    """The preferred kernels behind the validator, with no check that could swap one for its definition."""
    first = {offer.operation: offer.kernel for offer in reversed(backend.offers)}
    return Kernels.of(lambda definition: first.get(definition.__name__, definition), backend.device, "")


def from_cpu(table, device):
    """The same table, for tensors on the CPU."""

    def wrap(name, kernel):
        def run(*arguments):
            there = copied(arguments, device)
            kernel(*there)
            for x, result in zip(tensors_in(arguments), tensors_in(there), strict=True):
                x.copy_(result)

        return run

    return table if device == CPU else table.wrapped(wrap)


def same_bytes(ours, theirs):
    def raw(x):
        return x.cpu().clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)

    return all(torch.equal(raw(a), raw(b)) for a, b in zip(tensors_in(ours), tensors_in(theirs), strict=True))


def problems(backend, operation, shapes=None):
    """Every way in which the backend's kernels for `operation` differ from its definition."""
    offers = [offer for offer in backend.offers if offer.operation == operation]
    assert offers, f"nothing is offered for {operation}. {backend.missing}"
    if not shapes:
        by_rows = operation.startswith(("norm", "loss", "column", "combine"))
        shapes = SHAPES + ROW_SHAPES if by_rows else SHAPES
    found = []
    for shape in shapes:
        for dtype in FLOATS:
            for index, call in enumerate(getattr(SampleCalls(dtype, *shape), operation)()):
                for offer in offers:
                    if backend.workspace is not None:
                        backend.workspace[: 1 << 20] = 0xFF  # NaN, for a kernel that reads what it has not written.
                    if problem := mismatch(offer.kernel, definition_of(operation), call, backend.device, offer.error):
                        found.append(f"{operation} ({offer.source}), {dtype} {shape}, call {index}: {problem}")
    return found


def hostile_groups(seed, octaves=120):
    """FP32 `[groups, 128]`: each kind of group that breaks codecs, at sizes within `octaves` of 1."""
    generator = torch.Generator().manual_seed(seed)
    normal = functools.partial(torch.randn, 8, GROUP, generator=generator)
    uniform = functools.partial(torch.rand, 8, GROUP, generator=generator)
    size = ((2 * uniform()[:, :1] - 1) * octaves).exp2()
    sparse, one = uniform() < 0.1, torch.arange(GROUP) == uniform().argmax(dim=1, keepdim=True)
    kinds = [
        normal() * 0,
        normal() * size,
        normal().sign() * size,  # Constant.
        (1 + normal() * 1e-7) * size,  # Constant but for the last bits.
        normal() * size * sparse,
        normal() * size * one,
        normal() * size.clamp(max=1) * (1 + 1e9 * one),
        normal().sign() * ((2 * uniform() - 1) * octaves).exp2(),
        normal() * 2.0 ** (-1.1 * octaves),  # By default, subnormal.
        *(normal().masked_fill(one, poison)[:2] for poison in (torch.inf, -torch.inf, torch.nan)),
    ]
    return torch.cat(kinds)

"""Calls that a GPU would refuse or get wrong are refused on every device, before a kernel sees them."""

import pytest
import torch

from megafp8.kernels import E4M3, E5M2, GROUP, Fp8Tensor, Kernels, Sink, _native
from megafp8.kernels.arguments import map_tensors, tensors_in
from megafp8.kernels.checks import rules, validator
from megafp8.kernels.checks.samples import SampleCalls
from megafp8.kernels.definitions import pointwise
from tests.kernels.harness import CPU, OPERATIONS

META = torch.device("meta")
CHECKERS = pytest.mark.parametrize("checker", [validator.python_checker, _native.checker], ids=["python", "native"])


def idle(device=CPU, checker=validator.python_checker):
    """The validator alone."""
    return Kernels.of(lambda definition: lambda *arguments: None, device, "", checker)


def fp8(rows, columns, format=E4M3, block_rows=0):
    if block_rows:
        return Fp8Tensor.empty(rows, columns, block_rows, CPU)
    return Fp8Tensor(torch.empty(rows, columns, dtype=format), torch.empty(1))


def product(**changes):
    call = {"a": fp8(32, 256), "b": fp8(48, 256), "out": torch.empty(32, 48), "bias": None}
    return (call | {"accumulate": False, "fast": False} | changes).values()


BLOCKED = {"a": fp8(32, 256, block_rows=1), "b": fp8(48, 256, block_rows=GROUP)}
SHIFTED = torch.empty(32 * 256 + 8, dtype=E4M3)[8:].view(32, 256)
AGAINST_HOPPERS_RULES = {
    "both be E5M2": product(a=fp8(32, 256, E5M2), b=fp8(48, 256, E5M2)),
    "`a` must be contiguous, with.*multiples of 16": product(a=fp8(17, 256), out=torch.empty(17, 48)),
    r"multiples of 16.*\[32, 24\]": product(a=fp8(32, 24), b=fp8(48, 24)),
    "`a`.*its address": product(a=Fp8Tensor(SHIFTED, torch.empty(1))),
    "`b` must be contiguous": product(b=Fp8Tensor(fp8(256, 48).data.t(), torch.empty(1))),
    "takes no bias": product(bias=torch.empty(48)),
    "or both blocks": product(a=BLOCKED["a"]),
    "at most one has blocks of 128": product(a=fp8(32, 256, block_rows=GROUP), b=BLOCKED["b"]),
    "rule out `fast`": product(**BLOCKED, fast=True),
    "`a` needs `Fp8Tensor.empty`": product(a=BLOCKED["a"]._replace(scales=torch.empty(32, 2)), b=BLOCKED["b"]),
}


@pytest.mark.parametrize("message", AGAINST_HOPPERS_RULES)
def test_a_product_against_hoppers_rules_is_refused_on_the_cpu_too(message):
    kernels = idle()
    kernels.gemm_fp8(*product())
    kernels.gemm_fp8(*product(**BLOCKED))
    with pytest.raises(ValueError, match=f"gemm_fp8: .*{message}"):
        kernels.gemm_fp8(*AGAINST_HOPPERS_RULES[message])


def spoiled(call, index, change):
    places = iter(range(1000))
    return map_tensors(lambda x: change(x) if next(places) == index else x, call)


def has_free_size(operation, call, index):
    """Whether the call is as right if that tensor loses a column."""
    if operation == "route":  # Only a bias or counts say how many experts there are.
        return index == 0 and call[1] is None and call[-2] is None
    if operation == "sort_pairs":  # Runs without padding may leave rows over.
        return index == 4 and not call[1]
    if operation == "combine":  # Only weights say how many choices there are.
        return index == 1 and call[2] is None
    return operation == "amax_stacked" or (index == 0 and operation.startswith(("amax", "sum_squares", "loss")))


@CHECKERS
@pytest.mark.parametrize("operation", OPERATIONS)
def test_no_tensor_of_any_call_may_be_short_or_of_a_strange_type(operation, checker):
    """The right call goes first, so a wrong one must also not be mistaken for it."""
    kernel = getattr(idle(checker=checker), operation.replace("fp8_blocks", "fp8"))
    for call in getattr(SampleCalls(torch.bfloat16, 32, 256), operation)():
        kernel(*call)
        for index, _ in enumerate(tensors_in(call)):
            changes = [lambda x: torch.zeros(x.shape, dtype=torch.int8), lambda x: x[None, None]]
            for change in changes if has_free_size(operation, call, index) else [*changes, lambda x: x[..., :-1]]:
                with pytest.raises(ValueError, match=operation[:4]):
                    kernel(*spoiled(call, index, change))


@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_tensor_must_be_on_the_tables_device(operation):
    kernel = getattr(idle(META), operation.replace("fp8_blocks", "fp8"))
    call = next(getattr(SampleCalls(torch.bfloat16, 32, 256), operation)())
    call = map_tensors(lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=META), call)
    kernel(*call)
    for index, _ in enumerate(tensors_in(call)):
        with pytest.raises(ValueError, match="is on cpu, not on meta"):
            kernel(*spoiled(call, index, lambda x: torch.empty_like(x, device=CPU)))


def test_the_validator_reads_no_value(monkeypatch):
    """On a GPU that would wait for the stream."""
    for method in "__repr__", "__format__", "__bool__", "item", "tolist":
        monkeypatch.setattr(torch.Tensor, method, lambda *_, name=method: pytest.fail(f"{name} was called"))
    idle().gemm_fp8(*product(**BLOCKED))


def test_an_output_may_not_overlap_itself():
    with pytest.raises(ValueError, match="`x` must not overlap itself"):
        idle().rope(torch.empty(1, 8).expand(4, 8), torch.empty(2, 8), 8, False)


@CHECKERS
def test_rules_run_once_for_a_signature_whatever_its_random_key(checker, monkeypatch):
    examined = []
    monkeypatch.setattr(validator, "MAX_SIGNATURES", 2)

    def rule(call, x, *rest):
        examined.append(len(x))
        rules.dropout(call, x, *rest)

    kernel = validator.validated(lambda *arguments: None, rule, pointwise.dropout, CPU, checker)
    for random_key, rows in enumerate([4, 4, 5, 4, 5, 6, 4]):
        x = torch.empty(rows, 8)
        kernel(x, None, None, 0.1, random_key, torch.arange(rows), x)
    assert examined == [4, 5, 6, 4]  # The third signature empties the cache.


def test_swiglu_casts_no_group_that_spans_its_gate_and_up_halves():
    x = torch.empty(4, 2 * 136)
    idle().activation_forward(x, "gelu", Sink(), fp8(4, 2 * 136, block_rows=1))
    with pytest.raises(ValueError, match="each half must be whole groups"):
        idle().activation_forward(x, "swiglu", Sink(), fp8(4, 2 * 136, block_rows=1))

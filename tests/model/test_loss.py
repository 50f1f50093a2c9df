"""The chunked projection-and-loss against dense float64 cross entropy."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from megafp8.kernels.attention.definition import Mask
from megafp8.model import Inputs
from megafp8.parallel import Totals
from tests import engines
from tests.ranks import run_ranks
from tests.runs import LLAMA, relative_error

Z_LOSS = "--z-loss-coeff 0.05"  # Large enough that its gradient is of the language loss's size.


def head_errors(tokens, vocabulary, chunk, flags="", magnify=1.0):
    """The relative errors of the losses, the hidden gradient and the weight gradient, under uneven token weights."""
    run = engines.build(LLAMA, "--mock-data --hidden-size 16 --vocab-size", vocabulary, flags)
    head, grid, dtype = run.engine.model.stages[0].head, run.engine.grid, run.engine.runtime.dtype
    random = torch.Generator().manual_seed(0)
    hidden, matrix = (torch.randn(rows, 16, generator=random).to(dtype) for rows in (tokens, vocabulary))
    hidden, labels = hidden * magnify / 4, torch.randint(vocabulary, (tokens,), generator=random)
    weights = torch.rand(tokens, generator=random).index_fill_(0, torch.tensor(0), 0)
    engines.set_weights(run, engines.masters(run) | {"output.weight": matrix})

    head.chunk_tokens, totals, hidden_grad = (
        chunk,
        Totals(run.engine.loss_names, hidden.device),
        torch.empty_like(hidden),
    )
    head.weight.begin_step(1, None)
    head.cross_entropy(
        hidden, Inputs(1, labels, labels, labels, Mask(), labels, weights, 0.25, totals=totals), hidden_grad
    )
    found = totals.read(grid.tp, {})
    grid.tp.all_reduce(hidden_grad).wait()

    hidden, matrix = hidden.double().requires_grad_(), matrix.double().requires_grad_()
    logits = hidden @ matrix.T
    losses = {"lm_loss": (F.cross_entropy(logits, labels, reduction="none") * weights).sum()}
    if coefficient := run.config.optimizer.z_loss_coeff:
        losses["output_z_loss"] = (coefficient * logits.logsumexp(dim=1).square() * weights).sum()
    (0.25 * sum(losses.values())).backward()
    assert found.keys() == losses.keys()
    box = head.weight.pieces[0].box
    assert not head.weight.grad[box.size[0] :].any(), "padding rows have a gradient"
    pairs = (
        *((torch.tensor(found[name], dtype=torch.float64), loss.detach()) for name, loss in losses.items()),
        (hidden_grad, hidden.grad),
        (head.weight.grad[: box.size[0]], matrix.grad[box.slices()]),
    )
    return [relative_error(*pair) for pair in pairs]


@pytest.mark.parametrize("kernels", ["auto", "reference", f"auto {Z_LOSS}"])
@pytest.mark.parametrize(("tokens", "vocabulary", "chunk"), [(8, 15, 3), (100, 1001, 32), (64, 128, 4096)])
def test_value_and_gradients_match_float64(tokens, vocabulary, chunk, kernels):
    assert max(head_errors(tokens, vocabulary, chunk, f"--kernels {kernels}")) < 1e-6


def both_magnitudes(flags):
    return [max(head_errors(24, 9, 5, f"{flags} {z}", magnify)) for magnify in (1.0, 1000.0) for z in ("", Z_LOSS)]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_a_split_vocabulary_matches_on_every_rank_even_with_huge_logits(ranks):
    for errors in run_ranks(ranks, both_magnitudes, f"--tensor-model-parallel-size {ranks}"):
        assert max(errors) < 1e-6


@pytest.mark.slow
def test_bf16_error_does_not_grow_with_the_number_of_chunks():
    """Logits and their gradient are each rounded once, by up to 2^-8. A BF16 sum of 1,024 chunks is off by 2%."""
    whole, single = head_errors(1024, 64, 1024, "--bf16"), head_errors(1024, 64, 1, "--bf16")
    assert max(whole) < 2**-8 and max(single) < 2**-8
    assert single[2] < 1.5 * whole[2]


def test_a_z_loss_makes_no_copy_of_a_chunk_even_inside_an_operation():
    def largest_allocation(flags):
        run = engines.build(LLAMA, "--mock-data --vocab-size 8192 --seq-length 128 --kernels native --bf16", flags)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            engines.step(run, apply=False)
        return max(event.self_cpu_memory_usage for event in profile.events())

    assert largest_allocation(Z_LOSS) == largest_allocation("") == 2 * 128 * 8192 * 2


class Outputs(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor) and function.__name__.split(".")[0].endswith(("empty", "zeros", "_to_copy")):
            self.seen.add((out.dtype, out.numel()))
        return out


@pytest.mark.parametrize("precision", ["--bf16", "--bf16 --fp8-format hybrid", f"--bf16 {Z_LOSS}"])
def test_logits_never_exist_whole_or_in_fp32(precision):
    run = engines.build(LLAMA, "--mock-data --vocab-size 8192 --seq-length 128 --kernels native", precision)
    run.engine.model.stages[0].head.chunk_tokens = 64
    with Outputs() as outputs:
        engines.step(run, apply=False)
    assert {(dtype, count) for dtype, count in outputs.seen if count >= 64 * 8192} == {(torch.bfloat16, 64 * 8192)}

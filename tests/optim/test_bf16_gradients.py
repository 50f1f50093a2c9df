"""How much BF16 gradient buffers lose, over ranks and over microbatches."""

import itertools

import pytest
import torch

from tests import engines
from tests.ranks import run_ranks
from tests.runs import LLAMA, layout, relative_error

BF16 = f"{LLAMA} --bf16 --micro-batch-size 1"


def matrix_of(run):
    return next(parameter for parameter in run.engine.model.parameters if parameter.kind == "matrix")


def sums_in_every_order(*flags):
    run = engines.build(BF16, "--mock-data --grad-reduce-in-bf16", *flags)
    optimizer, sums = run.engine.optimizer, set()
    for values in sorted(set(itertools.permutations([256, 1, 1, 1]))):
        optimizer.begin_step(1, 1)
        for parameter in run.engine.model.parameters:
            parameter.grad.fill_(values[run.engine.grid.dp.rank])
            parameter.grad_ready()
        optimizer.finish_gradients(torch.zeros(1, dtype=torch.float64))
        for segment in optimizer.segments(whole=True, longest=1 << 20):
            sums |= {(segment.parameter.kind, value) for value in segment.grads.unique().tolist() if value}
    return sums


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True])
def test_ranks_are_summed_in_fp32_and_rounded_once(sharded):
    """BF16 has 256, 258 and 260. A ring that starts at 256 never leaves it."""
    sums = set().union(*run_ranks(4, sums_in_every_order, layout(sharded=sharded)))
    assert sums == {("matrix", 260), ("words", 259), ("vector", 259)}


@pytest.mark.parametrize(("flags", "spread"), [("", 0), ("--grad-reduce-in-bf16", 0.01)])
def test_512_ones_add_up_to_512(flags, spread):
    """Rounded to nearest, a BF16 sum of ones stops at 256."""
    run = engines.build(BF16, "--mock-data", flags)
    matrix = matrix_of(run)
    run.engine.optimizer.begin_step(512, 1)
    for _ in range(512):
        matrix.add_product(lambda out, adds: out.add_(1) if adds else out.fill_(1), run.engine.runtime.kernels)
        matrix.grad_ready()
    assert matrix.grad.double().mean().item() == pytest.approx(512, rel=spread, abs=0)


@pytest.mark.slow
@pytest.mark.parametrize(("microbatches", "bound"), [(8, 0.006), (128, 0.02), (512, 0.04)])
def test_accumulation_error_stays_within_its_bound(microbatches, bound, corpus):
    flags = BF16, corpus, "--num-layers 1 --global-batch-size", microbatches
    runs = engines.build(*flags, "--grad-reduce-in-bf16"), engines.build(*flags)
    narrow, exact = (engines.gradients(run, engines.step(run, apply=False)) for run in runs)
    blocks = {name: tensor for name, tensor in exact.items() if name.startswith("layers") and tensor.dim() == 2}
    assert 0 < relative_error(narrow, blocks) < bound
    assert all(torch.equal(narrow[name], exact[name]) for name in exact.keys() - blocks.keys())

"""Sorting, permuting and combining, against loops and autograd."""

import pytest
import torch

from megafp8.kernels import Sink

TOKENS, K, EXPERTS, WIDTH = 11, 3, 6, 8


def choices():
    """Expert 4 is idle, and some pairs are dropped."""
    chosen = torch.randint(-1, EXPERTS, (TOKENS, K), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    return chosen.where(chosen != 4, 1)


def sort(kernels, chosen, alignment, rows):
    tables = [torch.empty(shape, dtype=torch.int32) for shape in (EXPERTS, EXPERTS, chosen.shape, rows)]
    kernels.sort_pairs(chosen, alignment, *tables)
    return tables


@pytest.mark.parametrize("alignment", [0, 1, 4])
def test_each_expert_gets_a_padded_run_of_its_pairs_in_order(kernels, alignment):
    flat, rows = choices().flatten().tolist(), 64
    counts, ends, places, pairs = sort(kernels, choices(), alignment, rows)
    wanted, wanted_ends = [], []
    for expert in range(EXPERTS):
        run = [pair for pair, choice in enumerate(flat) if choice == expert]
        assert counts[expert] == len(run)
        while alignment and (not run or len(run) % alignment):
            run.append(-1)
        wanted += run
        wanted_ends.append(len(wanted))
    assert pairs.tolist() == wanted + [-1] * (rows - len(wanted))
    assert ends.tolist() == [*wanted_ends[:-1], rows if alignment else wanted_ends[-1]]
    assert places.flatten().tolist() == [wanted.index(pair) if pair in wanted else -1 for pair in range(len(flat))]


def test_the_combination_and_its_gradients_match_autograd(kernels):
    _, _, places, pairs = sort(kernels, choices(), alignment=4, rows=64)
    generator = torch.Generator().manual_seed(1)
    x, weights, base, grad = (
        torch.randn(shape, generator=generator) for shape in ((64, WIDTH), (TOKENS, K), *[(TOKENS, WIDTH)] * 2)
    )
    exact_x, exact_weights = x.double().requires_grad_(), weights.double().requires_grad_()
    exact = base + (exact_x[places] * (exact_weights * (places >= 0)).unsqueeze(2)).sum(dim=1)
    exact.backward(grad.double())

    out, x_grad, weights_grad = torch.empty_like(base), torch.empty_like(x), torch.empty_like(weights)
    kernels.combine(x, places, weights, base, out)
    kernels.permute(grad, pairs, K, weights.flatten(), Sink(out=x_grad))
    kernels.combine_backward(grad, x, places, weights_grad)
    for found, wanted in (out, exact), (x_grad, exact_x.grad), (weights_grad, exact_weights.grad):
        torch.testing.assert_close(found, wanted.float())


def test_rows_gathered_by_both_tables_come_back(kernels):
    chosen = choices()
    _, _, places, pairs = sort(kernels, chosen, alignment=4, rows=64)
    x = torch.randn(TOKENS * K, WIDTH, generator=torch.Generator().manual_seed(2)).to(torch.float8_e4m3fn)
    grouped, back = x.new_empty(64, WIDTH), torch.empty_like(x)
    kernels.gather_rows(x, pairs, grouped)
    kernels.gather_rows(grouped, places.flatten(), back)
    assert torch.equal(back.float(), x.float() * (chosen.view(-1, 1) >= 0))
    assert not grouped.float()[pairs < 0].any()

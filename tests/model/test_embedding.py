"""Under TP a rank also goes through the tokens that other ranks hold, and they must leave no mark."""

from types import SimpleNamespace

import pytest
import torch

from megafp8.model import Runtime
from megafp8.model.embedding import Embedding
from megafp8.parallel import Grid
from tests.runs import LLAMA, config, layout

VOCABULARY, WIDTH, TOKENS = 1001, 256, 4096


def embedding(tp, rank, device):
    settings = config(LLAMA, layout(tp=tp), "--hidden-size", WIDTH).replace(world_size=tp, vocabulary=VOCABULARY)
    grid = Grid.build(settings.parallel, kv_heads=4, rank=rank)
    return Embedding(settings, Runtime(torch.device(device), torch.float32, kernels=None, attention=None, grid=grid))


def gradient_bits(table, tokens, grad):
    """Of the rows that are no padding. The sum starts from minus zero, the one number that adding zero changes."""
    words = table.words
    words.grad = torch.empty(words.shape, device=grad.device)
    words.grad_total().fill_(-0.0)
    table._backward(grad, SimpleNamespace(tokens=tokens, training=False))
    return words.grad[: words.pieces[0].box.size[0]].view(torch.int32)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_four_ranks_gradients_are_one_rank_s_bit_for_bit(device):
    generator = torch.Generator().manual_seed(0)
    tokens = (VOCABULARY * torch.rand(TOKENS, generator=generator) ** 4).long().to(device)  # Some often, some never.
    grad = torch.randn(TOKENS, WIDTH, generator=generator).to(device)
    grad[0, 0] = torch.inf
    shares = [gradient_bits(embedding(4, rank, device), tokens, grad) for rank in range(4)]
    assert torch.equal(torch.cat(shares), gradient_bits(embedding(1, 0, device), tokens, grad))


def test_other_ranks_tokens_do_not_pile_up_on_a_row():
    rows, foreign = embedding(4, 1, "cpu")._own_rows(torch.arange(VOCABULARY))
    assert rows.bincount().max() == 5 and rows[~foreign.squeeze(1)].tolist() == list(range(250))

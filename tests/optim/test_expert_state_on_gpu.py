"""The experts' optimizer state on a real card: batched Muon across ranks, offload, and FP8 moments across a restart."""

import pytest
import torch

from tests.optim.test_muon import EXACT, MUON
from tests.ranks import run_ranks
from tests.runs import EVERYTHING, assert_identical, layout, relative_error, stored_state, train
from tests.test_on_gpu import CARD, LEAN, MODELS, train_each

pytestmark = pytest.mark.gpu

MIXTURE = f"{MODELS['llama']} --num-layers 1 --num-experts 8 --moe-ffn-hidden-size 64"


def test_muon_on_two_ranks_follows_one(corpus, tmp_path):
    """Every token takes every expert, so that no rounding can tip a choice. Muon's own test explains the bounds."""
    flags = MIXTURE, corpus, CARD, EXACT, "--moe-router-topk 8 --train-iters 1 --distributed-backend gloo"
    layouts = {"EP": layout(ep=2), "ETP": layout(etp=2), "FSDP": f"--use-megatron-fsdp {EVERYTHING}"}
    train(*flags, "--lr 0 --save", tmp_path / "start")
    train(*flags, "--save", tmp_path / "one")
    run_ranks(2, train_each, [(*flags, own, "--save", tmp_path / name) for name, own in layouts.items()])

    def moves(name):
        start, end = (stored_state(tmp_path / each, moments=False) for each in ("start", name))
        return {key: end[key] - start[key] for key in start if ".experts." in key}

    bound = 0.1 if torch.backends.cuda.matmul.allow_tf32 else 5e-3
    for name in layouts:
        assert relative_error(moves(name), moves("one")) < bound, name


@pytest.mark.parametrize("optimizer", ["", MUON])
def test_offloading_and_a_restart_change_no_bit(optimizer, corpus, tmp_path):
    flags = MIXTURE, corpus, CARD, optimizer, LEAN, "--bf16 --fp8-format e4m3 --deterministic-mode --train-iters 3"
    train(*flags, "--save", tmp_path / "card")
    for _ in range(2):
        train(*flags, EVERYTHING, "--exit-interval 2 --save", tmp_path / "host", "--load", tmp_path / "host")
    assert_identical(stored_state(tmp_path / "host", 3), stored_state(tmp_path / "card", 3))

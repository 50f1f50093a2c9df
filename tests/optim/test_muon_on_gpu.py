"""Muon's products, copies and transfers on a real card."""

import pytest
import torch

from megafp8.config.muon import MuonConfig
from megafp8.optim.muon.newton_schulz import COEFFICIENTS, NewtonSchulz
from tests.optim.test_muon import MUON, by_singular_values, noise
from tests.ranks import run_ranks
from tests.runs import EVERYTHING, assert_identical, layout, relative_error, stored_state, train
from tests.test_on_gpu import CARD, CPU, LEAN, MODELS, PRECISIONS, new_step, train_each, waits_in

pytestmark = pytest.mark.gpu

DEVICE = "cuda"


@pytest.mark.parametrize("shape", [(3, 256, 640), (2, 640, 256)])
def test_the_iteration_in_bf16_is_near_float64(shape):
    batch = noise(*shape).to(DEVICE, torch.bfloat16)
    scratch = torch.full((2, batch.numel()), torch.nan, dtype=batch.dtype, device=DEVICE)
    NewtonSchulz(MuonConfig())(batch, *scratch)
    for found, matrix in zip(batch.cpu(), noise(*shape), strict=True):
        assert relative_error(found, 640**0.5 * by_singular_values(matrix, COEFFICIENTS["quintic"])) < 0.04


def test_updates_follow_the_cpu_s_alone_and_on_two_ranks(corpus, tmp_path):
    """In FP32. The iteration magnifies the rounding of a gradient's small singular values, TF32's most of all."""
    train(MODELS["llama"], corpus, CPU, "--train-iters 1 --save", tmp_path / "start")
    flags = MODELS["llama"], corpus, MUON, "--muon-fp32-matmul-prec high --muon-nesterov --train-iters 2 --lr 1e-4"
    flags += "--pretrained-checkpoint", tmp_path / "start"
    layouts = {"DP": "", "FSDP": f"--use-megatron-fsdp {EVERYTHING}", "TP": layout(tp=2)}
    train(*flags, CPU, "--save", tmp_path / "cpu")
    train(*flags, CARD, "--save", tmp_path / "card")
    on_two = *flags, CARD, "--distributed-backend gloo"
    run_ranks(2, train_each, [(*on_two, own, "--save", tmp_path / name) for name, own in layouts.items()])

    def moves(name):
        start, end = (stored_state(tmp_path / each, moments=False) for each in ("start", name))
        return {key: end[key] - start[key] for key in start if key.startswith("layers") and start[key].dim() == 2}

    for name in "card", *layouts:
        assert relative_error(moves(name), moves("cpu")) < (0.1 if torch.backends.cuda.matmul.allow_tf32 else 5e-3), (
            name
        )


def test_offloading_and_a_restart_change_no_bit(corpus, tmp_path):
    flags = MODELS["gpt"], corpus, MUON, PRECISIONS["tensorwise"], LEAN, CARD, "--deterministic-mode --train-iters 3"
    train(*flags, "--save", tmp_path / "card")
    for _ in range(2):
        train(*flags, EVERYTHING, "--exit-interval 2 --save", tmp_path / "host", "--load", tmp_path / "host")
    assert_identical(stored_state(tmp_path / "host", 3), stored_state(tmp_path / "card", 3))


def test_a_step_still_waits_for_the_device_once():
    step = new_step("bf16", MUON)
    step()
    assert len(waits := waits_in(step)) == 1, waits

"""What the planner says that Muon takes."""

import pytest

from megafp8.hardware import GPUS
from megafp8.planner.dry_run.meter import GEMM_SHARE
from megafp8.planner.estimate import estimate
from megafp8.planner.parts import Parts
from tests.planner.plans import SMALL, planned, settled
from tests.runs import layout

MUON = "--optimizer muon"
H100 = GPUS["h100"]
# Five steps of 4 n n m + 2 n n n on each matrix of Llama 3 8B.
PRODUCT_SECONDS = 644e12 / (H100.bf16_tflops * 1e12 * GEMM_SHARE)


def added_seconds(*flags, gpus):
    parts, model = Parts(H100), "--model llama3-8b --seq-length 512 --micro-batch-size 1"
    with_muon, with_adam = (estimate(settled(model, *flags, own, gpus=gpus), parts).update for own in (MUON, ""))
    return with_muon - with_adam


def test_one_card_takes_the_time_of_the_products_and_a_little_more():
    assert PRODUCT_SECONDS < added_seconds(gpus=1) < 1.25 * PRODUCT_SECONDS


@pytest.mark.parametrize("flags", [layout(sharded=True), layout(tp=2), layout(tp=2, pp=2), "--use-megatron-fsdp"])
def test_eight_cards_share_the_products_and_add_traffic(flags):
    assert PRODUCT_SECONDS / 8 < added_seconds(flags, "--ddp-bucket-size 40000000", gpus=8) < PRODUCT_SECONDS / 4


def test_its_state_has_one_moment_less_for_each_matrix():
    with_muon, with_adam = (planned(SMALL, "--micro-batch-size 1 --gpus 1", own) for own in (MUON, ""))
    assert with_adam["optimizer_bytes"] - with_muon["optimizer_bytes"] == 4 * 4 * 1024 * (4 * 1024 + 3 * 2816)

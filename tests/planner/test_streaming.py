"""What sharding and offloading are planned to hold, and the time that their transfers are estimated to add."""

import pytest

from megafp8.hardware import GPUS
from megafp8.planner.dry_run.step import dry_run, microbatch_count
from megafp8.planner.dry_run.waits import exposed_seconds
from megafp8.planner.estimate import estimate
from megafp8.planner.links import wire_seconds
from megafp8.planner.parts import Parts
from megafp8.planner.plan import make_plan
from tests.planner.plans import NARROW, SMALL, planned, printed, settled
from tests.runs import EVERYTHING

H100 = GPUS["h100"]
FP8, FULL = "--fp8-format hybrid", "--recompute-granularity full"
STEP = "--seq-length 4096 --global-batch-size 128"


@pytest.mark.parametrize(("flags", "most_bytes"), [("", 8.2), (FP8, 9.2)])
def test_fully_sharded_state_is_its_share_of_the_bytes(flags, most_bytes):
    """With a large vocabulary, whose gradients are summed in FP32."""
    settings = settled("--model llama3-8b --num-layers 2 --use-megatron-fsdp", NARROW, flags, gpus=64)
    run = dry_run(settings, H100, pipeline_rank=0, microbatches=1)
    assert 8 < 64 * run.memory.resident_bytes / run.parameters <= most_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "gpus", "flags"),
    [
        ("rtx4090", 1, f"--model llama2-13b {FP8} {NARROW} {EVERYTHING} --micro-batch-size 8"),
        ("h100", 1, f"--model llama3-70b {FP8} {NARROW} {EVERYTHING} {FULL} --micro-batch-size 16"),
        ("a6000", 4, f"--model llama2-13b {NARROW} --use-megatron-fsdp {FULL} --micro-batch-size 4"),
    ],
    ids=["13B on a 4090", "70B on an H100", "13B on four A6000s"],
)
def test_large_models_fit_small_cards_with_room_to_spare(card, gpus, flags):
    plan = make_plan(settled(flags, STEP, gpus=gpus), GPUS[card])
    assert plan.needed_bytes <= 0.95 * GPUS[card].memory_bytes
    assert (max(plan.host_bytes) > 0) == (gpus == 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpus", "flags"),
    [
        (1, f"{EVERYTHING} {FULL} --micro-batch-size 1"),
        (1, f"{EVERYTHING} {FULL} --micro-batch-size 8"),
        (1, f"{EVERYTHING} --micro-batch-size 8"),
        (16, "--use-megatron-fsdp --micro-batch-size 1 --seq-length 512"),
        (4, f"--use-megatron-fsdp {EVERYTHING} {FULL} --micro-batch-size 2"),
    ],
)
def test_the_estimate_agrees_with_the_order_in_which_a_whole_model_starts_transfers_and_waits(gpus, flags):
    """The estimate prices one block, and assumes that its neighbours hide its transfers. A timeline need not."""
    settings = settled("--model llama2-7b --num-layers 12", FP8, NARROW, flags, "--global-batch-size 128", gpus=gpus)
    run, timing = dry_run(settings, H100, 0, microbatches=3), estimate(settings, Parts(H100))

    def on_wire(route, sent_bytes):
        return wire_seconds(*route, sent_bytes, 1, settings.parallel, H100)

    passes = sum(each.work.seconds + exposed_seconds(each.events, on_wire) for each in (run.forward, run.backward))
    assert (timing.compute + timing.traffic) / microbatch_count(settings) == pytest.approx(passes, rel=0.1)


def test_the_host_is_named_only_when_it_holds_something(tmp_path):
    assert planned(SMALL)["host_bytes"] == 0 and "host's memory" not in printed(SMALL)
    before, after = planned(SMALL), planned(SMALL, "--offload optimizer")
    assert (after["optimizer_bytes"], after["host_bytes"]) == (0, before["optimizer_bytes"])
    assert "of its host's memory, so a node of 4 needs" in printed(SMALL, "--offload optimizer --gpus 4")
    saving = planned(SMALL, "--offload optimizer --async-save --save", tmp_path)
    assert saving["host_bytes"] - after["host_bytes"] == 12 * before["parameter_bytes"] // 2

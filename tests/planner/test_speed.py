"""What the planner says of speed: the waits for traffic, the weight cache's size, faster flags and FP8's worth."""

import pytest

from megafp8.hardware import GPUS
from megafp8.planner.dry_run.waits import Event, exposed_seconds
from megafp8.planner.estimate import exposed_traffic
from megafp8.planner.parts import Parts
from tests.planner.plans import NARROW, SMALL, needed, planned, printed, settled
from tests.planner.search.test_search import assert_holds
from tests.runs import layout

FP8 = "--fp8-format hybrid"
WIDE = "--model llama2-7b --num-layers 4 --vocab-size 4096 --seq-length 2048"
WIDE_LAYER = 4 * 4096 * 4096 + 3 * 4096 * 11008  # Parameters.


@pytest.mark.parametrize(
    ("script", "stalled"),
    [
        ([(0, "start", 0, "tp"), (0, "wait", 0, "tp")], 3),
        ([(0, "start", 0, "tp"), (2, "wait", 0, "tp")], 1),
        ([(0, "start", 0, "tp"), (5, "wait", 0, "tp")], 0),
        ([(0, "start", 0, "tp"), (0, "start", 1, "tp"), (1, "wait", 0, "tp"), (2, "wait", 1, "tp")], 4),
        ([(0, "start", 0, "tp"), (0, "start", 1, "cp"), (1, "wait", 0, "tp"), (2, "wait", 1, "cp")], 2),
    ],
    ids=["blocking", "partly hidden", "hidden", "queued on one link", "on two links"],
)
def test_a_transfer_of_three_seconds_stalls_for_what_no_work_covers(script, stalled):
    events = [Event(at, transfer, (group, "send"), 3, kind == "wait") for at, kind, transfer, group in script]
    assert exposed_seconds(events, lambda route, sent_bytes: sent_bytes) == stalled


def block_of_70b(*flags):
    config = settled("--model llama3-70b --seq-length 1024 --micro-batch-size 8", layout(tp=8, sp=True), FP8, *flags)
    return config, Parts(GPUS["h100"]).of(config, "block", 1)


def test_overlap_takes_a_70b_layer_from_a_fifth_exposed_to_under_8_percent():
    def share(config, block):
        waits = exposed_traffic(block, config.parallel, GPUS["h100"])
        return waits / (waits + block.forward.work.seconds + block.backward.work.seconds)

    assert share(*block_of_70b()) == pytest.approx(0.2, abs=0.02)
    assert share(*block_of_70b("--tp-comm-overlap")) < 0.08


@pytest.mark.parametrize("cache", ["", "--fp8-weight-cache"])
def test_with_overlap_a_kernel_runs_beside_each_of_the_four_agreements_on_a_scale(cache):
    _, block = block_of_70b("--tp-comm-overlap", cache)
    events = [event for event in (*block.forward.events, *block.backward.events) if event.route[1] == "all_reduce"]
    assert [event.waits for event in events] == [False, True] * 4
    assert all(wait.at - start.at > 10e-6 for start, wait in zip(events[::2], events[1::2], strict=True))


@pytest.mark.slow
def test_the_cache_takes_as_many_layers_as_fit_unless_it_is_given_a_number():
    flags = WIDE, FP8, "--global-batch-size 8"
    bare = planned(*flags)
    whole = planned(*flags, "--fp8-weight-cache")
    assert whole["cached_layers"] == 4 and whole["parameter_bytes"] - bare["parameter_bytes"] == 4 * WIDE_LAYER
    for layers in 0, 2:
        card = f"--gpu-memory {(needed(bare) + (layers + 0.5) * WIDE_LAYER) / 1e6:.0f}MB"
        plan = planned(*flags, card, "--fp8-weight-cache")
        assert plan["fits"] and plan["cached_layers"] == layers
        assert not planned(*flags, card, f"--fp8-weight-cache --fp8-weight-cache-layers {layers + 1}")["fits"]
    speeds = [each["estimated_tokens_per_second"] for each in (bare, plan, whole)]
    assert speeds[0] < speeds[1] < speeds[2]


@pytest.mark.slow
def test_by_default_fp8_needs_less_memory_than_bf16_and_7b_fits_in_62_gb():
    flags = "--model llama2-7b --seq-length 2048 --global-batch-size 64", NARROW
    assert needed(planned(*flags, FP8)) <= 62e9
    assert planned(*flags, FP8)["peak_bytes"] < planned(*flags)["peak_bytes"]


@pytest.mark.slow
def test_faster_flags_hold_when_they_are_planned_afresh():
    sizes = "--model llama3-70b --num-layers 4 --vocab-size 4096 --seq-length 4096 --global-batch-size 16"
    flags = f"{sizes} {layout(tp=4)} {FP8} --recompute-granularity full"
    plan = planned(flags)
    exact, other = plan["faster"]
    assert "--tp-comm-overlap" in exact["changes"] and "drop --recompute-granularity" in exact["changes"]
    assert "--fp8-recipe" not in exact["changes"] and "--fp8-recipe delayed" in other["changes"]
    speeds = [each["estimated_tokens_per_second"] for each in (plan, exact, other)]
    assert speeds == sorted(speeds) and speeds[1] > 1.3 * speeds[0]
    assert_holds(exact, flags, "")
    lines = [line for line in printed(flags).splitlines() if line.startswith("  - add")]
    assert ["changes the numbers" in line for line in lines] == [False, True]


def test_a_faster_flag_that_would_not_fit_is_not_named():
    flags = WIDE, FP8, "--fp8-recipe delayed --global-batch-size 7 --recompute-granularity full"
    roomy = planned(*flags)
    assert "--fp8-weight-cache" in roomy["faster"][0]["changes"] and "--recompute" in roomy["faster"][0]["changes"]
    tight = planned(*flags, f"--gpu-memory {needed(roomy) / 1e6 + 1:.0f}MB")
    assert not any("--fp8-weight-cache" in way["changes"] or "drop" in way["changes"] for way in tight["faster"])


def test_a_cache_that_sizes_itself_gives_way_to_what_gains_more():
    flags = WIDE, FP8, "--fp8-recipe delayed --micro-batch-size 2"
    card = f"--gpu-memory {(needed(planned(*flags)) + 1.5 * WIDE_LAYER) / 1e6:.0f}MB"
    plan = planned(*flags, card, "--recompute-granularity full --fp8-weight-cache")
    [way] = plan["faster"]
    assert way["changes"] == "drop --recompute-granularity" and way["cached_layers"] == 1 < plan["cached_layers"]


@pytest.mark.parametrize(("gpus", "advised"), [(8, False), (64, True)])
def test_across_nodes_a_ring_is_advised_where_the_all_to_all_would_show(gpus, advised):
    ways = planned(WIDE, "--grad-reduce-in-bf16 --use-distributed-optimizer --gpus", gpus)["faster"]
    assert any("--grad-reduce-method reduce-scatter" in way["changes"] for way in ways) == advised


def test_faster_flags_never_change_the_global_batch():
    assert "--micro-batch-size" in planned(SMALL, "--seq-length 128 --global-batch-size 64")["faster"][0]["changes"]
    assert not any("--micro-batch-size" in way["changes"] for way in planned(SMALL, "--seq-length 128")["faster"])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"{SMALL} --seq-length 128 {FP8}", "too small to pay for the casts"),
        (f"{WIDE} {FP8} --fp8-recipe blockwise --gpu l40s", "L40S decodes blockwise operands"),
    ],
)
def test_fp8_that_would_be_slower_than_bf16_is_warned_of(flags, cause):
    [warning] = planned(flags)["warnings"]
    assert "slower than BF16" in warning and cause in warning and f"Warning: {warning}" in printed(flags)


@pytest.mark.parametrize("flags", [FP8, f"{FP8} --fp8-recipe blockwise", f"{FP8} --gpu a100", ""])
def test_otherwise_there_is_no_warning(flags):
    assert planned(WIDE, flags)["warnings"] == []

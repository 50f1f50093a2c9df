"""What the search and the advice propose is accepted, fits when planned afresh, and is ranked sensibly."""

import pytest

from megafp8.hardware import GPUS
from megafp8.model.outline import flops_per_token
from megafp8.pipeline.schedules import rank_order
from megafp8.pipeline.table import simulate
from megafp8.planner.dry_run.step import dry_run
from megafp8.planner.estimate import bubble_seconds, estimate
from megafp8.planner.parts import Parts
from megafp8.planner.plan import make_plan
from tests.planner.plans import MEMORY_FIELDS, NARROW, SMALL, needed, planned, printed, settled
from tests.runs import layout, words

H100 = GPUS["h100"]


def edited(flags, changes):
    """`flags` after doing as "add ...; drop ..." says."""
    steps = dict(step.split(" ", 1) for step in changes.split("; ") if step)
    kept, dropping = [], False
    for word in words(flags):
        dropping = word in words(steps.get("drop", "")) if word.startswith("--") else dropping
        kept += [word] * (not dropping)
    return " ".join([*kept, steps.get("add", "")])


def assert_holds(option, flags, hardware):
    """Both its whole flags and its edits give the plan that it promised."""
    for proposed in (option["flags"], edited(flags, option["changes"])):
        again = planned(proposed, hardware, "--gpus", option["gpus"])
        assert again["fits"] and all(again[field] == option[field] for field in (*MEMORY_FIELDS, "margin_bytes"))


@pytest.mark.slow
def test_7b_finds_a_layout_on_four_a6000s():
    flags = "--model llama2-7b --global-batch-size 64"
    plan = planned(flags, "--gpus 4 --gpu a6000 --search")
    seconds = [option["estimated_step_seconds"] for option in plan["layouts"]]
    assert not plan["fits"] and len(seconds) > 1 and seconds == sorted(seconds)
    assert all(option["fits"] and needed(option) <= 46_068 << 20 for option in plan["layouts"])
    assert_holds(plan["layouts"][0], flags, "--gpu a6000")


@pytest.mark.slow
def test_a_search_undoes_needless_settings_and_can_keep_the_precision():
    flags = f"{SMALL} --recompute-granularity full {layout(tp=2, sp=True)} --fp8-activations"
    plan = planned(flags, "--gpus 2 --gpu a6000 --search --keep-precision")
    best = plan["layouts"][0]
    assert "--recompute" not in best["flags"] and "--global-batch-size 32" in best["changes"]
    assert best["estimated_tokens_per_second"] > plan["estimated_tokens_per_second"]
    for option in plan["layouts"]:
        assert "--fp8-activations" in option["flags"] and "--exp-avg-dtype" not in option["flags"]
        assert_holds(option, flags, "--gpu a6000")


def test_a_search_replaces_a_layout_that_training_would_refuse():
    text = printed(SMALL, "--global-batch-size 3 --gpus 2 --search --keep-precision")
    assert "DP 1" in text.splitlines()[0] and "training would refuse" in text and "All the flags of the first" in text


@pytest.mark.slow
def test_advice_pulls_only_the_lever_that_is_needed():
    flags = f"{SMALL} --gpus 4"
    hardware = f"--gpu-memory {needed(planned(flags)) / 1e6 - 200:.0f}MB"
    ways = planned(flags, hardware)["advice"]
    assert "add --use-distributed-optimizer" in [way["changes"] for way in ways]
    for way in ways:
        assert_holds(way, flags, hardware)


@pytest.mark.slow
def test_advice_keeps_the_global_batch():
    flags, hardware = f"{SMALL} --micro-batch-size 16", "--gpu-memory 3"
    ways = planned(flags, hardware)["advice"]
    assert ways and all("--global-batch-size 16" in way["changes"] for way in ways)
    assert_holds(ways[0], flags, hardware)


@pytest.mark.slow
def test_advice_offloads_or_asks_for_more_gpus_only_when_no_other_flag_will_do():
    flags, hardware = f"{SMALL} --hidden-size 4096 --ffn-hidden-size 11008 --seq-length 512", "--gpu-memory 7"
    *offloading, more = planned(flags, hardware)["advice"]
    assert more["gpus"] == 2 and needed(planned(flags, NARROW, "--recompute-granularity full")) > 7e9
    assert offloading and all(way["gpus"] == 1 and way["host_bytes"] for way in offloading)
    for way in offloading[0], more:
        assert_holds(way, flags, hardware)


@pytest.mark.slow
def test_advice_shards_before_it_offloads():
    flags = f"{SMALL} --num-layers 16 --num-attention-heads 1 --seq-length 64 --gpus 17 --fp8-activations {NARROW}"
    hardware = f"--gpu-memory {needed(planned(flags, '--use-megatron-fsdp')) / 1e6 + 50:.0f}MB"
    way = planned(flags, hardware)["advice"][0]
    assert "--use-megatron-fsdp" in way["changes"] and "--offload" not in way["flags"]
    assert_holds(way, flags, hardware)


@pytest.mark.slow
def test_a_search_offloads_when_nothing_else_fits():
    flags, hardware = f"{SMALL} --num-layers 16 --global-batch-size 2", "--gpu-memory 2.5"
    (option,) = planned(flags, hardware, "--search --keep-precision")["layouts"]
    assert "--offload optimizer" in option["changes"]
    assert_holds(option, flags, hardware)


def test_a_card_that_nothing_fits_is_said_to_be_one():
    text = printed(SMALL, "--num-layers 1 --num-attention-heads 1 --gpu-memory 1 --search --keep-precision")
    assert "The search found no layout" in text and "No flags or number of GPUs" in text


def test_the_counted_flops_are_megatrons():
    settings = settled(SMALL)
    # Megatron leaves out the scores that attention's backward pass forms again.
    rescored = 4 * 2048 * 1024
    counted = dry_run(settings, H100, 0, 1).total.flops
    assert counted == (flops_per_token(settings) + rescored) * 2048


@pytest.mark.parametrize("flags", ["", f"--fp8-format hybrid {NARROW}", "--recompute-granularity full"])
def test_the_parts_add_up_to_the_whole_model(flags):
    settings = settled(SMALL, "--micro-batch-size 8 --global-batch-size 24", flags)
    timing, plan = estimate(settings, Parts(H100)), make_plan(settings, H100)
    assert timing.step_seconds == pytest.approx(plan.largest_rank.total.device_seconds, rel=0.03)
    assert timing.rough_bytes == pytest.approx(plan.needed_bytes, rel=0.03)


@pytest.mark.parametrize(
    ("ranks", "virtual", "count"), [(1, 1, 3), (4, 1, 1), (4, 1, 9), (4, 2, 8), (2, 3, 4), (4, 2, 2)]
)
def test_the_bubble_is_that_of_the_real_schedule(ranks, virtual, count):
    times = simulate([rank_order(rank, ranks, virtual, count, True) for rank in range(ranks)], ranks * virtual)
    turn = 3 * virtual
    assert count * turn + bubble_seconds([turn] * ranks, virtual, count) == max(end for _, end in times.values())


def test_tensor_parallelism_costs_more_between_nodes():
    within, between = (planned(SMALL, layout(tp=4), "--gpus-per-node", size) for size in (4, 2))
    assert between["estimated_step_seconds"] > 1.1 * within["estimated_step_seconds"]


@pytest.mark.slow
def test_recomputation_is_suggested_where_it_is_quicker_than_copying_the_activations():
    flags = f"{SMALL} --hidden-size 2048 --offload activations --micro-batch-size 8 --num-layers 8"
    assert "--recompute-granularity" in planned(flags)["faster"][0]["changes"]

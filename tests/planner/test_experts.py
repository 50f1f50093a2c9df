"""Plans for mixtures of experts: their bytes against real runs, their imbalance, their speed and their layouts."""

import re
from types import SimpleNamespace

import pytest
import torch
import transformers

from megafp8.hardware import GPUS
from megafp8.model.outline import active_parameter_count, flops_per_token, outline
from megafp8.parallel import Traffic
from megafp8.parallel.copies import HOST_READ
from megafp8.parallel.group import UNEVEN
from megafp8.planner import fit, host
from megafp8.planner.dry_run.meter import KERNEL_SECONDS, Meter
from megafp8.planner.dry_run.step import dry_run
from megafp8.planner.dry_run.waits import READ_SECONDS, Event, exposed_seconds
from megafp8.planner.estimate import estimate
from megafp8.planner.imbalance import planned_imbalance
from megafp8.planner.links import wire_seconds
from megafp8.planner.parts import Parts
from megafp8.planner.plan import make_plan
from megafp8.planner.report import advice_lines
from megafp8.planner.search.choices import Option, layouts
from megafp8.planner.shapes import shape_advice
from tests.planner.dry_run.test_against_runs import RESIDENT, assert_shortcuts_change_nothing
from tests.planner.plans import NARROW, SMALL, needed, planned, printed, settled
from tests.planner.search.test_search import assert_holds
from tests.planner.test_fit import OUT_OF_MEMORY, card  # noqa: F401
from tests.ranks import run_ranks
from tests.runs import EVERYTHING, GPT, LLAMA, layout, rows, train
from tests.strict import uncounted_messages

H100 = GPUS["h100"]
FP8 = "--bf16 --fp8-format e4m3"
MOE = f"{SMALL} --num-layers 2 --num-experts 16 --moe-router-topk 2 --moe-ffn-hidden-size 1024"
EP4 = f"{MOE} {layout(ep=4)}"
QWEN = f"--model qwen3-30b-a3b --num-layers 2 {layout(ep=8)} --global-batch-size 64"

TINY = "--num-experts 4 --moe-ffn-hidden-size 256 --seq-length 64 --global-batch-size 16 --train-iters 1"
EVEN = "--moe-router-topk 4"  # Every token goes to every expert.
SHARED = "--moe-shared-expert-intermediate-size 64 --moe-shared-expert-gate"
# With all weights zero every score ties, so all tokens go to the first rank's experts.
COLLAPSED = "--init-method-std 0 --moe-planned-imbalance 2"
RUNS = {
    1: [
        (GPT, "--moe-aux-loss-coeff 0.01"),
        (LLAMA, f"{FP8} {NARROW} {SHARED} --num-layers 3 --moe-layer-freq 2"),
        (LLAMA, f"{FP8} --fp8-recipe blockwise --fp8-weight-cache --moe-layer-recompute"),
        (LLAMA, f"{FP8} --init-method-std 0 --num-experts 8 --moe-ffn-hidden-size 24"),  # Padded products, uneven runs.
    ],
    2: [
        (LLAMA, f"{FP8} {NARROW} {EVEN} {SHARED} {layout(ep=2, sharded=True)}"),
        (LLAMA, f"--bf16 {COLLAPSED} {layout(ep=2)}"),
        (LLAMA, f"--bf16 {COLLAPSED} {layout(ep=2)} --moe-expert-capacity-factor 1.25 --moe-router-topk 2"),
        (GPT, f"--bf16 {layout(tp=2, sp=True)} --moe-ffn-hidden-size 512"),
        (LLAMA, f"{FP8} {EVEN} {layout(ep=2)} {EVERYTHING} --recompute-granularity full"),
        (LLAMA, rf"--bf16 {EVEN} {layout(ep=2)} --freeze experts\.[01]\."),  # Only the second rank has their state.
    ],
}


def train_each(runs):
    with uncounted_messages():
        for flags in runs:
            train(*flags)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", RUNS)
def test_the_plan_matches_real_runs_whose_loads_are_known(ranks, corpus, tmp_path):
    runs = [(model, TINY, flags, corpus) for model, flags in RUNS[ranks]]
    run_ranks(ranks, train_each, [(*flags, "--metrics-file", tmp_path / str(at)) for at, flags in enumerate(runs)])
    for at, flags in enumerate(runs):
        (real,) = rows(tmp_path / str(at), "memory")
        plan = make_plan(settled(*flags, gpus=ranks), H100).largest_rank.memory
        print(f"{flags[2]}: planned {plan.peak_bytes:,}, real {real['peak_bytes']:,}")
        assert plan.peak_bytes == pytest.approx(real["peak_bytes"], rel=0.01)
        assert [getattr(plan, field) for field in RESIDENT] == [real[field] for field in RESIDENT]


@pytest.mark.slow
def test_a_real_routers_peak_lies_between_the_plans_for_even_loads_and_for_the_allowance(corpus, tmp_path):
    flags = LLAMA, TINY, "--bf16 --num-experts 8", layout(ep=2), corpus
    train(*flags, "--metrics-file", tmp_path / "metrics", ranks=2)
    (real,) = rows(tmp_path / "metrics", "memory")
    even, usual = (peak(*flags, more) for more in ("--moe-planned-imbalance 1", ""))
    assert even <= real["peak_bytes"] < usual


def peak(*flags):
    return make_plan(settled(*flags), H100).largest_rank.memory.peak_bytes


@pytest.mark.parametrize("flags", [layout(pp=2, ep=2), f"{layout(tp=2, sp=True, ep=2, etp=1)} --use-megatron-fsdp"])
def test_the_dry_runs_shortcuts_change_no_byte(flags):
    assert_shortcuts_change_nothing(settled(LLAMA, TINY, FP8, flags, "--moe-aux-loss-coeff 0.1 --device cuda", gpus=4))


@pytest.mark.parametrize(
    ("flags", "factor", "is_bound"),
    [
        ("", 1.5, False),
        ("--moe-planned-imbalance 2.5", 2.5, False),
        ("--moe-planned-imbalance 9", 4, True),  # Every pair of four ranks' tokens.
        ("--moe-planned-imbalance 9 --moe-router-topk 8", 2, True),  # Only four of a token's eight can be a rank's.
        ("--moe-expert-capacity-factor 3", 3, True),
        ("--moe-expert-capacity-factor 0.5", 0.5, True),
        ("--moe-expert-capacity-factor 1.1 --seq-length 16", 1.5, True),  # Three rows, where the even share is two.
        ("--moe-expert-capacity-factor 3 --moe-planned-imbalance 2", 2, False),
        ("--moe-expert-capacity-factor -1", 1.5, False),
        ("--expert-model-parallel-size 1 --moe-planned-imbalance 2", 1, True),
    ],
)
def test_the_imbalance_is_the_allowance_unless_something_bounds_it(flags, factor, is_bound):
    imbalance = planned_imbalance(settled(EP4, flags))
    assert (imbalance.factor, bool(imbalance.bound)) == (factor, is_bound)


def test_the_plan_says_what_imbalance_it_allows_for_and_more_costs_memory_and_time():
    flags = EP4, "--micro-batch-size 8"  # Enough for the device to set the pace, and not the host.
    text, usual, more = printed(*flags), planned(*flags), planned(*flags, "--moe-planned-imbalance 3")
    assert re.search(r"^4 x H100: .*EP 4, ETP 1", text) and re.search(r"expert imbalance +1.50", text)
    assert "--moe-planned-imbalance changes" in text and f"{usual['active_parameters']:,} are active" in text
    assert (usual["expert_imbalance"], more["expert_imbalance"], planned(SMALL)["expert_imbalance"]) == (1.5, 3, None)
    # A layer saves the gate and the up half of each row that it receives, in BF16.
    assert more["activation_bytes"] - usual["activation_bytes"] == pytest.approx(2 * 8 * 6144 * 2048 * 2, rel=0.01)
    assert more["estimated_step_seconds"] > 1.1 * usual["estimated_step_seconds"]


@pytest.mark.parametrize(
    ("name", "published", "active", "theirs"),
    [
        ("mixtral-8x7b", 46.7, 12.9, dict(model_type="mixtral")),
        (
            "qwen3-30b-a3b",
            30.5,
            3.35,
            dict(model_type="qwen3_moe", num_hidden_layers=48, head_dim=128, norm_topk_prob=True),
        ),
    ],
)
def test_a_preset_has_the_parameters_that_transformers_builds(name, published, active, theirs):
    """Its defaults are these models', but for the settings above."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**theirs))
    config = settled("--model", name)
    count = outline(config.model).parameter_count
    assert count == sum(parameter.numel() for parameter in model.parameters()) and round(count / 1e9, 1) == published
    assert active_parameter_count(config) / 1e9 == pytest.approx(active, abs=0.03)
    assert config.model.moe_router_topk == model.config.num_experts_per_tok


def test_flops_are_those_of_the_active_parameters():
    assert flops_per_token(settled("--model qwen3-30b-a3b")) * 12_040 / 1e12 == pytest.approx(277, abs=0.5)  # NVIDIA's.
    config = settled(MOE, SHARED, "--num-layers 4 --moe-layer-freq 2")
    # Megatron leaves out the scores that attention forms again, the router, the gate and the rows that pad a run.
    rescored, routing, padding = 4 * 2048 * 1024, 2 * 6 * 1024 * (16 + 1), 2 * 6 * 3 * 1024**2 * 16 * 16 // 2048
    counted = dry_run(config, H100, 0, 1).total.flops / 2048
    assert counted == pytest.approx(flops_per_token(config) + rescored + routing + padding, rel=1e-3)


def test_the_summary_shows_both_counts(corpus, capsys):
    train(LLAMA, TINY, corpus, "--global-batch-size 2")
    whole, active = map(
        int, re.search(r"(\d+) parameters (\d+) active", capsys.readouterr().out.replace(",", "")).groups()
    )
    assert whole - active == 2 * 2 * 3 * 256 * 32


@pytest.mark.parametrize("flags", [f"{FP8} {NARROW}", "--moe-layer-freq 2 --moe-layer-recompute"])
def test_the_parts_add_up_to_the_whole_model(flags):
    config = settled(EP4, "--num-layers 4 --micro-batch-size 8 --global-batch-size 96", flags)
    timing, plan = estimate(config, Parts(H100)), make_plan(config, H100)
    whole = dry_run(config, H100, 0, 3, primed=True).total.device_seconds
    assert timing.compute + timing.update == pytest.approx(whole, rel=0.05)
    assert timing.rough_bytes == pytest.approx(plan.needed_bytes, rel=0.03)


def block(*flags, gpu=H100):
    return Parts(gpu).of(settled(*flags), "block", 1)


def launches(*flags, gpu=H100):
    part = block(*flags, gpu=gpu)
    return part.forward.work.launches + part.backward.work.launches


@pytest.mark.parametrize(
    ("flags", "gpu", "looped"),
    [
        (FP8, "h100", 0),
        ("", "h100", 0),
        ("--fp8-format hybrid", "h100", 4),
        (f"{FP8} --fp8-recipe blockwise", "h100", 6),
        ("", "a100-80", 6),
    ],
)
def test_launches_grow_with_the_experts_only_where_the_products_are_looped_over(flags, gpu, looped):
    few, many = (launches(MOE, flags, "--num-experts", count, gpu=GPUS[gpu]) for count in (4, 12))
    assert many - few >= 8 * looped and (many == few) == (not looped)


def test_the_loop_is_named_with_the_faster_flag_that_avoids_it():
    plan = planned(QWEN, "--fp8-format hybrid")
    assert any("one expert at a time" in line for line in plan["expert_products"])
    assert "--fp8-format e4m3" in plan["faster"][-1]["changes"]


@pytest.mark.parametrize(("flags", "is_said"), [("", False), ("--moe-aux-loss-coeff 0.01", True)])
def test_a_larger_micro_batch_is_said_to_change_a_loss_that_balances_microbatches(flags, is_said):
    text = printed(MOE, "--num-layers 1 --seq-length 128 --global-batch-size 8 --gpu a100", flags)
    assert "add --micro-batch-size" in text and ("changes the numbers" in text) == is_said


@pytest.mark.parametrize(("flags", "is_said"), [("", False), ("--moe-aux-loss-coeff 0.01", True)])
def test_so_is_a_smaller_one_that_makes_the_run_fit(flags, is_said):
    config = settled(MOE, "--num-layers 1 --seq-length 128", flags)
    way = Option({"micro_batch_size": 1}, make_plan(config, GPUS["h100"]), SimpleNamespace(tokens_per_second=1))
    assert ("changes the numbers" in advice_lines(config, [way])[-1]) == is_said


@pytest.mark.parametrize(("operation", "kernels"), [("sort_pairs", 4), ("sinkhorn", 65), ("permute", 1)])
def test_an_operation_takes_the_time_of_all_the_kernels_that_it_queues(operation, kernels):
    meter = Meter(GPUS["h100"], has_fp8_gemm=True, traffic=Traffic())
    getattr(meter.kernels, operation)()
    assert meter.reading().device_seconds == pytest.approx(kernels * KERNEL_SECONDS) and meter.reading().launches == 1


def test_tokens_travel_as_fp8_and_the_busiest_rank_sets_the_time():
    events = [event for event in block(EP4, FP8).forward.events if event.route == ("experts", UNEVEN)]
    away = 1.5 * 2048 * 2 * 1024 * 3 / 4  # The elements that three other ranks send it.
    assert [event.sent_bytes for event in events if not event.waits] == [away, 2 * away]


def test_only_ranks_that_exchange_tokens_read_their_counts_and_only_forwards():
    def reads(effect):
        return sum(event.route == HOST_READ and event.waits for event in effect.events)

    apart, alone = block(EP4), block(MOE)
    assert [reads(each) for each in (apart.forward, apart.backward, alone.forward)] == [1, 0, 0]


@pytest.mark.parametrize(("queued", "stalled"), [(0, 3), (2, 1), (5, 0)])
def test_after_a_read_the_device_waits_for_the_host_unless_work_was_queued(queued, stalled):
    """The host needs three seconds of launches to reach the next transfer."""
    events = [
        Event(10, 0, HOST_READ, 0, waits=False, issued=1),
        Event(10 + queued, 0, HOST_READ, 0, waits=True, issued=1),
        Event(10 + queued, 1, ("experts", UNEVEN), 0, waits=False, issued=4 - READ_SECONDS),
    ]
    assert exposed_seconds(events, lambda route, sent_bytes: 0) == pytest.approx(stalled)


def test_the_experts_groups_cross_nodes_where_their_ranks_do():
    def seconds(group, kind, ep):
        return wire_seconds(group, kind, 10**9, 0, settled(MOE, layout(ep=ep), gpus=32).parallel, H100)

    link, network = 1 / (0.8 * 450), 1 / (0.8 * 50)
    assert seconds("experts", UNEVEN, ep=8) == pytest.approx(link)
    assert seconds("experts", UNEVEN, ep=16) == pytest.approx(network * 8 / 15)
    assert seconds("expert_data", "all_reduce", ep=8) == pytest.approx(network)  # One rank a node.
    assert seconds("expert_data", "all_reduce", ep=2) == pytest.approx(network / 4)


def test_etp_is_tried_where_there_are_too_few_experts():
    config = settled(MOE, "--num-experts 4", gpus=16)
    sizes = [config.replace(**each).parallel for each in layouts(config, H100)]
    assert [(each.ep, each.etp) for each in sizes if each.tp == each.pp == 1] == [(1, 1), (4, 2), (4, 4)]


@pytest.mark.slow
def test_the_search_and_the_advice_spread_experts_that_do_not_fit():
    flags = f"{MOE} --num-layers 1 --num-attention-heads 1 --num-experts 64 --seq-length 256 --global-batch-size 4"
    hardware = f"--gpus 4 --gpu-memory {needed(planned(flags, layout(ep=4))) / 1e6 + 20:.0f}MB"
    advised = planned(flags, hardware)["advice"]
    assert "add --expert-model-parallel-size 4" in [way["changes"] for way in advised]
    best = planned(flags, hardware, "--search --keep-precision")["layouts"][0]
    assert "--expert-model-parallel-size 4" in best["changes"]
    assert_holds(best, flags, hardware)


@pytest.mark.slow
def test_the_advice_recomputes_the_experts():
    flags = f"{EP4} --num-layers 4 --num-attention-heads 1 --moe-router-topk 8 --use-distributed-optimizer"
    hardware = f"--gpu-memory {needed(planned(flags)) / 1e6 - 200:.0f}MB"
    assert any(way["changes"].endswith("--recompute-modules moe") for way in planned(flags, hardware)["advice"])


@pytest.mark.parametrize(("flags", "is_named"), [("", True), ("--moe-expert-capacity-factor 1", False)])
def test_running_out_of_memory_names_imbalance_unless_it_is_bounded(card, capsys, monkeypatch, flags, is_named):  # noqa: F811
    monkeypatch.setattr(fit, "advice", lambda config, parts: [])
    with pytest.raises(fit.OutOfMemory), fit.explained_if_out_of_memory(settled(EP4, flags)):
        raise torch.OutOfMemoryError(OUT_OF_MEMORY)
    assert ("Imbalance among the experts may be the cause" in capsys.readouterr().err) == is_named


@pytest.mark.parametrize("flags", ["--moe-ffn-hidden-size 16 --num-experts 2", f"{layout(ep=2)} --use-megatron-fsdp"])
def test_the_hosts_bound_counts_a_ranks_experts(flags):
    config = settled(MOE, flags, gpus=4)
    held = make_plan(config, H100).largest_rank.memory.resident_bytes
    assert 0.6 * held < host.least_bytes(config, local_ranks=1) <= held


def test_shapes_are_judged_for_the_mlps_that_the_model_has():
    (line,) = shape_advice(settled(MOE, "--ffn-hidden-size 100 --moe-ffn-hidden-size 192", layout(etp=2)))
    assert line.startswith("--moe-ffn-hidden-size 192 gives GEMMs a side of 96")

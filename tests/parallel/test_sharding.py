"""Sharded gradients and weights change nothing but rounding, and send no byte more than they must."""

from collections import Counter

import pytest
import torch

from megafp8.training.guards.weight_checks import diverged_ranks
from tests import engines
from tests.extension import zoo
from tests.parallel import test_traffic as even
from tests.parallel.test_layouts import MODELS, PRECISIONS, assert_same_numbers, one_process, strict_trajectories
from tests.planner.plans import NARROW
from tests.ranks import run_ranks
from tests.runs import EVERYTHING, GPT, LLAMA, assert_identical, layout, relative_error, rows, stored_state, train

pytestmark = pytest.mark.slow

GRADIENTS, WEIGHTS = "--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads", "--use-megatron-fsdp"
TWICE, FP8 = "--num-distributed-optimizer-instances 2", "--bf16 --fp8-format hybrid"
LAYOUTS = {
    "DP 3, gradients": (3, GRADIENTS),
    "DP 3": (3, "--use-torch-fsdp2 --ddp-bucket-size 2000"),
    "DP 2, recomputed in pairs": (2, f"{WEIGHTS} --recompute-granularity full --recompute-num-layers 2"),
    "DP 2 CP 2, state in 2 instances": (4, f"{layout(cp=2, sharded=True)} {TWICE}"),
    "DP 2 CP 2, in 2 instances": (4, f"{layout(cp=2)} {WEIGHTS} {TWICE}"),
    "TP 2 SP DP 2": (4, f"{layout(tp=2, sp=True)} {WEIGHTS} --recompute-granularity selective"),
    "PP 3, bare ends, DP 2": (
        6,
        f"{layout(pp=3)} {GRADIENTS} --decoder-first-pipeline-num-layers 0 --decoder-last-pipeline-num-layers 0",
    ),
    "TP 2 PP 2 DP 2": (8, f"{layout(tp=2, sp=True, pp=2, virtual=2)} {WEIGHTS}"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_fp32_matches_one_process(name, corpus):
    ranks, flags = LAYOUTS[name]
    results = run_ranks(ranks, strict_trajectories, *((model, corpus, flags) for model in MODELS.values()))
    for model, result in zip(MODELS.values(), results[0], strict=True):
        assert_same_numbers(result, one_process(model, corpus))


@pytest.mark.parametrize("flags", [zoo.FLAG, "--num-query-groups 1"], ids=["extension", "replicated K and V"])
def test_so_do_gradients_that_tensor_parallel_ranks_share(flags, corpus):
    run = MODELS["llama"], corpus, flags, "--num-layers 2 --global-batch-size 8"
    (result,) = run_ranks(4, strict_trajectories, (*run, layout(tp=2), WEIGHTS))[0]
    assert_same_numbers(result, one_process(*run))


def first_gradients(*runs):
    return [engines.gradients(run := engines.build(*flags), engines.step(run, apply=False)) for flags in runs]


@pytest.mark.parametrize(("ranks", "flags"), [(3, WEIGHTS), (4, f"{WEIGHTS} {TWICE} --micro-batch-size 1")])
def test_narrow_types_are_as_close_to_fp32_as_in_one_process(ranks, flags, corpus):
    """As for any layout, a quarter more error allows for the roundings of the sums over ranks."""
    model = f"{MODELS['llama']} --num-layers 3 {flags}"
    runs = [(model, corpus, precision) for precision in PRECISIONS]
    (truth,), results = first_gradients((model, corpus)), run_ranks(ranks, first_gradients, *runs)[0]
    for precision, sharded, alone in zip(PRECISIONS, results, first_gradients(*runs), strict=True):
        assert relative_error(sharded, truth) < 1.25 * relative_error(alone, truth), precision


def test_sharding_the_weights_changes_no_bit_though_they_travel_in_fp8(corpus):
    runs = [
        (MODELS["gpt"], corpus, FP8, NARROW, "--num-layers 2 --fp8-recipe", recipe)
        for recipe in ("delayed", "blockwise")
    ]
    results = run_ranks(3, strict_trajectories, *((*run, each) for run in runs for each in (GRADIENTS, WEIGHTS)))[0]
    for whole, sharded in zip(results[::2], results[1::2], strict=True):
        assert_identical(sharded.weights, whole.weights)


def test_a_long_step_s_bf16_shards_are_summed_without_bias(corpus):
    """Every microbatch has the same sample. Rounded to nearest, equal terms stop adding up once there are 256."""
    run = GPT, corpus, "--bf16 --num-layers 1 --micro-batch-size 1 --global-batch-size 768", GRADIENTS
    exact, narrow = run_ranks(2, first_gradients_of_one_sample, run, (*run, "--grad-reduce-in-bf16"))[0]
    for name in "embedding.weight", "layers.0.up.weight":
        assert float((narrow[name] * exact[name]).sum() / exact[name].square().sum()) == pytest.approx(1, abs=0.02)


def first_gradients_of_one_sample(*runs):
    found = []
    for flags in runs:
        run = engines.build(*flags)
        microbatches = engines.next_batch(run)
        found.append(engines.gradients(run, run.engine.compute_gradients(microbatches[:1] * len(microbatches), 1)))
    return found


def sent_in_a_step(*flags):
    sent = even.sent_in_a_step("--global-batch-size 16", *flags)
    return {route: count for route, count in sent.items() if count > 128}  # Without the amaxes of the weights.


def test_each_microbatch_sends_its_gradients_once_and_fetches_a_block_once_a_pass():
    words, microbatches = even.PARAMETERS - even.MATRICES - even.GAINS, 4
    gains = Counter({("data", "reduce_scatter"): 4 * even.GAINS // 2, ("data", "all_gather"): 2 * even.GAINS // 2})
    gradients = gains + Counter({("data", "reduce_scatter"): microbatches * 4 * (even.MATRICES + words) // 2})
    once_a_step = Counter({("data", "all_gather"): 2 * (even.MATRICES + words) // 2})
    assert run_ranks(2, sent_in_a_step, GRADIENTS)[0] == gradients + once_a_step
    assert run_ranks(2, sent_in_a_step, WEIGHTS, FP8, NARROW, "--recompute-granularity full")[0] == gains + Counter(
        {
            ("gathers", "all_gather"): microbatches * (2 * even.MATRICES + 2 * words) // 2,
            ("data", "all_to_all"): microbatches * 2 * even.MATRICES // 2,
            ("data", "reduce_scatter"): microbatches * 4 * words // 2,
        }
    )


def test_instances_meet_once_a_step_and_only_with_their_shards():
    sent = run_ranks(4, sent_in_a_step, WEIGHTS, TWICE, "--hidden-size 512")[0]
    gradients_of_a_microbatch = sent["shards", "reduce_scatter"] / 2  # Half of them, and there are two microbatches.
    assert sent["replicas", "all_reduce"] == pytest.approx(gradients_of_a_microbatch, rel=0.01)
    assert {group for group, _ in sent} == {"shards", "replicas", "gathers"}


def test_a_restart_changes_no_bit_and_any_layout_can_go_on(corpus, tmp_path):
    run = LLAMA, corpus, FP8, NARROW, "--fp8-recipe delayed --global-batch-size 16 --eval-iters 1 --eval-interval 2"
    sharded, whole, broken = f"{WEIGHTS} {TWICE}", tmp_path / "whole", tmp_path / "broken"
    train(*run, sharded, "--save", whole, "--save-interval 2 --metrics-file", tmp_path / "whole.jsonl", ranks=4)
    for offload in EVERYTHING, "":
        train(*run, sharded, offload, "--save", broken, "--load", broken, "--exit-interval 2", ranks=4)
    assert_identical(stored_state(broken), stored_state(whole))
    train(*run, "--load", whole, "--ckpt-step 2 --metrics-file", tmp_path / "alone.jsonl")
    ours, theirs = ([row["lm_loss"] for row in rows(tmp_path / name)] for name in ("alone.jsonl", "whole.jsonl"))
    assert ours == pytest.approx(theirs[2:], rel=1e-3)


def verdicts_on_a_flipped_weight(*flags):
    engine = engines.build(*flags).engine
    before = diverged_ranks(engine)
    if torch.distributed.get_rank() == 1:
        engine.optimizer.buckets[-1].weights.working[0] += 1
    return before, diverged_ranks(engine)


def test_a_shard_is_compared_with_the_same_shard_of_the_other_instances():
    flags = LLAMA, "--mock-data --bf16 --global-batch-size 12", WEIGHTS, "--num-distributed-optimizer-instances 3"
    assert run_ranks(6, verdicts_on_a_flipped_weight, *flags)[0] == ([], [1])

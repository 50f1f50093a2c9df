"""Offloading changes no bit, leaves all arithmetic to the device, and copies no byte more than it must."""

import functools
import itertools
import math
from collections import Counter
from unittest.mock import patch

import pytest

from megafp8.config.parallel import OFFLOADABLE
from megafp8.engine.observer import Observer
from megafp8.kernels.arguments import tensors_in
from megafp8.model.outline import logical_shapes
from megafp8.optim import portions
from tests import engines
from tests.extension import zoo
from tests.planner.plans import NARROW
from tests.ranks import run_ranks
from tests.runs import EVERYTHING, GPT, LLAMA, assert_identical, config, layout, rows, stored_state, train
from tests.strict import strict_transfers

HARD = "--mock-data --num-layers 4 --global-batch-size 12 --hidden-dropout 0.1 --clip-grad 0.5 --qk-layernorm"
FP8 = "--bf16 --fp8-format hybrid"
BF16_GPT, FP8_LLAMA = f"{GPT} {HARD} --bf16 --attention-dropout 0.1", f"{LLAMA} {HARD} {FP8} {NARROW}"
SUBSETS = [" ".join(parts) for count in (1, 2, 3) for parts in itertools.combinations(OFFLOADABLE, count)]
FULL = "--recompute-granularity full"
ONE_KV_HEAD = "--group-query-attention --num-query-groups 1"
RUNS = {
    "bf16, tied": BF16_GPT,
    "fp8, narrow state": FP8_LLAMA,
    "fp32": f"{GPT} {HARD} --hidden-size 24",  # Its matrices are padded.
    "fp16": f"{GPT} {HARD} --fp16 --loss-scale 128",
    "no dropout": f"{LLAMA} {HARD} --bf16 --hidden-dropout 0",
    "delayed, cached": f"{LLAMA} {HARD} {FP8} --fp8-recipe delayed --fp8-weight-cache --first-last-layers-bf16",
    "blockwise": f"{LLAMA} {HARD} {FP8} --fp8-recipe blockwise",
    "full": f"{FP8_LLAMA} --hidden-dropout 0 {FULL}",
    "full, in threes": f"{BF16_GPT} {FULL} --recompute-num-layers 3",
    "full, some": f"{FP8_LLAMA} {FULL} --recompute-method block --recompute-num-layers 2",
    "selective": f"{FP8_LLAMA} --recompute-granularity selective --recompute-modules core_attn mlp",
    "small buckets": f"{FP8_LLAMA} --ddp-bucket-size 1000 --kernels reference",
    "extension": f"{LLAMA} {HARD} {FP8} {zoo.RANDOM}",
}
LAYOUTS = {
    "DP 3": (3, ""),
    "DP 3, sharded state": (3, layout(sharded=True)),
    "DP 3, sharded gradients": (3, "--data-parallel-sharding-strategy optim_grads"),
    "DP 2 x 2 instances": (4, "--use-megatron-fsdp --num-distributed-optimizer-instances 2 --global-batch-size 16"),
    "TP 2, one K/V head": (2, f"{layout(tp=2, sp=True)} --tp-comm-overlap {ONE_KV_HEAD} --global-batch-size 4"),
    "CP 2": (2, f"{layout(cp=2)} --use-megatron-fsdp --global-batch-size 4"),
    "PP 2 interleaved, DP 2": (4, f"{layout(pp=2, virtual=2)} --use-megatron-fsdp --num-layers 4"),
}


def strict_trajectory(*flags):
    """Portions end inside parameters."""
    with strict_transfers() as open_transfers, patch.object(portions, "PORTION", 1280):
        run = engines.build(*flags)
        outcomes = [engines.step(run) for _ in range(2)]
        losses, norms = zip(*((outcome.loss, outcome.grad_norm) for outcome in outcomes), strict=True)
        result = engines.Trajectory(losses, norms, engines.gradients(run, outcomes[-1]), engines.masters(run))
    assert not open_transfers
    return result


on_the_device = functools.cache(strict_trajectory)


def assert_same_bits(ours, theirs):
    assert (ours.losses, ours.norms) == (theirs.losses, theirs.norms)
    assert_identical(ours.gradients, theirs.gradients)
    assert_identical(ours.weights, theirs.weights)


@pytest.mark.slow
@pytest.mark.parametrize("parts", SUBSETS)
def test_no_subset_changes_a_bit(parts):
    for flags in BF16_GPT, f"{FP8_LLAMA} --fp8-param-gather":
        assert_same_bits(strict_trajectory(flags, "--offload", parts), on_the_device(flags))


@pytest.mark.parametrize("name", [*list(RUNS)[:2], *(pytest.param(n, marks=pytest.mark.slow) for n in list(RUNS)[2:])])
def test_offloading_everything_changes_no_bit(name):
    assert_same_bits(strict_trajectory(RUNS[name], EVERYTHING), on_the_device(RUNS[name]))


def with_and_without(*flags):
    return [[strict_trajectory(run, *flags, more) for more in (EVERYTHING, "")] for run in (BF16_GPT, FP8_LLAMA)]


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_nor_does_it_in_any_layout(name):
    ranks, flags = LAYOUTS[name]
    for pair in run_ranks(ranks, with_and_without, "--num-layers 2", flags)[0]:
        assert_same_bits(*pair)


@pytest.mark.slow
def test_nor_in_a_step_long_enough_for_stochastic_sums():
    flags = FP8_LLAMA, "--num-layers 1 --micro-batch-size 1 --global-batch-size 130"
    assert_same_bits(strict_trajectory(*flags, "--offload gradients"), on_the_device(*flags))


class OnlyOnDevice(Observer):
    def __init__(self, link):
        self.link, self.seen = link, set()

    def kernel(self, name, kernel):
        def checked(*arguments):
            self.seen.add(name)
            assert not any(map(self.link.holds, tensors_in(arguments))), f"{name} was given the host's memory"
            return kernel(*arguments)

        return checked


def test_no_kernel_is_given_the_hosts_memory():
    run = engines.build(FP8_LLAMA, EVERYTHING)
    with run.engine.observed_by(observer := OnlyOnDevice(run.engine.runtime.link)):
        engines.step(run)
        run.engine.optimizer.diagnostics(gradients=True)
        for bucket in run.engine.optimizer.buckets:
            bucket.publish()
    assert {"adam", "quantize", "sum_squares", "gemm_fp8"} <= observer.seen


# No tensor needs padding here.
EVEN = f"""{LLAMA} --mock-data {FP8} {NARROW} --hidden-size 128 --ffn-hidden-size 128 --vocab-size 128 --num-layers 3
    --global-batch-size 8"""
MICROBATCHES, STREAM, WORDS, GAINS = 4, 2 * 16 * 128 * 2, 128 * 128, 7 * 128
MATRICES = sum(map(math.prod, logical_shapes(config(EVEN).replace(vocabulary=128).model).values())) - 2 * WORDS - GAINS


def copied_in_a_step(*flags):
    run = engines.build(EVEN, *flags)
    traffic = run.engine.grid.world.traffic
    before = Counter(traffic.sent_bytes)
    engines.step(run)
    host_bytes, copied = run.engine.runtime.link.host_bytes, dict(traffic.sent_bytes - before)
    engines.step(run)
    assert run.engine.runtime.link.host_bytes == host_bytes, "a later step took more of the host's memory"
    return copied


def test_each_byte_crosses_the_link_as_seldom_as_it_can():
    gradients = 2 * MATRICES + 4 * 2 * WORDS
    state = (MATRICES + 2 * WORDS) * (4 + 2) + (MATRICES + 2 * WORDS) // 128 * 16 + GAINS * (2 + 8)
    assert copied_in_a_step(EVERYTHING, FULL) == {
        # A byte for each pass through a block, recomputation included. The two ends are each read once, in BF16.
        ("to card", "weights"): MICROBATCHES * (2 * MATRICES + 2 * 2 * WORDS),
        ("to host", "gradients"): MICROBATCHES * gradients,
        ("to card", "gradients"): (MICROBATCHES - 1) * gradients,  # The norm is taken as the last sums leave.
        ("to host", "activations"): MICROBATCHES * 2 * STREAM,  # Each block's input, but for the last block's.
        ("to card", "activations"): MICROBATCHES * 2 * STREAM,
        ("to card", "update"): state + gradients,
        ("to host", "update"): state + MATRICES,  # With the new FP8 weights.
    }


@pytest.mark.parametrize(
    ("megatrons", "ours"),
    [
        ("--optimizer-cpu-offload --optimizer-offload-fraction 1.0", "--offload optimizer"),
        ("--fine-grained-activation-offloading --offload-modules core_attn", "--offload activations"),
        ("--cpu-offloading-num-layers 2", "--offload activations"),
    ],
)
def test_megatrons_flags_offload_too(megatrons, ours):
    assert copied_in_a_step(megatrons) == copied_in_a_step(ours) != {}


def test_megatrons_fraction_of_0_offloads_nothing():
    assert copied_in_a_step("--optimizer-cpu-offload --optimizer-offload-fraction 0") == {}


def test_only_the_first_blocks_activations_may_be_offloaded():
    assert copied_in_a_step("--cpu-offloading-num-layers 1", FULL)["to host", "activations"] == MICROBATCHES * STREAM


def test_depth_costs_the_device_next_to_nothing(tmp_path):
    for layers in 4, 12:
        train(EVEN, EVERYTHING, "--train-iters 1 --num-layers", layers, "--metrics-file", tmp_path / str(layers))
    (shallow,), (deep,) = (rows(tmp_path / str(layers), "memory") for layers in (4, 12))
    assert deep["peak_bytes"] < 1.02 * shallow["peak_bytes"] and deep["host_bytes"] > 2.5 * shallow["host_bytes"]


def test_a_run_may_change_what_it_offloads_at_each_resume_without_changing_a_bit(corpus, tmp_path, capsys):
    flags = FP8_LLAMA.replace("--mock-data", corpus), "--fp8-recipe delayed --eval-iters 1 --eval-interval 2"
    logs = "--log-interval 1 --log-params-norm --log-num-zeros-in-grad --train-iters 3"
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train(*flags, logs, "--save", whole, "--metrics-file", whole / "metrics")
    expected = [line.partition("num zeros")[2] for line in capsys.readouterr().out.splitlines() if "num zeros" in line]
    for offload in f"{EVERYTHING} --async-save", "", "--offload optimizer weights":
        files = "--save", broken, "--load", broken, "--metrics-file", broken / "metrics"
        train(*flags, logs, offload, *files, "--exit-interval 1")
    found = [line.partition("num zeros")[2] for line in capsys.readouterr().out.splitlines() if "num zeros" in line]
    assert found == expected and len(found) == 3
    assert_identical(stored_state(broken), stored_state(whole))
    for kind in "train", "valid":
        ours, theirs = ([row["lm_loss"] for row in rows(folder / "metrics", kind)] for folder in (broken, whole))
        assert ours == theirs

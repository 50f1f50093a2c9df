"""The flags of layout, sharding, offloading and recomputation, which by design change no number.

The planner takes the real step on meta tensors, as one rank of four. So it shows what that rank holds and sends.
"""

import functools

import pytest

from megafp8.hardware import gpu_named
from megafp8.planner.plan import make_plan
from tests.config.effects.tables import each_change
from tests.planner.plans import settled

pytestmark = pytest.mark.slow

BASE = """--num-layers 2 --hidden-size 128 --num-attention-heads 4 --seq-length 64 --micro-batch-size 1 --bf16
    --vocab-size 128"""
FP8, TP, EXPERTS = "--fp8-format hybrid", "--tensor-model-parallel-size 2", "--num-experts 4"
PP = "--num-layers 4 --pipeline-model-parallel-size 2"
FULL = "--recompute-granularity full"

CHANGES = {
    "": f"""{TP}; --context-parallel-size 2; --pipeline-model-parallel-size 2; --use-distributed-optimizer;
        --use-megatron-fsdp; --use-torch-fsdp2; --data-parallel-sharding-strategy optim_grads; --ddp-bucket-size 1000;
        --offload optimizer; --offload activations; --offload gradients; --offload weights; --optimizer-cpu-offload;
        --fine-grained-activation-offloading; --cpu-offloading-num-layers 1; --make-vocab-size-divisible-by 256;
        {FULL}""",
    TP: "--sequence-parallel",
    f"{TP} --sequence-parallel": "--tp-comm-overlap",
    f"{TP} --optimizer muon": "--muon-tp-mode blockwise",
    PP: """--num-virtual-stages-per-pipeline-rank 2; --num-layers-per-virtual-pipeline-stage 1;
        --decoder-first-pipeline-num-layers 1; --decoder-last-pipeline-num-layers 1;
        --account-for-loss-in-pipeline-split""",
    "--num-layers 3 --pipeline-model-parallel-size 2": "--account-for-embedding-in-pipeline-split",
    "--use-torch-fsdp2": "--torch-fsdp2-no-reshard-after-forward",
    "--use-distributed-optimizer": "--num-distributed-optimizer-instances 2",
    "--optimizer-cpu-offload": "--optimizer-offload-fraction 0",
    "--grad-reduce-in-bf16": "--grad-reduce-method reduce-scatter",
    FULL: "--recompute-method block; --recompute-num-layers 2",
    "--recompute-granularity selective": "--recompute-modules mlp",
    FP8: "--fp8-weight-cache",
    f"{FP8} --fp8-weight-cache": "--fp8-weight-cache-layers 1",
    f"{FP8} --use-distributed-optimizer": "--fp8-param-gather",
    EXPERTS: "--expert-model-parallel-size 2; --expert-tensor-parallel-size 2; --moe-layer-recompute",
    f"{EXPERTS} --expert-model-parallel-size 2": "--moe-planned-imbalance 2",
}


@functools.cache
def step(flags):
    """The first pipeline rank's memory, work and traffic."""
    (rank,) = make_plan(settled(BASE, flags, gpus=4), gpu_named("h100"), only=[0]).ranks
    return rank.memory, vars(rank.total)


def test_a_flag_without_effect_changes_no_step():
    assert step("--sequence-parallel --recompute-method block --log-throughput") == step("")


@each_change(CHANGES)
def test_a_flag_changes_what_a_rank_holds_or_sends(run, change):
    assert step(f"{run} {change}".strip()) != step(run)

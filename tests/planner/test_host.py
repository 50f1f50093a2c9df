"""A run on the CPU, or one that offloads, is held against the machine's memory before it allocates."""

import pytest

from megafp8.errors import UserError
from megafp8.planner import host
from tests.planner.plans import SMALL, planned, settled
from tests.runs import EVERYTHING, GPT, train

NARROW = "--use-precision-aware-optimizer --exp-avg-dtype fp8 --exp-avg-sq-dtype fp8 --main-grads-dtype bf16"


@pytest.mark.parametrize(
    "flags", ["", "--tensor-model-parallel-size 2", f"{NARROW} --fp8-format hybrid --fp8-param-gather"]
)
def test_the_bound_is_below_what_a_rank_holds_and_not_far(flags):
    plan = planned(SMALL, flags)
    held = plan["parameter_bytes"] + plan["gradient_bytes"] + plan["optimizer_bytes"]
    assert 0.3 * held < host.least_bytes(settled(SMALL, flags), local_ranks=1) <= held


def test_a_model_larger_than_memory_and_swap_is_refused_before_anything_is_written(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "MEMINFO", tmp_path / "meminfo")
    host.MEMINFO.write_text("MemTotal:       100 kB\nMemFree:        90 kB\nSwapTotal:        0 kB\n")
    with pytest.raises(UserError, match=r"at least 271\.9 kB on this machine, which has 102\.4 kB"):
        train(GPT, corpus, "--save", tmp_path / "run")
    assert not (tmp_path / "run").exists()
    host.MEMINFO.write_text("MemTotal:       100 kB\nSwapTotal:      200 kB\n")
    train(GPT, corpus, "--save", tmp_path / "run")


def test_sharding_lowers_the_bound():
    plan = planned(SMALL, "--use-megatron-fsdp --gpus 8")
    held = plan["parameter_bytes"] + plan["gradient_bytes"] + plan["optimizer_bytes"]
    assert 0.3 * held < host.least_bytes(settled(SMALL, "--use-megatron-fsdp", gpus=8), local_ranks=1) <= held


def test_each_node_holds_its_own_ranks_offloaded_bytes_against_its_memory(monkeypatch):
    settings = settled(SMALL, EVERYTHING, "--pipeline-model-parallel-size 2", gpus=8)
    monkeypatch.setattr(host, "node_bytes", lambda: 100 * 10**9)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_RANK", "0")
    by_pipeline_rank = 22 * 10**9, 23 * 10**9
    host.require_room_to_offload(settings, by_pipeline_rank, rank=0)
    with pytest.raises(UserError, match=r"92\.0 GB for its 4 ranks for offloading, over .* 90% of its 100\.0 GB"):
        host.require_room_to_offload(settings, by_pipeline_rank, rank=4)
